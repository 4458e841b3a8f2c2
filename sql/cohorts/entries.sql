{# Drug records become eras. Then there is one entry for each person and start. #}
{% from "macros.sql" import eras %}
WITH drug_record AS (SELECT * FROM cohort_record WHERE makes_eras)
SELECT cohort_definition_id, person_id AS subject_id, start_day, max(end_day) AS end_day
FROM (
    {{ eras("drug_record", "cohort_definition_id, person_id", "gap_days") }}
    UNION ALL
    SELECT cohort_definition_id, person_id, start_day, end_day
    FROM cohort_record
    WHERE NOT makes_eras
) AS span
GROUP BY cohort_definition_id, person_id, start_day
