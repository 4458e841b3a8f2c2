{# People with a record of a member of each concept's `family`: at any observed time, or only
   in the `days_before` their start. #}
{% from "controls/records.sql" import observed_records %}
WITH had AS (
    SELECT DISTINCT found.person_id, found.concept_id AS member_id
    FROM ({{ observed_records(tables, closing_tables, everyone) }}) AS found
    {% if days_before %}
    JOIN study_person ON study_person.person_id = found.person_id
        AND found.start_day BETWEEN first_day - {{ days_before }} AND first_day
    {% endif %}
    WHERE found.concept_id IN (SELECT member_id FROM family)
)
SELECT concept_id, count(DISTINCT person_id) AS persons
FROM had
JOIN family ON family.member_id = had.member_id
GROUP BY concept_id
ORDER BY concept_id
