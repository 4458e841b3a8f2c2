{# Each entry's believable values on the last day that has any, in the window up to its index day. #}
{% from "macros.sql" import records %}
WITH in_window AS (
    SELECT row_id, start_day, value_as_number,
        max(start_day) OVER (PARTITION BY row_id) AS last_day
    FROM ({{ records("measurement") }}) AS event
    JOIN value_concept ON value_concept.concept_id = event.concept_id
    JOIN value_entry ON value_entry.person_id = event.person_id
    WHERE start_day BETWEEN first_day AND index_day AND value_as_number BETWEEN lowest AND highest
)
SELECT row_id, value_as_number FROM in_window WHERE start_day = last_day
