{% from "macros.sql" import day, is_dated, is_studied %}
SELECT
    person_id,
    {{ day("start_date") }} AS start_day,
    {{ day("least(greatest(end_date, start_date), DATE '9999-12-31')") }} AS end_day
FROM imported_row
WHERE {{ is_dated("start_date") }}
    AND person_id IN (SELECT person_id FROM person WHERE {{ is_studied() }})
