{# Ingredients with exposures and no era at all: OHDSI's script makes eras for RxNorm's alone. #}
WITH lacking AS (
    SELECT concept_id FROM concept
    WHERE concept_class_id = 'Ingredient' AND standard_concept = 'S' AND NOT EXISTS (
        SELECT 1 FROM (SELECT DISTINCT drug_concept_id FROM drug_era) AS era
        WHERE era.drug_concept_id = concept.concept_id
    )
),
product AS (
    SELECT concept_id AS ingredient_id, descendant_concept_id AS drug_id
    FROM lacking
    JOIN concept_ancestor ON ancestor_concept_id = concept_id
    UNION
    SELECT concept_id, concept_id FROM lacking
)
SELECT ingredient_id, drug_id, exposures
FROM product
JOIN (
    SELECT drug_concept_id, count(*) AS exposures FROM drug_exposure GROUP BY drug_concept_id
) AS taken ON drug_concept_id = drug_id
ORDER BY ingredient_id, drug_id
