{# The concepts that a table's records use. #}
{% from "macros.sql" import records %}
SELECT
    recorded.concept_id,
    ingredient.concept_id IS NOT NULL AS is_ingredient
FROM (SELECT DISTINCT concept_id FROM ({{ records(table) }}) AS event) AS recorded
LEFT JOIN (SELECT DISTINCT concept_id FROM concept WHERE concept_class_id = 'Ingredient')
    AS ingredient ON ingredient.concept_id = recorded.concept_id
ORDER BY recorded.concept_id
