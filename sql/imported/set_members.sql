SELECT concept_id FROM set_member ORDER BY concept_id
