"""Filling a template, and putting the page in place."""

import base64
import hashlib
import platform
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
from matplotlib.figure import Figure

from ohdsi_lite.io.resources import data_folder
from ohdsi_lite.io.writing import write_whole
from ohdsi_lite.report import formats
from ohdsi_lite.report.blocks import Card
from ohdsi_lite.report.gallery import Figures, Gallery
from ohdsi_lite.version import __version__

_LIBRARIES = ("numpy", "scipy", "pandas", "numba", "duckdb", "matplotlib")
_FILTERS = (
    formats.change,
    formats.count,
    formats.counted,
    formats.exposure_of,
    formats.listing,
    formats.moment,
    formats.number,
    formats.p_value,
    formats.percent,
    formats.ratio,
)


@cache
def _environment() -> jinja2.Environment:
    folder = data_folder("templates") / "report"
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(folder),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: formats.MISSING if value is None else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {function.__name__: function for function in _FILTERS}
    environment.tests["known"] = pd.notna
    script = (folder / "controls.js").read_text("utf-8")
    environment.globals |= {
        "script": script,
        # The page lets no other script run.
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "versions": {"ohdsi-lite": __version__, "Python": platform.python_version()}
        | {library: version(library) for library in _LIBRARIES},
    }
    return environment


class Page:
    """A report, which gives its HTML or its figures."""

    def __init__(self, template: str, /, verdicts: Sequence[Card] = (), **values: Any) -> None:
        """`verdicts` are the answer of a result that has no other way to give it in words."""
        self.verdicts = verdicts
        self._template, self._values = template, values | {"verdicts": verdicts}

    def html(self) -> str:
        return self._filled(Gallery())

    def figures(self) -> Mapping[str, Figure]:
        """The page's figures by name, in its order."""
        gallery = Gallery(draws=False)
        self._filled(gallery)
        return Figures(gallery.plots)

    def write(self, path: str | PathLike[str], earlier_page: str = "") -> Path:
        """A figure that `earlier_page` has is copied from it."""
        write_whole(Path(path), self._filled(Gallery(earlier_page)).encode())
        return Path(path)

    def _filled(self, gallery: Gallery) -> str:
        return _environment().get_template(self._template).render(gallery=gallery, **self._values)
