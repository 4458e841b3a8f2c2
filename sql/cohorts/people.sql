{% from "macros.sql" import people %}
{% set selected %}
SELECT subject_id
FROM cohort_entry
JOIN asked_cohort ON asked_cohort.cohort_definition_id = cohort_entry.cohort_definition_id
WHERE selects_people
{% endset %}
{{ people(not everyone and selected) }}
