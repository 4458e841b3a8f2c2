{% from "macros.sql" import people %}
SELECT * FROM ({{ people() }}) AS studied
{% if not everyone %}
WHERE person_id IN (
    SELECT subject_id
    FROM cohort_entry
    JOIN asked_cohort ON asked_cohort.cohort_definition_id = cohort_entry.cohort_definition_id
    WHERE selects_people
)
{% endif %}
