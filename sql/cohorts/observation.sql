{% from "macros.sql" import day, observed %}
{% set birth_month = "make_date(birth_year, birth_month, 1)" %}
SELECT
    period.person_id,
    start_day,
    end_day,
    least(
        {{ day(birth_month) }} + birth_day_of_month - 1,
        {{ day("last_day(" ~ birth_month ~ ")") }}
    ) AS birth_day,
    gender_concept_id
FROM ({{ observed(closing_tables, "SELECT person_id FROM cohort_person") }}) AS period
JOIN cohort_person ON cohort_person.person_id = period.person_id
ORDER BY period.person_id, start_day
