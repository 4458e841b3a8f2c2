{# The matches, each with the people who have a record of it or of a descendant. #}
{% from "macros.sql" import is_studied, records %}
WITH family AS (
    SELECT ancestor_concept_id, descendant_concept_id
    FROM concept_ancestor
    WHERE ancestor_concept_id IN (SELECT concept_id FROM search_match)
    UNION
    SELECT concept_id, concept_id FROM search_match
),
recorded AS (
    {% for table in RECORDS if table != "condition_era" %}
    {{ "UNION" if not loop.first }}
    SELECT person_id, concept_id
    FROM ({{ records(table) }}) AS event
    WHERE concept_id IN (SELECT descendant_concept_id FROM family)
    {% endfor %}
),
counted AS (
    SELECT ancestor_concept_id, count(DISTINCT person_id) AS persons
    FROM recorded
    JOIN family ON family.descendant_concept_id = recorded.concept_id
    WHERE person_id IN (SELECT person_id FROM person WHERE {{ is_studied() }})
    GROUP BY ancestor_concept_id
)
SELECT search_match.*, coalesce(persons, 0) AS persons
FROM search_match
LEFT JOIN counted ON counted.ancestor_concept_id = search_match.concept_id
ORDER BY search_match.concept_id
