{# The best matches, each with the people who have a record of it or of a descendant. #}
{% from "macros.sql" import is_studied, records %}
{% from "search/found.sql" import found %}
WITH matched AS (
    SELECT concept_id, min(closeness) AS closeness,
        min(CASE WHEN standard_concept IN ('S', 'C') THEN 0 ELSE 1 END) AS is_unusable,
        min(coalesce(length(concept_name), 0)) AS letters
    FROM ({{ found(by_domain) }}) AS found
    GROUP BY concept_id
),
recorded AS (
    {% for table in RECORDS if table != "condition_era" %}
    {{ "UNION" if not loop.first }}
    SELECT person_id, concept_id
    FROM ({{ records(table) }}) AS event
    WHERE concept_id IN (SELECT descendant_concept_id FROM search_family)
    {% endfor %}
),
counted AS (
    SELECT ancestor_concept_id, count(DISTINCT person_id) AS persons
    FROM recorded
    JOIN search_family ON descendant_concept_id = recorded.concept_id
    WHERE person_id IN (SELECT person_id FROM person WHERE {{ is_studied() }})
    GROUP BY ancestor_concept_id
),
{% set best_first %}
CASE WHEN closeness > 1 THEN 1 ELSE 0 END, CASE WHEN persons = 0 THEN 1 ELSE 0 END, is_unusable,
    CASE WHEN closeness > 2 THEN 1 ELSE 0 END, persons DESC, letters, concept_id
{% endset %}
best AS (
    SELECT * FROM (
        SELECT matched.*, coalesce(persons, 0) AS persons
        FROM matched
        LEFT JOIN counted ON counted.ancestor_concept_id = matched.concept_id
    ) AS ranked
    {% if limit %}
    ORDER BY {{ best_first }}
    LIMIT {{ limit }}
    {% endif %}
),
described AS (
    SELECT
        concept_id AS described_id,
        min(concept_name) AS concept_name,
        min(domain_id) AS domain_id,
        min(vocabulary_id) AS vocabulary_id,
        min(concept_class_id) AS concept_class_id,
        max(standard_concept) AS standard_concept,
        min(concept_code) AS concept_code
    FROM ({{ found(by_domain) }}) AS found
    WHERE concept_id IN (SELECT best.concept_id FROM best)
    GROUP BY concept_id
)
SELECT concept_id, concept_name, domain_id, vocabulary_id, concept_class_id, standard_concept,
    concept_code, closeness, persons, (SELECT count(*) FROM matched) AS matches
FROM best
JOIN described ON described_id = concept_id
ORDER BY {{ best_first }}
