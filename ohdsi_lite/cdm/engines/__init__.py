"""The databases that can run our SQL: DuckDB, PostgreSQL and Spark."""
