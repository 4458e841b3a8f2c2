SELECT ancestor_concept_id, descendant_concept_id
FROM concept_ancestor
WHERE ancestor_concept_id IN (SELECT concept_id FROM wanted) AND descendant_concept_id IS NOT NULL
UNION
SELECT concept_id, concept_id FROM wanted
ORDER BY ancestor_concept_id, descendant_concept_id
