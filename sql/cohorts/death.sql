{% from "macros.sql" import deaths %}
SELECT person_id, death_day
FROM ({{ deaths() }}) AS died
WHERE death_day IS NOT NULL AND person_id IN (SELECT person_id FROM cohort_person)
ORDER BY person_id
