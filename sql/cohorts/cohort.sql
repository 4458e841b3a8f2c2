SELECT cohort_definition_id, subject_id, start_day, end_day
FROM cohort_entry
WHERE subject_id IN (SELECT person_id FROM cohort_person)
ORDER BY cohort_definition_id, subject_id, start_day
