{# The observed people of each sex and year of birth: everybody, and those in each of `cohorts`. #}
{% from "macros.sql" import is_studied %}
WITH placed AS (
    SELECT person_id, coalesce(min(gender_concept_id), 0) AS sex, min(year_of_birth) AS birth_year
    FROM person
    WHERE {{ is_studied() }} AND person_id IN (SELECT person_id FROM observation_period)
    GROUP BY person_id
)
SELECT CAST({{ everybody }} AS BIGINT) AS cohort_definition_id, sex, birth_year, count(*) AS people
FROM placed
GROUP BY sex, birth_year
UNION ALL
SELECT cohort_definition_id, sex, birth_year, count(DISTINCT person_id)
FROM cohort_entry
JOIN placed ON person_id = subject_id
WHERE cohort_definition_id IN ({{ cohorts | join(", ") }})
GROUP BY cohort_definition_id, sex, birth_year
ORDER BY cohort_definition_id, sex, birth_year
