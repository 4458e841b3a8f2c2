{# Drug records become eras. Then there is one entry for each person and start, unless a cohort
   takes first or all occurrences, which end on the day that they start. #}
{% from "macros.sql" import deaths, eras, is_studied %}
WITH drug_record AS (SELECT * FROM cohort_record WHERE makes_eras)
SELECT cohort_definition_id, person_id AS subject_id, start_day, max(end_day) AS end_day
FROM (
    {{ eras("drug_record", "cohort_definition_id, person_id", "gap_days") }}
    UNION ALL
    SELECT cohort_definition_id, person_id, start_day, end_day
    FROM cohort_record
    WHERE NOT makes_eras AND occurrence = 'days'
) AS span
GROUP BY cohort_definition_id, person_id, start_day
{% if "first" in occurrences %}
UNION ALL
SELECT cohort_definition_id, person_id, min(start_day), min(start_day)
FROM cohort_record
WHERE occurrence = 'first'
GROUP BY cohort_definition_id, person_id
{% endif %}
{% if "all" in occurrences %}
UNION ALL
SELECT cohort_definition_id, person_id, start_day, start_day
FROM cohort_record
WHERE occurrence = 'all'
{% endif %}
{% for number in of_deaths %}
UNION ALL
SELECT CAST({{ number }} AS BIGINT), person_id, death_day, death_day
FROM ({{ deaths() }}) AS died
WHERE death_day IS NOT NULL AND person_id IN (SELECT person_id FROM person WHERE {{ is_studied() }})
{% endfor %}
