{# The concepts of one domain that the study's people have: all in its `own` tables, and any that
   strayed into `others`. #}
{% from "controls/records.sql" import observed_records %}
SELECT DISTINCT concept_id FROM ({{ observed_records(own, closing_tables) }}) AS at_home
{% if others %}
UNION
SELECT concept_id FROM ({{ observed_records(others, closing_tables) }}) AS strayed
WHERE concept_id IN (SELECT concept_id FROM concept WHERE domain_id = '{{ domain }}')
{% endif %}
ORDER BY concept_id
