{# How many visits of each kind reach into the window from `days` to `gap` days before an entry. #}
{% from "macros.sql" import records %}
SELECT row_id, concept_id, CAST(count(*) AS INTEGER) AS visits
FROM ({{ records("visit_occurrence") }}) AS past
JOIN covariate_entry ON covariate_entry.person_id = past.person_id
WHERE start_day <= index_day - {{ gap }} AND end_day >= index_day - {{ days }}
GROUP BY row_id, concept_id
