"""Every table and column of the CDM, for queries that read more than our templates do."""

import tomllib
from collections.abc import Mapping
from functools import cache
from pathlib import Path


@cache
def cdm_columns() -> Mapping[str, tuple[str, ...]]:
    listed = tomllib.loads(Path(__file__).with_name("cdm_columns.toml").read_text("utf-8"))
    return {table: tuple(columns.split()) for table, columns in listed.items()}
