{# What the `wanted` ingredients treat or prevent. The vocabularies say it of an ingredient, of its
   NDF-RT twin or of a product, and mostly in codes of their own that map to standard ones. #}
{% from "macros.sql" import ingredients %}
WITH stated AS (
    SELECT concept_id_1 AS drug_id, concept_id_2 AS reason_id
    FROM concept_relationship
    WHERE relationship_id IN ('May treat', 'May prevent', 'Has FDA-appr ind', 'Has off-label ind')
),
treats AS (
    SELECT drug_id, reason_id FROM stated
    UNION
    SELECT concept_id_1, reason_id
    FROM stated
    JOIN concept_relationship ON concept_id_2 = drug_id AND relationship_id = 'RxNorm - NDFRT eq'
),
-- A combination's indication may be that of its other ingredient.
plain_drug AS (
    SELECT concept_id AS drug_id, min(ingredient_concept_id) AS ingredient_id
    FROM ({{ ingredients() }}) AS made_of
    WHERE concept_id IN (SELECT drug_id FROM treats)
    GROUP BY concept_id
    HAVING count(*) = 1
),
meaning AS (
    SELECT reason_id, reason_id AS indication_id FROM stated
    UNION
    SELECT concept_id_1, concept_id_2
    FROM concept_relationship
    WHERE relationship_id IN ('Ind/CI - SNOMED', 'NDFRT - SNOMED eq', 'Maps to')
        AND concept_id_1 IN (SELECT reason_id FROM stated)
)
SELECT DISTINCT ingredient_id, indication_id
FROM treats
JOIN plain_drug ON plain_drug.drug_id = treats.drug_id
JOIN meaning ON meaning.reason_id = treats.reason_id
WHERE ingredient_id IN (SELECT concept_id FROM wanted)
    AND indication_id IN (
        SELECT concept_id FROM concept WHERE standard_concept = 'S' AND domain_id <> 'Drug'
    )
ORDER BY ingredient_id, indication_id
