{# A cohort's rows as its source gives them. `id` picks them from a table of many cohorts. #}
SELECT
    CAST(subject_id AS BIGINT) AS person_id,
    CAST(cohort_start_date AS DATE) AS start_date,
    CAST({{ "cohort_end_date" if has_end else "cohort_start_date" }} AS DATE) AS end_date
FROM {{ source }}
{% if id is not none %}
WHERE cohort_definition_id = {{ id }}
{% endif %}
