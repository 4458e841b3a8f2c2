"""Renders the SELECT statements under sql/. Values are numbers and our own names, never text."""

from functools import cache
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ohdsi_lite.cdm.schema import ERA_GAP_DAYS, ERA_SOURCES, EVENTS, RECORDS
from ohdsi_lite.io.resources import data_folder


def render(template: str, **values: Any) -> str:
    return _environment().get_template(f"{template}.sql").render(values)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(data_folder("sql")),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        EVENTS=EVENTS, RECORDS=RECORDS, ERA_SOURCES=ERA_SOURCES, ERA_GAP_DAYS=ERA_GAP_DAYS
    )
    return environment
