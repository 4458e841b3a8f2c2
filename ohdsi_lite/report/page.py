"""Filling a template, and putting the page in place."""

from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from ohdsi_lite.core import DIAGNOSTIC_LABELS
from ohdsi_lite.errors import InputError
from ohdsi_lite.report import formats
from ohdsi_lite.report.figures import Gallery
from ohdsi_lite.resources import data_folder

_FILTERS = (
    formats.change,
    formats.count,
    formats.counted,
    formats.listing,
    formats.moment,
    formats.number,
    formats.p_value,
    formats.percent,
    formats.ratio,
)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(data_folder("templates") / "report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: formats.MISSING if value is None else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {function.__name__: function for function in _FILTERS}
    environment.filters["diagnostic_label"] = DIAGNOSTIC_LABELS.__getitem__
    environment.tests["known"] = pd.notna
    return environment


def write_page(path: Path, template: str, **values: Any) -> Path:
    """Written aside and swapped in, so that a reader never meets half a page."""
    page = _environment().get_template(template).render(gallery=Gallery(), **values)
    aside = path.with_name(f".{path.name}")
    try:
        aside.write_text(page, encoding="utf-8", newline="\n")
        aside.replace(path)
    except OSError as error:
        raise InputError(
            f"{path} cannot be written: {error.strerror}. Check the folder's space and permissions."
        ) from None
    return path
