{# Observation may be entered ahead of time, so it counts for 30 days past the last record. #}
{% from "macros.sql" import day, is_placeholder, last_day_with_data %}
SELECT least(({{ last_day_with_data(closing_tables) }}), {{ day("max(last_date)") }} + 30) AS last_day
FROM (
    SELECT max(observation_period_start_date) AS last_date FROM observation_period
    WHERE NOT {{ is_placeholder("observation_period_start_date") }}
    {% for table, columns in RECORDS.items() if table in filled %}
    UNION ALL
    SELECT max({{ columns.start }}) FROM {{ table }} WHERE NOT {{ is_placeholder(columns.start) }}
    {% endfor %}
) AS last_records
