SELECT {{ RECORDS[table].concept }} AS concept_id, count(*) AS records
FROM {{ table }}
WHERE {{ RECORDS[table].concept }} IS NOT NULL
GROUP BY {{ RECORDS[table].concept }}
ORDER BY concept_id
