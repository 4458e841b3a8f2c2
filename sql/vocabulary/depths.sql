{# How far each descendant lies below the `root`. #}
SELECT descendant_concept_id AS concept_id, min(min_levels_of_separation) AS levels
FROM concept_ancestor
WHERE ancestor_concept_id = {{ root }}
    AND descendant_concept_id IS NOT NULL AND min_levels_of_separation IS NOT NULL
GROUP BY descendant_concept_id
ORDER BY concept_id
