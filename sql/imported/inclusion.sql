{# The entry events of an ATLAS cohort that meet its first 0, 1, 2, ... inclusion rules. #}
WITH judged AS (
    SELECT
        qualified.person_id,
        {% for rule in range(rules) %}
        count(CASE WHEN inclusion_rule_id <= {{ rule }} THEN 1 END) > {{ rule }} AS met_{{ rule + 1 }},
        {% endfor %}
        TRUE AS met_0
    FROM atlas_qualified_events AS qualified
    LEFT JOIN atlas_inclusion_events AS included
        ON included.person_id = qualified.person_id AND included.event_id = qualified.event_id
    GROUP BY qualified.person_id, qualified.event_id
)
SELECT
    {% for met in range(rules + 1) %}
    count(CASE WHEN met_{{ met }} THEN 1 END) AS entries_{{ met }},
    count(DISTINCT CASE WHEN met_{{ met }} THEN person_id END) AS persons_{{ met }}{{ "," if not loop.last }}
    {% endfor %}
FROM judged
