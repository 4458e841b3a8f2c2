{# Everybody's eras of each ingredient, built from the drug exposures where the CDM has none. #}
{% from "macros.sql" import eras, ingredients, records %}
{% if "drug_era" in filled %}
SELECT person_id, concept_id, start_day, end_day FROM ({{ records("drug_era") }}) AS era
WHERE person_id IS NOT NULL
{% else %}
WITH span AS (
    SELECT person_id, coalesce(ingredient_concept_id, event.concept_id) AS concept_id,
        start_day, end_day
    FROM ({{ records("drug_exposure") }}) AS event
    LEFT JOIN ({{ ingredients() }}) AS made_of ON made_of.concept_id = event.concept_id
    WHERE person_id IS NOT NULL
)
{{ eras("span", "person_id, concept_id", ERA_GAP_DAYS) }}
{% endif %}
ORDER BY person_id, concept_id, start_day, end_day
