SELECT
    cohort_setting.cohort_definition_id,
    count(subject_id) AS entries,
    count(DISTINCT subject_id) AS persons
FROM cohort_setting
LEFT JOIN cohort_entry ON cohort_entry.cohort_definition_id = cohort_setting.cohort_definition_id
GROUP BY cohort_setting.cohort_definition_id
ORDER BY cohort_setting.cohort_definition_id
