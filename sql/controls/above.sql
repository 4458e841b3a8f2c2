{# Every concept that takes in one of the `wanted`, themselves included. #}
SELECT ancestor_concept_id AS concept_id
FROM concept_ancestor
WHERE descendant_concept_id IN (SELECT concept_id FROM wanted) AND ancestor_concept_id IS NOT NULL
UNION
SELECT concept_id FROM wanted
ORDER BY concept_id
