"""Filling a template, and putting the page in place."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
from matplotlib.figure import Figure

from ohdsi_lite.core import DIAGNOSTIC_LABELS
from ohdsi_lite.errors import InputError
from ohdsi_lite.report import formats
from ohdsi_lite.report.gallery import Figures, Gallery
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


class Page:
    """A report, which gives its HTML or its figures."""

    def __init__(self, template: str, /, **values: Any) -> None:
        self._template, self._values = template, values

    def html(self) -> str:
        return self._filled(Gallery())

    def figures(self) -> Mapping[str, Figure]:
        """The page's figures by name, in its order."""
        gallery = Gallery(draws=False)
        self._filled(gallery)
        return Figures(gallery.plots)

    def write(self, path: str | PathLike[str]) -> Path:
        """Written aside and swapped in, so that a reader never meets half a page."""
        path, html = Path(path), self.html()
        aside = path.with_name(f".{path.name}")
        try:
            aside.write_text(html, encoding="utf-8", newline="\n")
            aside.replace(path)
        except OSError as error:
            with suppress(OSError):
                aside.unlink()
            raise InputError(
                f"{path} cannot be written: {error.strerror}. "
                "Check the folder's space and permissions."
            ) from None
        return path

    def _filled(self, gallery: Gallery) -> str:
        return _environment().get_template(self._template).render(gallery=gallery, **self._values)
