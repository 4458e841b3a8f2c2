{% from "macros.sql" import is_studied, lived %}
SELECT
    (SELECT min(cdm_source_name) FROM cdm_source) AS name,
    (SELECT max(cdm_version) FROM cdm_source) AS cdm_version,
    (SELECT max(vocabulary_version) FROM cdm_source) AS vocabulary_version,
    (SELECT count(DISTINCT person_id) FROM person WHERE {{ is_studied() }}) AS persons,
    min(start_day) AS first_day,
    max(end_day) AS last_day
FROM ({{ lived(closing_tables) }}) AS period
