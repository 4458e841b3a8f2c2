"""The two DuckDB files of a study's output folder."""
