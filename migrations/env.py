"""Alembic's entry point for both stores. `ohdsi_lite.store.database` supplies the connection."""

import duckdb_sqlalchemy.alembic_impl  # noqa: F401  (teaches Alembic the dialect)
from alembic import context

context.configure(
    connection=context.config.attributes["connection"], transaction_per_migration=True
)
context.run_migrations()
