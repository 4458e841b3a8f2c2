{% from "macros.sql" import ingredients %}
SELECT concept_id, ingredient_concept_id
FROM ({{ ingredients() }}) AS made_of
WHERE concept_id IN (SELECT concept_id FROM wanted)
ORDER BY concept_id, ingredient_concept_id
