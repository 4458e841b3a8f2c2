"""How a result shows itself: one list of blocks, drawn as text for a terminal or as HTML."""

import html
import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import pandas as pd

from ohdsi_lite.report.formats import plain

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from ohdsi_lite.report.page import Page

MOST_ROWS = 40

# Without these classes, Jupyter would set a name between two $ signs as mathematics.
_FRAME = (
    '<div class="ohdsi-lite tex2jax_ignore mathjax_ignore"><style>'
    "div.ohdsi-lite{max-width:60em} div.ohdsi-lite p{margin:.4em 0}"
    "div.ohdsi-lite table{margin:.6em 0;table-layout:auto}"
    "div.ohdsi-lite table th,div.ohdsi-lite table td{text-align:left!important}</style>%s</div>"
)


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Note:
    """A paragraph that belongs under no heading."""

    text: str


Block: TypeAlias = Heading | Note | str | pd.DataFrame


@dataclass(frozen=True)
class Card:
    """The answer that a report opens with."""

    model: str  # or whatever else it is about
    tone: str  # the page's class: effect, ready, open or caution
    headline: str
    findings: list[str]

    def blocks(self) -> list[Block]:
        title = f"{self.model}: {self.headline}" if self.model else self.headline
        return [Heading(title), *self.findings]


class Shown:
    """A result that sums itself up in headings, paragraphs and small tables."""

    def _blocks(self) -> Iterable[Block]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return as_text(self._blocks(), most_rows=MOST_ROWS)

    def _repr_html_(self) -> str:
        return _FRAME % "".join(map(_as_html, self._blocks()))


class Reported(Shown):
    """A result that has a report."""

    def _page(self) -> "Page":
        raise NotImplementedError

    @property
    def figures(self) -> Mapping[str, "Figure"]:
        """The report's matplotlib figures by name. Each is drawn when it is asked for."""
        return self._page().figures()

    def show_report(self) -> "InlineReport":
        """The whole report, inside a notebook's cell."""
        return InlineReport(self._page())

    def write_report(self, path: str | PathLike[str]) -> Path:
        """Write the report as one HTML file, and give its path."""
        return self._page().write(path)


class InlineReport:
    def __init__(self, page: "Page") -> None:
        self._page = page

    @cached_property
    def _html(self) -> str:
        # Without a base of its own, a link within the page would load the notebook's address.
        return self._page.html().replace("<head>", '<head><base href="about:srcdoc">', 1)

    def __repr__(self) -> str:
        return "<A report, for a notebook to show. write_report(path) saves it.>"

    def _repr_html_(self) -> str:
        """In a frame, so that neither page's styles or scripts reach the other."""
        return (
            '<iframe title="Report" sandbox="allow-scripts allow-downloads" width="100%" '
            f'height="700" style="border:1px solid #888" srcdoc="{html.escape(self._html)}">'
            "</iframe>"
        )


def as_text(blocks: Iterable[Block], most_rows: int | None = None) -> str:
    """For a terminal: in plain signs, and with no character of a name that could steer it."""
    lines: list[str] = []
    for before, block in pairwise([Heading(""), *blocks]):
        if isinstance(before, pd.DataFrame) and isinstance(block, pd.DataFrame):
            lines.append("")
        lines += _lines(block, most_rows)
    return "\n".join(lines).strip("\n")


def _lines(block: Block, most_rows: int | None) -> list[str]:
    if isinstance(block, Heading):
        return ["", _printable(block.text)]
    if isinstance(block, Note):
        return ["", *textwrap.wrap(_printable(block.text), 100)]
    if isinstance(block, str):
        return textwrap.wrap(_printable(block), 100, initial_indent="  ", subsequent_indent="  ")
    shown = block.iloc[:most_rows]
    rows = [[*map(_printable, row)] for row in (shown.columns, *shown.itertuples(False, None))]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(["", *map(str.ljust, row, widths)]).rstrip() for row in rows]
    return lines + [f"  ... and {len(block) - len(shown):,} more."] * (len(block) > len(shown))


def _printable(cell: object) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in plain(str(cell)))


def _as_html(block: Block) -> str:
    if isinstance(block, Heading):
        return f"<h4>{html.escape(block.text)}</h4>"
    if isinstance(block, Note | str):
        return f"<p>{html.escape(block if isinstance(block, str) else block.text)}</p>"
    return block.to_html(index=False, escape=True, border=0, max_rows=MOST_ROWS)
