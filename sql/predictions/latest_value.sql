{# For each entry and unit, the believable values of the last day in the window that has any. #}
{% from "macros.sql" import records %}
WITH in_window AS (
    SELECT row_id, coalesce(unit_concept_id, 0) AS unit, start_day, value_as_number,
        max(start_day) OVER (PARTITION BY row_id, coalesce(unit_concept_id, 0)) AS last_day
    FROM ({{ records("measurement") }}) AS event
    JOIN value_concept ON value_concept.concept_id = event.concept_id
    JOIN value_entry ON value_entry.person_id = event.person_id
    WHERE start_day BETWEEN first_day AND index_day AND value_as_number BETWEEN lowest AND highest
)
SELECT row_id, unit, start_day, value_as_number FROM in_window WHERE start_day = last_day
