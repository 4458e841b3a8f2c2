{% from "macros.sql" import day %}
{% set columns = RECORDS[table] %}
WITH event AS (SELECT *, {{ day(columns.start) }} AS event_day FROM {{ table }})
SELECT
    count(*) AS total,
    count(*) - count(checked_person.person_id) AS orphan,
    count(*) - count(event_day) AS no_date,
    count(*) FILTER (WHERE event_day > death_day) AS after_death,
    count(*) FILTER (
        WHERE checked_person.person_id IS NOT NULL
            AND checked_period.person_id IS NULL
            AND event_day <= coalesce(death_day, event_day)
    ) AS unobserved,
    {% if columns.end %}
    count(*) FILTER (WHERE {{ columns.end }} < {{ columns.start }}) AS end_before_start,
    {% endif %}
    {% if columns.needs_end %}
    count(*) - count({{ columns.end }}) AS no_end,
    {% endif %}
    {% if "days_supply" in columns.extras %}
    count(*) FILTER (WHERE {{ columns.end }} IS NULL AND coalesce(days_supply, 0) = 0) AS no_end,
    count(*) FILTER (WHERE days_supply < 0) AS negative_supply,
    {% endif %}
    count(*) FILTER (WHERE coalesce({{ columns.concept }}, 0) = 0) AS concept_zero
FROM event
LEFT JOIN checked_person ON checked_person.person_id = event.person_id
LEFT JOIN checked_period
    ON checked_period.person_id = event.person_id AND event_day BETWEEN start_day AND end_day
