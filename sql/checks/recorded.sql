{# The concepts that a table's records use. #}
{% from "macros.sql" import records %}
SELECT
    concept_id,
    concept_id IN (
        SELECT concept_id FROM concept
        WHERE concept_class_id = 'Ingredient' AND concept_id IS NOT NULL
    ) AS is_ingredient
FROM (SELECT DISTINCT concept_id FROM ({{ records(table) }}) AS event) AS recorded
ORDER BY concept_id
