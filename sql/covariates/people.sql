{% from "macros.sql" import people %}
SELECT row_id, index_day, birth_year, gender_concept_id, race_concept_id, ethnicity_concept_id
FROM covariate_entry
JOIN ({{ people("SELECT person_id FROM covariate_entry") }}) AS studied
    ON studied.person_id = covariate_entry.person_id
ORDER BY row_id
