{# The people of the cohorts that select them. `drawn` adds those whose lot is below a number: by
   the cohort that they must be in, or of `everybody`. #}
{% from "macros.sql" import people %}
{# As `lots` in cdm/cohorts/sampling.py. The remainder of a negative id is negative here. #}
{% macro lot(id) %}
{% set x = "((CAST(%s AS BIGINT) %% %d + %d) %% %d)" | format(id, lots, lots, lots) %}
{{ "(" * 3 }}{{ coefficients[0] }}
{%- for each in coefficients[1:] %} * {{ x }} + {{ each }}) % {{ lots }}{% endfor %}
{% endmacro %}
{% set selected %}
SELECT subject_id
FROM cohort_entry
JOIN asked_cohort ON asked_cohort.cohort_definition_id = cohort_entry.cohort_definition_id
WHERE selects_people
{% for among, below in drawn.items() %}
UNION ALL
{% if among == everybody %}
SELECT person_id FROM person WHERE {{ lot("person_id") }} < {{ below }}
{% else %}
SELECT subject_id FROM cohort_entry
WHERE cohort_definition_id = {{ among }} AND {{ lot("subject_id") }} < {{ below }}
{% endif %}
{% endfor %}
{% endset %}
{{ people(not everyone and selected) }}
