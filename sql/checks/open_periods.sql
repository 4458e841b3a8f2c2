{% from "macros.sql" import is_placeholder %}
SELECT count(*) AS periods FROM observation_period
WHERE {{ is_placeholder("observation_period_end_date") }}
