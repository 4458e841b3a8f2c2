{# The rules for dirty records, each written once. Dates leave these macros as day numbers. #}

{% macro day(date) -%}
CAST(date_diff('day', DATE '1970-01-01', {{ date }}) AS INTEGER)
{%- endmacro %}

{# Some databases have infinite dates, which have no day number. #}
{% macro is_dated(date) -%}
({{ date }} BETWEEN DATE '0001-01-01' AND DATE '9999-12-31')
{%- endmacro %}

{# Dates that stand for "still open". Real dates can be shifted a century, so today is no guide. #}
{% macro is_placeholder(date) -%}
({{ date }} >= DATE '2999-01-01' OR {{ date }} = DATE '2099-12-31')
{%- endmacro %}

{# A row for each person who can be studied, or for those `among` the rows of a query. #}
{% macro people(among=None) %}
SELECT
    person_id,
    coalesce(gender_concept_id, 0) AS gender_concept_id,
    coalesce(race_concept_id, 0) AS race_concept_id,
    coalesce(ethnicity_concept_id, 0) AS ethnicity_concept_id,
    CAST(year_of_birth AS INTEGER) AS birth_year,
    CAST(CASE WHEN month_of_birth BETWEEN 1 AND 12 THEN month_of_birth ELSE 1 END AS INTEGER)
        AS birth_month,
    CAST(CASE WHEN day_of_birth BETWEEN 1 AND 31 THEN day_of_birth ELSE 1 END AS INTEGER)
        AS birth_day_of_month
FROM (
    SELECT *, row_number() OVER (
        PARTITION BY person_id
        ORDER BY year_of_birth, month_of_birth, day_of_birth, gender_concept_id,
            race_concept_id, ethnicity_concept_id
    ) AS copy_number
    FROM person
    WHERE {{ is_studied() }}
        {% if among %}
        AND person_id IN ({{ among }})
        {% endif %}
) AS numbered
WHERE copy_number = 1
{% endmacro %}

{% macro is_studied() -%}
(person_id IS NOT NULL AND year_of_birth BETWEEN 1 AND 9999)
{%- endmacro %}

{% macro deaths() %}
SELECT person_id, {{ day("min(death_date)") }} AS death_day FROM death GROUP BY person_id
{% endmacro %}

{# The dated records of a table, each ending on or after its start. #}
{% macro records(table) %}
{% set columns = RECORDS[table] %}
SELECT
    person_id,
    {{ columns.concept }} AS concept_id,
    {{ day(columns.start) }} AS start_day,
    {% if columns.end %}
    CASE
        WHEN {{ columns.end }} >= {{ columns.start }}
            THEN {{ day("least(" ~ columns.end ~ ", DATE '9999-12-31')") }}
        {% if "days_supply" in columns.extras %}
        WHEN days_supply > 0
            THEN {{ day(columns.start) }} + CAST(least(days_supply, 99999) AS INTEGER) - 1
        {% endif %}
        ELSE {{ day(columns.start) }}
    END AS end_day
    {% else %}
    {{ day(columns.start) }} AS end_day
    {% endif %}
    {% for column in columns.extras %}
    , {{ column }}
    {% endfor %}
FROM {{ table }}
WHERE {{ is_dated(columns.start) }} AND {{ columns.concept }} <> 0
{% endmacro %}

{# Merges the spans of `source` that start at most `gap` days after an earlier one ends.
   Spans with the same start fall in one era in whatever order they come, since the running sum
   takes in all ties. #}
{% macro eras(source, keys, gap) %}
SELECT {{ keys }}, min(start_day) AS start_day, max(end_day) AS end_day
FROM (
    SELECT {{ keys }}, start_day, end_day,
        sum(opens_era) OVER (PARTITION BY {{ keys }} ORDER BY start_day) AS era_number
    FROM (
        SELECT {{ keys }}, start_day, end_day,
            CASE WHEN start_day - {{ gap }} <= max(end_day) OVER (
                PARTITION BY {{ keys }} ORDER BY start_day
                ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
            ) THEN 0 ELSE 1 END AS opens_era
        FROM {{ source }}
    ) AS marked
) AS numbered
GROUP BY {{ keys }}, era_number
{% endmacro %}

{% macro last_day_with_data(closing_tables) %}
SELECT {{ day("max(last_date)") }}
FROM (
    {% for column in ["observation_period_start_date", "observation_period_end_date"] %}
    {{ "UNION ALL" if not loop.first }}
    SELECT max({{ column }}) AS last_date FROM observation_period
    WHERE NOT {{ is_placeholder(column) }}
    {% endfor %}
    {% for table, columns in RECORDS.items() if table in closing_tables %}
    UNION ALL
    SELECT max({{ columns.start }}) FROM {{ table }} WHERE NOT {{ is_placeholder(columns.start) }}
    {% endfor %}
) AS last_dates
{% endmacro %}

{# Observation periods, of which none outlasts the person. `among` is as for `people`. #}
{% macro lived(closing_tables, among=None) %}
SELECT * FROM (
    SELECT
        period.person_id,
        {{ day("observation_period_start_date") }} AS start_day,
        least(
            {{ day("observation_period_end_date") }},
            died.death_day,
            CASE WHEN {{ is_placeholder("observation_period_end_date") }}
                THEN ({{ last_day_with_data(closing_tables) }}) END
        ) AS end_day
    FROM observation_period AS period
    LEFT JOIN ({{ deaths() }}) AS died ON died.person_id = period.person_id
    WHERE observation_period_end_date >= observation_period_start_date
        AND period.person_id IN (SELECT person_id FROM person WHERE {{ is_studied() }})
        {% if among %}
        AND period.person_id IN ({{ among }})
        {% endif %}
) AS cut_period
WHERE end_day >= start_day
{% endmacro %}

{# Observed time: periods that overlap or touch are merged. #}
{% macro observed(closing_tables, among=None) %}
{{ eras("(" ~ lived(closing_tables, among) ~ ") AS lived_period", "person_id", 1) }}
{% endmacro %}

{# Pairs of a drug concept and an ingredient in it. #}
{% macro ingredients() %}
SELECT descendant_concept_id AS concept_id, ancestor_concept_id AS ingredient_concept_id
FROM concept_ancestor
JOIN concept ON concept.concept_id = ancestor_concept_id
WHERE concept_class_id = 'Ingredient' AND standard_concept = 'S'
UNION
SELECT concept_id, concept_id FROM concept
WHERE concept_class_id = 'Ingredient' AND standard_concept = 'S'
{% endmacro %}

{# Exposures by ingredient: all of them, or those of the ingredients `only`. A query that names
   drug_ingredient is given that table, with the ingredients of every recorded drug. #}
{% macro ingredient_spans(only) %}
SELECT person_id, coalesce(ingredient_concept_id, event.concept_id) AS concept_id,
    start_day, end_day
FROM ({{ records("drug_exposure") }}) AS event
{{ "LEFT" if not only }} JOIN drug_ingredient AS made_of
    ON made_of.concept_id = event.concept_id
{% if only %}
WHERE ingredient_concept_id IN ({{ only | join(", ") }})
{% endif %}
{% endmacro %}
