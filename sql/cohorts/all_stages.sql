{% for table in tables %}
{{ "UNION ALL" if not loop.first }}
SELECT cohort_definition_id, subject_id, start_day, end_day FROM {{ table }}
{% endfor %}
