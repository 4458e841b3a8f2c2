{# The eras of `era_person` by ingredient, built from the drug exposures where the CDM has none. #}
{% from "macros.sql" import eras, ingredient_spans, records %}
SELECT person_id, concept_id, start_day, end_day
FROM (
    SELECT person_id, concept_id, start_day, end_day FROM ({{ records("drug_era") }}) AS given
    {% if without_eras or "drug_era" not in filled %}
    UNION ALL
    {{ eras("(" ~ ingredient_spans(without_eras) ~ ") AS span", "person_id, concept_id", ERA_GAP_DAYS) }}
    {% endif %}
) AS era
WHERE person_id IN (SELECT person_id FROM era_person)
ORDER BY person_id, concept_id, start_day, end_day
