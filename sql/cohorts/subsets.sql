{# One step of many subsets. A step either picks an entry or tests entries, and `tests` holds the
   keys that any step of this round uses. Entries with one start have one end. #}
{% from "macros.sql" import day, is_dated, people %}
{% set by_person = traits or "min_age" in tests or "max_age" in tests %}
{% set by_period = "observed_days_before" in tests or "observed_days_after" in tests %}
{% set by_cohort = "in_any" in tests or "in_all" in tests %}
{% macro same_entry(table) -%}
{{ table }}.step_id = given.step_id AND {{ table }}.subject_id = given.subject_id
        AND {{ table }}.start_day = given.start_day
{%- endmacro %}
WITH given AS (
    SELECT subset_step.*, subject_id, start_day, end_day
    FROM ({% include "cohorts/all_stages.sql" %}) AS known
    JOIN subset_step ON source_id = cohort_definition_id
    WHERE start_day BETWEEN first_start AND last_start AND end_day - start_day >= min_duration
),
{% if by_period %}
observed AS (
    SELECT DISTINCT step_id, subject_id, start_day
    FROM given
    JOIN (
        SELECT
            person_id,
            {{ day("observation_period_start_date") }} AS period_start,
            {{ day("least(observation_period_end_date, DATE '9999-12-31')") }} AS period_end
        FROM observation_period
        WHERE {{ is_dated("observation_period_start_date") }}
            AND observation_period_end_date >= observation_period_start_date
    ) AS period ON period.person_id = given.subject_id
    WHERE days_before + days_after > 0
        AND start_day - period_start >= days_before AND period_end - start_day >= days_after
),
{% endif %}
{% if by_cohort %}
matched AS (
    SELECT given.step_id, given.subject_id, given.start_day, count(DISTINCT other_id) AS cohorts
    FROM given
    JOIN subset_other ON subset_other.step_id = given.step_id
    JOIN ({% include "cohorts/all_stages.sql" %}) AS other_entry
        ON other_entry.cohort_definition_id = other_id AND other_entry.subject_id = given.subject_id
    {% for n in range(windows) %}
    {{ "WHERE" if loop.first else "AND" }} outside_{{ n }} <> (
        CASE WHEN other_ends_{{ n }} THEN other_entry.end_day ELSE other_entry.start_day END
        - CASE WHEN since_end_{{ n }} THEN given.end_day ELSE given.start_day END
        BETWEEN first_day_{{ n }} AND last_day_{{ n }}
    )
    {% endfor %}
    GROUP BY given.step_id, given.subject_id, given.start_day
),
{% endif %}
passing AS (
    SELECT given.step_id, pick, given.subject_id, given.start_day, given.end_day
    FROM given
    {% if by_person %}
    JOIN ({{ people() }}) AS studied ON studied.person_id = given.subject_id
    {% endif %}
    {% for trait, column in traits.items() %}
    LEFT JOIN subset_trait AS listed_{{ trait }} ON listed_{{ trait }}.step_id = given.step_id
        AND listed_{{ trait }}.trait = '{{ trait }}' AND listed_{{ trait }}.concept_id = {{ column }}
    {% endfor %}
    {% if by_period %}
    LEFT JOIN observed ON {{ same_entry("observed") }}
    {% endif %}
    {% if by_cohort %}
    LEFT JOIN matched ON {{ same_entry("matched") }}
    {% endif %}
    WHERE TRUE
    {% if by_person %}
        AND year(DATE '1970-01-01' + CAST(given.start_day AS INTEGER)) - birth_year
            BETWEEN min_age AND max_age
    {% endif %}
    {% for trait in traits %}
        AND (NOT by_{{ trait }} OR listed_{{ trait }}.step_id IS NOT NULL)
    {% endfor %}
    {% if by_period %}
        AND (days_before + days_after = 0 OR observed.step_id IS NOT NULL)
    {% endif %}
    {% if by_cohort %}
        AND negated <> (coalesce(cohorts, 0) >= cohorts_needed)
    {% endif %}
)
SELECT step_id AS cohort_definition_id, subject_id, start_day, end_day
{% if "entry" in tests %}
FROM (
    SELECT *, row_number() OVER (PARTITION BY step_id, subject_id ORDER BY pick * start_day) AS place
    FROM passing
) AS placed
WHERE pick = 0 OR place = 1
{% else %}
FROM passing
{% endif %}
