{# A macro, so that no engine copies every column of every match for the queries that read few. #}
{% macro found(by_domain) %}
SELECT * FROM (SELECT * FROM search_own UNION ALL SELECT * FROM search_other) AS hit
{% if by_domain %}
WHERE lower(domain_id) IN (SELECT in_domain FROM search_text)
{% endif %}
{% endmacro %}
