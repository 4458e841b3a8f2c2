{# The `wanted` concepts with very many descendants, or with some and a place near the root. #}
SELECT ancestor_concept_id AS concept_id
FROM concept_ancestor
WHERE ancestor_concept_id IN (SELECT concept_id FROM wanted)
    AND ancestor_concept_id <> descendant_concept_id
GROUP BY ancestor_concept_id
HAVING count(DISTINCT descendant_concept_id) > {{ max_descendants }}
UNION
SELECT ancestor_concept_id
FROM concept_ancestor
WHERE ancestor_concept_id IN (SELECT concept_id FROM wanted)
    AND ancestor_concept_id <> descendant_concept_id
    AND ancestor_concept_id IN (
        SELECT top.descendant_concept_id
        FROM concept_ancestor AS top
        WHERE top.ancestor_concept_id = {{ root }} AND top.min_levels_of_separation <= {{ levels }}
        UNION
        SELECT concept_id FROM wanted WHERE concept_id = {{ root }}
    )
ORDER BY concept_id
