{# Rows that share a day become one entry. #}
{% from "macros.sql" import eras %}
WITH usable_row AS ({% include "imported/usable.sql" %})
{{ eras("usable_row", "person_id", 0) }}
