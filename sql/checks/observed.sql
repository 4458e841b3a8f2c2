{% from "macros.sql" import observed %}
{{ observed(closing_tables) }}
