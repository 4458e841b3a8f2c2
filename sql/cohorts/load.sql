{# How much there is to fetch. #}
SELECT
    (SELECT count(*) FROM cohort_person) AS people,
    count(*) AS entries
FROM cohort_entry
WHERE subject_id IN (SELECT person_id FROM cohort_person)
