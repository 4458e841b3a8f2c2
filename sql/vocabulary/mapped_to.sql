SELECT DISTINCT concept_id_1 AS source_id, concept_id_2 AS concept_id
FROM concept_relationship
WHERE relationship_id = 'Maps to' AND concept_id_2 > 0
    AND concept_id_1 IN (SELECT concept_id FROM wanted)
ORDER BY source_id, concept_id
