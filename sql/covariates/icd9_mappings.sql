SELECT DISTINCT icd9.concept_code, snomed.concept_id
FROM concept_relationship
JOIN concept AS icd9 ON icd9.concept_id = concept_id_1
JOIN concept AS snomed ON snomed.concept_id = concept_id_2
WHERE relationship_id = 'Maps to'
    AND icd9.vocabulary_id = 'ICD9CM'
    AND snomed.vocabulary_id = 'SNOMED'
    AND icd9.concept_code IS NOT NULL
ORDER BY icd9.concept_code, snomed.concept_id
