{# A concept is its own ancestor. Where the levels between the two are not given, they are -1. #}
SELECT concept_id, ancestor_id, CAST(coalesce(min(levels), -1) AS INTEGER) AS levels
FROM (
    SELECT descendant_concept_id AS concept_id, ancestor_concept_id AS ancestor_id,
        min_levels_of_separation AS levels
    FROM concept_ancestor
    WHERE descendant_concept_id IN (SELECT concept_id FROM wanted)
        AND ancestor_concept_id IS NOT NULL
    UNION ALL
    SELECT concept_id, concept_id, 0 FROM wanted
) AS lineage
GROUP BY concept_id, ancestor_id
ORDER BY concept_id, ancestor_id
