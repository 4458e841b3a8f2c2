{% from "macros.sql" import deaths, is_studied %}
SELECT studied.person_id, death_day
FROM (SELECT DISTINCT person_id FROM person WHERE {{ is_studied() }}) AS studied
LEFT JOIN ({{ deaths() }}) AS died ON died.person_id = studied.person_id
