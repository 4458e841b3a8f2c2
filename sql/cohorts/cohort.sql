{# The entries of the study's people, or the `others` of the cohorts that are kept whole. #}
SELECT entry.cohort_definition_id, subject_id, start_day, end_day
FROM cohort_entry AS entry
JOIN asked_cohort ON asked_cohort.cohort_definition_id = entry.cohort_definition_id
{% if others %}
WHERE is_whole AND NOT EXISTS (SELECT 1 FROM cohort_person WHERE person_id = subject_id)
{% else %}
WHERE subject_id IN (SELECT person_id FROM cohort_person)
{% endif %}
ORDER BY entry.cohort_definition_id, subject_id, start_day
