{# The recorded concepts (`wanted`) under each match. They are few, while a match may have a million
   descendants. #}
{% from "search/found.sql" import found %}
SELECT ancestor_concept_id, descendant_concept_id
FROM (
    SELECT ancestor_concept_id, descendant_concept_id
    FROM concept_ancestor
    WHERE descendant_concept_id IN (SELECT concept_id FROM wanted)
    UNION ALL
    SELECT concept_id, concept_id FROM wanted
) AS lineage
WHERE ancestor_concept_id IN (SELECT concept_id FROM ({{ found(by_domain) }}) AS found)
GROUP BY ancestor_concept_id, descendant_concept_id
