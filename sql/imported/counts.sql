WITH usable_row AS ({% include "imported/usable.sql" %})
{% for stage, table in [("given", "imported_row"), ("usable", "usable_row"), ("merged", entries)] %}
{{ "UNION ALL" if not loop.first }}
SELECT '{{ stage }}' AS stage, count(*) AS entries, count(DISTINCT person_id) AS persons
FROM {{ table }}
{% endfor %}
