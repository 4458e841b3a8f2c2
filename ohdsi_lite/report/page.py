"""A page: a filled template, with its script and the filters that templates share."""

import base64
import gzip
import hashlib
import html
import platform
import re
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
from markupsafe import Markup
from matplotlib.figure import Figure

from ohdsi_lite.io.documents import csv_text
from ohdsi_lite.io.resources import data_folder
from ohdsi_lite.io.writing import write_whole
from ohdsi_lite.report import absolute, formats
from ohdsi_lite.report.blocks import Card
from ohdsi_lite.report.forest import bar_style
from ohdsi_lite.report.gallery import Figures, Gallery
from ohdsi_lite.version import __version__

_LIBRARIES = ("numpy", "scipy", "pandas", "numba", "duckdb", "matplotlib")
_METHODS = re.compile(r'<div class="paper">(.*?)</div>', re.DOTALL)  # as page.html has them
_SCRIPTS = ("cells", "keyboard", "tables", "downloads", "figures", "start")


def linked(text: str, anchors: Mapping[str, str]) -> Markup:
    """The text, with a link from the first place where each phrase stands to its anchor."""
    left = {phrase: anchor for phrase, anchor in anchors.items() if phrase and phrase in text}
    if not left:
        return Markup.escape(text)
    phrases = "|".join(map(re.escape, sorted(left, key=len, reverse=True)))
    pieces = re.split(rf"(?<!\w)({phrases})(?!\w)", text)
    link = Markup('<a href="#{}">{}</a>')
    return Markup().join(
        link.format(left.pop(piece), piece) if place % 2 and piece in left else piece
        for place, piece in enumerate(pieces)
    )


def packed(text: str) -> Markup:
    """As gzip in base 64, for the page's script to unpack when it is asked for."""
    return Markup(base64.b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode())


_FILTERS = (
    bar_style,
    csv_text,
    linked,
    packed,
    formats.arms_of,
    formats.subject_of,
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
    environment.policies["json.dumps_kwargs"] = {"ensure_ascii": False}
    script = "\n".join((folder / f"script/{name}.js").read_text("utf-8") for name in _SCRIPTS)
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
        template = _environment().get_template(self._template)
        return gallery.with_links(template.render(gallery=gallery, **self.values))
