{# The ancestors of the `wanted` concepts. An ATC code's length gives its level. #}
SELECT
    descendant_concept_id AS concept_id,
    ancestor_concept_id AS ancestor_id,
    CAST(coalesce(min(min_levels_of_separation), -1) AS INTEGER) AS levels,
    CAST(coalesce(max(length(atc.concept_code)), 0) AS INTEGER) AS atc_length
FROM concept_ancestor
LEFT JOIN concept AS atc ON atc.concept_id = ancestor_concept_id AND atc.vocabulary_id = 'ATC'
WHERE descendant_concept_id IN (SELECT concept_id FROM wanted)
    AND ancestor_concept_id <> descendant_concept_id
GROUP BY descendant_concept_id, ancestor_concept_id
ORDER BY descendant_concept_id, ancestor_concept_id
