"""A page: a filled template, with its figures named, numbered and drawn once each."""

import base64
import gc
import hashlib
import html
import platform
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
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
from ohdsi_lite.report import absolute, formats
from ohdsi_lite.report.blocks import Card
from ohdsi_lite.report.figures import Plot
from ohdsi_lite.version import __version__

_LIBRARIES = ("numpy", "scipy", "pandas", "numba", "duckdb", "matplotlib")
# As parts.html writes it.
_IMAGE = re.compile(
    r'<img data-key="(\w+)" width="(\d+)" height="(\d+)" '
    r'src="data:image/svg\+xml;base64,([\w+/=]+)"'
)
_METHODS = re.compile(r'<div class="paper">(.*?)</div>', re.DOTALL)  # as page.html has them
_FILTERS = (
    absolute.absolute_lines,
    absolute.arm_pair,
    absolute.e_value_pair,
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


@dataclass(frozen=True)
class Picture:
    number: int  # 0 if it is left out
    name: str
    key: str = ""
    width: int = 0
    height: int = 0
    svg: str | None = None  # in base 64; None where the page has shown it already


class Gallery:
    """Names and numbers figures as a template meets them, and draws each once."""

    def __init__(self, earlier_page: str = "", *, draws: bool = True) -> None:
        """What an earlier page has, such as the controls before unblinding, is not drawn again."""
        self._earlier = {
            key: (int(width), int(height), svg)
            for key, width, height, svg in _IMAGE.findall(earlier_page)
        }
        self.plots: dict[str, Plot] = {}
        self._draws = draws
        self._numbers: dict[str, int] = {}
        self._scope: tuple[str, ...] = ()
        self._spares = False

    def within(self, *names: str | None, spare: bool = False, caller: Callable[[], str]) -> str:
        """For a template's `call` block: the names of what it holds start with these.

        With `spare`, a page leaves out its figures.
        """
        outer = self._scope, self._spares
        self._scope, self._spares = (*self._scope, *filter(None, names)), spare or self._spares
        inner = caller()
        self._scope, self._spares = outer
        return inner

    def full_name(self, name: str) -> str:
        return "/".join([*self._scope, name])

    def has_shown(self, plot: Plot) -> bool:
        return plot.key in self._numbers

    def show(self, name: str, plot: Plot) -> Picture:
        name = wanted = self.full_name(name)
        if self._spares and self._draws:
            return Picture(0, name)
        repeats = 1
        while name in self.plots:
            name = f"{wanted} {(repeats := repeats + 1)}"
        self.plots[name] = plot
        is_new = not self.has_shown(plot)
        number = self._numbers.setdefault(plot.key, len(self._numbers) + 1)
        if not (is_new and self._draws):
            return Picture(number, name)
        return Picture(number, name, plot.key, *(self._earlier.get(plot.key) or _drawn(plot)))


def _drawn(plot: Plot) -> tuple[int, int, str]:
    # A figure is thousands of objects in cycles. If they live through collections, they bring on
    # a sweep of the whole process, which takes as long as five figures.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        svg, width, height = plot.svg()
    finally:
        gc.collect(0)
        if was_collecting:
            gc.enable()
    return width, height, base64.b64encode(svg).decode()


class Figures(Mapping[str, Figure]):
    """Each is drawn when it is first asked for."""

    def __init__(self, plots: Mapping[str, Plot]) -> None:
        self._plots, self._drawn = plots, dict[str, Figure]()

    def __getitem__(self, name: str) -> Figure:
        if name not in self._plots:
            raise KeyError(f"There is no figure {name!r}. Choose from {list(self)}.")
        if name not in self._drawn:
            self._drawn[name] = self._plots[name].figure()
        return self._drawn[name]

    def __contains__(self, name: object) -> bool:
        return name in self._plots

    def __iter__(self) -> Iterator[str]:
        return iter(self._plots)

    def __len__(self) -> int:
        return len(self._plots)

    def __repr__(self) -> str:
        return f"Figures({list(self)})"


class Page:
    """A report, which gives its HTML or its figures."""

    def __init__(self, template: str, /, verdicts: Sequence[Card] = (), **values: Any) -> None:
        """`verdicts` are the answer of a result that has no other way to give it in words."""
        self.verdicts = verdicts
        self._template = template
        self.values: dict[str, Any] = values | {"verdicts": verdicts}

    def html(self) -> str:
        return self._filled(Gallery())

    def figures(self) -> Mapping[str, Figure]:
        """The page's figures by name, in its order."""
        gallery = Gallery(draws=False)
        self._filled(gallery)
        return Figures(gallery.plots)

    def methods(self) -> list[str]:
        """The paragraphs of its methods, as plain text."""
        paragraphs = _METHODS.findall(self._filled(Gallery(draws=False)))[0].split("</p>")
        texts = (html.unescape(re.sub("<.*?>", "", each)) for each in paragraphs)
        return [" ".join(text.split()) for text in texts if text.strip()]

    def write(
        self, path: str | PathLike[str], earlier_page: str = "", *, shared: bool = False
    ) -> Path:
        """A figure that `earlier_page` has is copied from it."""
        write_whole(Path(path), self._filled(Gallery(earlier_page)).encode(), shared=shared)
        return Path(path)

    def _filled(self, gallery: Gallery) -> str:
        return _environment().get_template(self._template).render(gallery=gallery, **self.values)
