{% from "macros.sql" import is_studied %}
SELECT
    count(*) AS total,
    count(person_id) - count(DISTINCT person_id) AS repeated_person,
    count(*) - count(*) FILTER (WHERE {{ is_studied() }}) AS no_birth_year
FROM person
