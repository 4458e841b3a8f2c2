{# The concepts that fit `search_text`, with the number of the kind of match. One scan finds those
   that fit by themselves. The `others` fit by a synonym, or are mapped to from one of `search_own`. #}
{% macro has_all_words(column) %}
{% for word in range(words) %}
{{ "AND" if not loop.first }} contains({{ column }}, word_{{ word }})
{% endfor %}
{% endmacro %}
{% set shown = "concept_name, domain_id, vocabulary_id, concept_class_id, standard_concept, concept_code" %}
{% if others %}
WITH matched AS (
    SELECT concept_id_2 AS concept_id, 1 AS closeness
    FROM concept_relationship
    WHERE relationship_id = 'Maps to' AND invalid_reason IS NULL
        AND concept_id_1 IN (SELECT concept_id FROM search_own WHERE closeness = 0)
    UNION ALL
    SELECT concept_id, 4
    FROM concept_synonym
    CROSS JOIN search_text
    WHERE {{ has_all_words("lower(concept_synonym_name)") }}
)
SELECT concept.concept_id, {{ shown }}, closeness
FROM concept
JOIN matched ON matched.concept_id = concept.concept_id
{% else %}
SELECT concept_id, {{ shown }},
    CASE WHEN concept_id = as_id OR code = whole THEN 0 WHEN name = whole THEN 2 ELSE 3 END
        AS closeness
FROM (SELECT *, lower(concept_name) AS name, lower(concept_code) AS code FROM concept) AS lowered
CROSS JOIN search_text
WHERE CASE WHEN concept_id = as_id OR code = whole THEN TRUE ELSE {{ has_all_words("name") }} END
{% endif %}
