{# What each entry had from `days` to `gap` days before, and how long ago it last had it. With
   `starts`, an era counts on its first day alone. The `detail` tells results apart: 0 for none,
   a value concept, or 1, 2, 3 for below, within, above range. #}
{% from "macros.sql" import eras, ingredient_spans, records %}
{% set builds_eras = table in ERA_SOURCES and (table not in filled or without_eras) %}
WITH
{% if builds_eras %}
span AS (
    {% if table == "drug_era" %}
    SELECT * FROM ({{ ingredient_spans(without_eras) }}) AS event
    {% else %}
    SELECT * FROM ({{ records(ERA_SOURCES[table]) }}) AS event
    {% endif %}
    WHERE EXISTS (
        SELECT 1 FROM covariate_entry
        WHERE covariate_entry.person_id = event.person_id
            -- Only records within one gap of the window can make an era reach into it.
            AND start_day <= index_day + {{ ERA_GAP_DAYS }}
            AND end_day >= index_day - {{ days + ERA_GAP_DAYS }}
    )
),
past AS (
    {{ eras("span", "person_id, concept_id", ERA_GAP_DAYS) }}
    {% if without_eras %}
    UNION ALL
    {{ records(table) }}
    {% endif %}
),
{% else %}
past AS ({{ records(table) }}),
{% endif %}
in_window AS (
    {% set last_day = "end_day" if table in ERA_SOURCES and not starts else "start_day" %}
    SELECT
        row_id,
        concept_id,
        {% if detail == "range" %}
        CASE WHEN value_as_number < range_low THEN 1 WHEN value_as_number > range_high THEN 3
            ELSE 2 END AS detail,
        {% elif detail == "value" %}
        value_as_concept_id AS detail,
        {% else %}
        0 AS detail,
        {% endif %}
        greatest(index_day - {{ last_day }}, 0) AS days_ago
    FROM past
    JOIN covariate_entry ON covariate_entry.person_id = past.person_id
    WHERE start_day <= index_day - {{ gap }} AND {{ last_day }} >= index_day - {{ days }}
        {% if detail == "range" %}
        AND range_low IS NOT NULL AND range_high IS NOT NULL
        {% elif detail == "value" %}
        AND value_as_concept_id <> 0
        {% endif %}
)
SELECT row_id, concept_id, detail, min(days_ago) AS days_ago
FROM in_window
GROUP BY row_id, concept_id, detail
