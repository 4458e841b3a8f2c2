SELECT cohort_definition_id, subject_id, start_day, end_day FROM recorded_entry
{% for number, table in imported.items() %}
UNION ALL
SELECT CAST({{ number }} AS BIGINT), person_id, start_day, end_day FROM {{ table }}
{% endfor %}
