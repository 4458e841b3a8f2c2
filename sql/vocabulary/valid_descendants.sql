SELECT DISTINCT ancestor_concept_id, concept_id
FROM concept_ancestor
JOIN concept ON concept_id = descendant_concept_id
WHERE ancestor_concept_id IN (SELECT wanted.concept_id FROM wanted) AND invalid_reason IS NULL
ORDER BY ancestor_concept_id, concept_id
