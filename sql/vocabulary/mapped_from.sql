SELECT DISTINCT concept_id_2 AS standard_id, concept_id_1 AS concept_id
FROM concept_relationship
WHERE relationship_id = 'Maps to' AND invalid_reason IS NULL AND concept_id_1 IS NOT NULL
    AND concept_id_2 IN (SELECT concept_id FROM wanted)
ORDER BY standard_id, concept_id
