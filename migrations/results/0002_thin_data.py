"""Adds what the declared tables have gained."""

import sqlalchemy as sa
from alembic import op

from ohdsi_lite.store.results_schema import metadata

revision = "results_0002"
down_revision = "results_0001"


def upgrade() -> None:
    found = op.get_bind().exec_driver_sql("SELECT table_name, column_name FROM duckdb_columns()")
    present = {tuple(row) for row in found}
    for name, table in metadata.tables.items():
        new = [sa.Column(c.name, c.type) for c in table.columns if (name, c.name) not in present]
        if len(new) == len(table.columns):
            op.create_table(name, *new)
        else:
            for column in new:
                op.add_column(name, column)
