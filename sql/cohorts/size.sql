SELECT cohort_definition_id, count(*) AS entries, count(DISTINCT subject_id) AS persons
FROM cohort_entry
GROUP BY cohort_definition_id
