{# The concepts that describe a person or a result, and so may name a covariate. #}
SELECT DISTINCT concept_id
FROM (
    {% for kind in ["gender", "race", "ethnicity"] %}
    SELECT DISTINCT {{ kind }}_concept_id AS concept_id FROM person
    UNION ALL
    {% endfor %}
    SELECT DISTINCT value_as_concept_id FROM measurement
    UNION ALL
    SELECT DISTINCT value_as_concept_id FROM observation
) AS used
WHERE concept_id IS NOT NULL
ORDER BY concept_id
