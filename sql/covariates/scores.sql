{# Each category of a score counts once, at its highest. An era starts when its first occurrence
   does, so occurrences can stand in for eras. #}
{% from "macros.sql" import records %}
SELECT analysis_id, row_id, CAST(sum(points) AS INTEGER) AS points
FROM (
    SELECT analysis_id, row_id, max(points) AS points
    FROM ({{ records("condition_era" if "condition_era" in filled else "condition_occurrence") }})
        AS past
    JOIN score_concept ON score_concept.concept_id = past.concept_id
    JOIN covariate_entry ON covariate_entry.person_id = past.person_id
    WHERE start_day <= index_day - {{ gap }}
    GROUP BY analysis_id, row_id, category
) AS by_category
GROUP BY analysis_id, row_id
ORDER BY analysis_id, row_id
