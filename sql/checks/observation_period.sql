{% from "macros.sql" import is_placeholder %}
WITH usable AS (
    SELECT
        observation_period_start_date <= max(observation_period_end_date) OVER (
            PARTITION BY person_id ORDER BY observation_period_start_date
            ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
        ) AS is_overlapping
    FROM observation_period
    WHERE observation_period_end_date >= observation_period_start_date
)
SELECT
    count(*) AS total,
    count(*) - count(checked_person.person_id) AS orphan,
    count(*) - (SELECT count(*) FROM usable) AS unusable_period,
    (SELECT count(*) FROM usable WHERE is_overlapping) AS overlapping_period,
    count(*) FILTER (WHERE {{ is_placeholder("observation_period_end_date") }}) AS implausible_end
FROM observation_period
LEFT JOIN checked_person ON checked_person.person_id = observation_period.person_id
