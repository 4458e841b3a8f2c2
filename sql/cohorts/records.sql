{# The records that any cohort looks for, from one scan of each table. #}
{% from "macros.sql" import is_studied, records %}
WITH found AS (
    SELECT
        CAST(NULL AS BIGINT) AS cohort_definition_id, CAST(NULL AS BOOLEAN) AS makes_eras,
        CAST(NULL AS BIGINT) AS person_id, CAST(NULL AS INTEGER) AS start_day,
        CAST(NULL AS INTEGER) AS end_day, CAST(NULL AS BIGINT) AS visit_occurrence_id
    WHERE FALSE
    {% for table, number in tables.items() if table != "visit_occurrence" %}
    UNION ALL
    SELECT cohort_definition_id, makes_eras, person_id, start_day, end_day,
        {% if "visit_occurrence" in tables and table in EVENTS %}
        nullif(visit_occurrence_id, 0)
        {% else %}
        CAST(NULL AS BIGINT)
        {% endif %}
    FROM ({{ records(table) }}) AS event
    JOIN cohort_concept ON cohort_concept.concept_id = event.concept_id
    WHERE table_number = {{ number }}
    {% endfor %}
),
studied AS (
    SELECT found.*, gap_days, occurrence, needs_visit
    FROM found
    JOIN cohort_setting ON cohort_setting.cohort_definition_id = found.cohort_definition_id
    WHERE person_id IN (SELECT person_id FROM person WHERE {{ is_studied() }})
)
SELECT cohort_definition_id, makes_eras, gap_days, occurrence, person_id, start_day, end_day
FROM studied
{% if "visit_occurrence" in tables %}
{# Not `OR EXISTS`, for which PostgreSQL would scan the visits once for each record. #}
WHERE NOT needs_visit
UNION ALL
SELECT cohort_definition_id, makes_eras, gap_days, occurrence, person_id, start_day, end_day
FROM studied
WHERE needs_visit AND EXISTS (
    SELECT 1
    FROM ({{ records("visit_occurrence") }}) AS visit
    JOIN cohort_concept ON cohort_concept.concept_id = visit.concept_id
    WHERE table_number = {{ tables["visit_occurrence"] }}
        AND cohort_concept.cohort_definition_id = studied.cohort_definition_id
        AND visit.person_id = studied.person_id
        -- The link decides where both sides have one, and the dates otherwise.
        AND coalesce(
            visit.visit_occurrence_id = studied.visit_occurrence_id,
            studied.start_day BETWEEN visit.start_day AND visit.end_day
        )
)
{% endif %}
