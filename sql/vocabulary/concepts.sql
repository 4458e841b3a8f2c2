SELECT
    concept_id,
    coalesce(min(concept_name), 'concept ' || CAST(concept_id AS VARCHAR)) AS concept_name,
    coalesce(min(domain_id), 'unknown') AS domain_id,
    max(standard_concept) AS standard_concept,
    min(concept_class_id) AS concept_class_id,
    -- An ATC code's length gives its level.
    CAST(coalesce(max(CASE WHEN vocabulary_id = 'ATC' THEN length(concept_code) END), 0) AS INTEGER)
        AS atc_length
FROM concept
WHERE concept_id IN (SELECT concept_id FROM wanted)
GROUP BY concept_id
ORDER BY concept_id
