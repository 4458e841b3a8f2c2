{# Only for the concepts that have other descendants than themselves. #}
SELECT ancestor_concept_id AS concept_id, count(DISTINCT descendant_concept_id) AS descendants
FROM concept_ancestor
WHERE ancestor_concept_id IN (SELECT concept_id FROM wanted)
    AND ancestor_concept_id <> descendant_concept_id
GROUP BY ancestor_concept_id
ORDER BY concept_id
