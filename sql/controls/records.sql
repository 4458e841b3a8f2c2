{# The observed records of `study_person`, or of everyone, in `tables`. Arms are not known here. #}
{% from "macros.sql" import observed, records %}
{% macro observed_records(tables, closing_tables, everyone=False) %}
SELECT event.person_id, event.concept_id, event.start_day
FROM (
    {% for table in tables %}
    {{ "UNION ALL" if not loop.first }}
    SELECT person_id, concept_id, start_day FROM ({{ records(table) }}) AS dated
    {% endfor %}
) AS event
JOIN ({{ observed(closing_tables, not everyone and "SELECT person_id FROM study_person") }})
    AS period ON period.person_id = event.person_id
WHERE event.start_day BETWEEN period.start_day AND period.end_day
{% if not everyone %}
    AND event.person_id IN (SELECT person_id FROM study_person)
{% endif %}
{% endmacro %}
