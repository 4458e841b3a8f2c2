{% from "macros.sql" import observed %}
{{ observed(filled) }}
