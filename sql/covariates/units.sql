{# How many values of the wanted measurements are in each unit, and how many are believable. #}
{% from "macros.sql" import records %}
SELECT coalesce(unit_concept_id, 0) AS unit, count(*) AS records,
    count(CASE WHEN value_as_number BETWEEN {{ lowest }} AND {{ highest }} THEN 1 END) AS believed
FROM ({{ records("measurement") }}) AS event
JOIN wanted ON wanted.concept_id = event.concept_id
WHERE value_as_number IS NOT NULL
GROUP BY coalesce(unit_concept_id, 0)
