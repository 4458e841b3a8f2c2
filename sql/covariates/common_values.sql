{# Each entry's latest value of the measurements, in one unit each, that most entries have. #}
{% from "macros.sql" import records %}
WITH in_window AS (
    SELECT row_id, event.concept_id, coalesce(unit_concept_id, 0) AS unit, start_day,
        value_as_number,
        max(start_day) OVER (
            PARTITION BY row_id, event.concept_id, coalesce(unit_concept_id, 0)
        ) AS last_day
    FROM ({{ records("measurement") }}) AS event
    JOIN covariate_entry ON covariate_entry.person_id = event.person_id
    WHERE start_day BETWEEN index_day - {{ days }} AND index_day - {{ gap }}
        AND value_as_number BETWEEN -1e15 AND 1e15
),
latest AS (
    SELECT row_id, concept_id, unit, (min(value_as_number) + max(value_as_number)) / 2 AS value
    FROM in_window
    WHERE start_day = last_day
    GROUP BY row_id, concept_id, unit
),
counted AS (
    SELECT row_id, concept_id, unit, value, count(*) OVER (PARTITION BY concept_id, unit) AS entries
    FROM latest
)
SELECT row_id, concept_id, unit, value FROM counted WHERE entries >= {{ least }}
