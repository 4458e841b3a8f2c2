SELECT
    count(*) AS records,
    count(CASE WHEN coalesce({{ RECORDS[table].concept }}, 0) = 0 THEN 1 END) AS unmapped
FROM {{ table }}
WHERE person_id IN (SELECT person_id FROM study_person)
