"""Copying a CDM from any database that SQLAlchemy reaches into a DuckDB file."""
