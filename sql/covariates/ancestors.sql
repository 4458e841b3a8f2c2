{# The ancestors of the `wanted` concepts in one domain, themselves included. #}
WITH lineage AS (
    SELECT descendant_concept_id AS concept_id, ancestor_concept_id AS group_id
    FROM concept_ancestor
    WHERE descendant_concept_id IN (SELECT concept_id FROM wanted)
    UNION
    SELECT concept_id, concept_id FROM wanted
)
SELECT lineage.concept_id, group_id
{% if domain == "Condition" %}
    , coalesce(min(concept_name), '') AS group_name, min(levels) AS levels
FROM lineage
JOIN concept ON concept.concept_id = group_id
LEFT JOIN (
    SELECT descendant_concept_id, min(min_levels_of_separation) AS levels
    FROM concept_ancestor
    WHERE ancestor_concept_id = {{ root }}
    GROUP BY descendant_concept_id
) AS below_root ON below_root.descendant_concept_id = group_id
WHERE domain_id = 'Condition'
{% else %}
FROM lineage
JOIN concept ON concept.concept_id = group_id
WHERE (vocabulary_id = 'ATC' AND length(concept_code) IN (1, 3, 4, 5))
    OR (standard_concept = 'S' AND concept_class_id = 'Ingredient' AND domain_id = 'Drug')
{% endif %}
GROUP BY lineage.concept_id, group_id
ORDER BY lineage.concept_id, group_id
