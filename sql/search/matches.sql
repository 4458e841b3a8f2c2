{# The concepts that fit `search_text`, each with the number of its closest kind of match. #}
{% macro has_all_words(column) %}
{% for word in range(words) %}
{{ "AND" if not loop.first }} strpos(lower({{ column }}), word_{{ word }}) > 0
{% endfor %}
{% endmacro %}
WITH identified AS (
    SELECT concept_id
    FROM concept
    CROSS JOIN search_text
    WHERE concept_id = as_id OR lower(concept_code) = whole
),
matched AS (
    SELECT concept_id, 0 AS closeness FROM identified
    UNION ALL
    SELECT concept_id_2, 1
    FROM concept_relationship
    WHERE relationship_id = 'Maps to' AND invalid_reason IS NULL
        AND concept_id_1 IN (SELECT concept_id FROM identified)
    UNION ALL
    SELECT concept_id, CASE WHEN lower(concept_name) = whole THEN 2 ELSE 3 END
    FROM concept
    CROSS JOIN search_text
    WHERE {{ has_all_words("concept_name") }}
    UNION ALL
    SELECT concept_id, 4
    FROM concept_synonym
    CROSS JOIN search_text
    WHERE {{ has_all_words("concept_synonym_name") }}
)
SELECT
    concept.concept_id,
    min(concept_name) AS concept_name,
    min(domain_id) AS domain_id,
    min(vocabulary_id) AS vocabulary_id,
    min(concept_class_id) AS concept_class_id,
    max(standard_concept) AS standard_concept,
    min(concept_code) AS concept_code,
    min(closeness) AS closeness
FROM matched
JOIN concept ON concept.concept_id = matched.concept_id
CROSS JOIN search_text
WHERE in_domain = '' OR lower(domain_id) = in_domain
GROUP BY concept.concept_id
