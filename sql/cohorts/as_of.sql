{# A table as it would be if the data ended on a date. #}
{% set last = "DATE '" ~ until.isoformat() ~ "'" %}
SELECT
    {% for column in columns %}
    {% if column in dates[1:] %}
    CASE WHEN "{{ column }}" > {{ last }} THEN {{ last }} ELSE "{{ column }}" END AS
    {% endif %}
    "{{ column }}"{{ "," if not loop.last }}
    {% endfor %}
FROM uncut_{{ name }}
WHERE {{ dates[0] }} <= {{ last }}
