"""The look of every figure."""

import io
import math
import re
import textwrap
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, cached_property
from typing import Any, NamedTuple, cast

import matplotlib.style
import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.transforms import ScaledTranslation
from numpy.typing import ArrayLike

from ohdsi_lite.core import Floats
from ohdsi_lite.io.digest import digest, files_digest
from ohdsi_lite.io.resources import PACKAGE
from ohdsi_lite.report.quick import QuickAxes, QuickText, svg_of
from ohdsi_lite.version import __version__

# Blue and vermilion are Okabe and Ito's. A shape or a dash always repeats what a colour says.
BLUE, VERMILION, INK, GREY, PALE = "#0072b2", "#d55e00", "#1f2933", "#6b7682", "#e3e7eb"
WIDE, HALF = 8.6, 4.6  # inches; a phone shows the whole of a half
SMALL, LINE = 8.5, 0.15  # the least size of text that a phone keeps legible, and its line in inches
MANY_POINTS = 600  # beyond this a scatter is smaller as pixels
BETWEEN_FACTS = " · "
WIDEST_RATIO = 20.0

_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "ohdsi-lite",
    "text.parse_math": False,
    "font.size": 9.5,
    "text.color": INK,
    "axes.labelcolor": INK,
    "axes.edgecolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.titley": 1.0,
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-9, 12),
    "xtick.color": GREY,
    "ytick.color": GREY,
    "xtick.labelcolor": INK,
    "ytick.labelcolor": INK,
    "grid.color": PALE,
    "legend.frameon": False,
    "legend.fontsize": 9,
    "legend.handlelength": 1.7,
    "legend.handletextpad": 0.4,
    "legend.columnspacing": 1.0,
}
# Text is measured in matplotlib's own font, the same on every machine, and shown in a narrower one.
_FONT = b"text{font-family:Helvetica,Arial,sans-serif!important}</style>"
_PIXELS_AN_INCH = 96
_LETTER = 0.0076  # inches of an average letter, for each point of its size
_LONGEST_NAME = 240
_FOR_A_PAGE = ContextVar("for_a_page", default=False)
_SHAPE, _EXTRA_DECIMALS = re.compile(rb"<(?:path|use) [^>]*>\s*"), re.compile(rb"(?<=\.\d\d)\d+")


class Drawn(NamedTuple):
    svg: bytes
    width: int  # in pixels
    height: int
    # Of each named point: hundredths of the picture from its left and top, its text and its key.
    points: list[tuple[float, float, str, str]]


class _Drawing(Figure):
    def __init__(self, width: float, height: float) -> None:
        super().__init__(figsize=(width, height))
        self.named: list[tuple[Axes, Floats, list[str], list[str]]] = []

    def points(self) -> Iterator[tuple[float, float, str, str]]:
        for axes, xy, texts, keys in self.named:
            inside = abs(axes.transLimits.transform(axes.transScale.transform(xy)) - 0.5) < 0.501
            places = 100 * (axes.transData - self.transFigure).transform(xy)
            for (x, y), shown, text, key in zip(
                places.tolist(), inside.all(axis=1), texts, keys, strict=True
            ):
                if shown:
                    yield round(x, 2), round(100 - y, 2), text, key

    def _repr_png_(self) -> bytes:
        """Jupyter shows a figure that pyplot does not manage only if it can show itself."""
        png = io.BytesIO()
        with _house_style():
            self.savefig(png, format="png", dpi=110)
        return png.getvalue()


@cache
def _our_settings() -> dict[Any, Any]:
    with matplotlib.style.context(["default", _STYLE]):
        return {name: value for name, value in dict.items(matplotlib.rcParams) if name != "backend"}


def _unlike_ours() -> dict[Any, Any]:
    """Setting all 300 anew would take a tenth of a figure's time."""
    ours, now = _our_settings(), dict(dict.items(matplotlib.rcParams))
    return {name: value for name, value in ours.items() if now[name] != value}


@contextmanager
def _house_style(*, for_a_page: bool = False) -> Iterator[None]:
    with matplotlib.rc_context(_unlike_ours()), warnings.catch_warnings():
        # A browser has the glyphs that matplotlib's font lacks.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")
        before = _FOR_A_PAGE.set(for_a_page)
        try:
            yield
        finally:
            _FOR_A_PAGE.reset(before)


@cache
def _drawing_code() -> str:
    sources = files_digest(PACKAGE.rglob("*.py"))
    return digest(sources, __version__, matplotlib.__version__)


class Plot:
    """A figure that is yet to be drawn. `inputs` are frames, and values with an exact repr."""

    def __init__(self, draw: Callable[..., Figure], *inputs: Any) -> None:
        self._draw, self._inputs = draw, inputs

    @cached_property
    def key(self) -> str:
        """The same in every process for as long as the picture would be."""
        inputs = [
            (list(given), pd.util.hash_pandas_object(given, index=False).to_numpy())
            if isinstance(given, pd.DataFrame)
            else repr(given)
            for given in self._inputs
        ]
        return digest(_drawing_code(), self._draw.__module__, self._draw.__name__, inputs)[:24]

    def titled(self, title: str, subject: str) -> "Plot":
        """The same under a heading, which goes wherever the picture is copied."""
        return Plot(_titled, self, title, subject)

    def __repr__(self) -> str:
        return f"Plot({self.key})"

    def figure(self) -> Figure:
        with _house_style():
            figure = self._draw(*self._inputs)
            figure.draw_without_rendering()  # Ticks take the style in force when first drawn.
        return figure

    def svg(self) -> Drawn:
        with _house_style(for_a_page=True):
            figure = cast(_Drawing, self._draw(*self._inputs))
            svg = svg_of(figure)
        width, height = (round(side * _PIXELS_AN_INCH) for side in figure.get_size_inches())
        compact = _compact(svg).replace(b"</style>", _FONT, 1)
        return Drawn(compact, width, height, list(figure.points()))


def _titled(plot: Plot, title: str, subject: str) -> Figure:
    figure = plot._draw(*plot._inputs)
    room = figure.get_figwidth() - 0.1
    lines = [(line, 10.5, "bold", INK) for line in wrapped(title, letters(room / 1.12, 10.5))]
    lines += [(line, SMALL, "normal", GREY) for line in _facts(subject, letters(room))]
    heights = [LINE * size / SMALL for _, size, _, _ in lines]
    _grow(figure, sum(heights) + 0.14)
    kind = QuickText if _FOR_A_PAGE.get() else Text
    for (line, size, weight, colour), down in zip(lines, np.cumsum(heights), strict=True):
        at = figure.transFigure + ScaledTranslation(0.08, -down, figure.dpi_scale_trans)
        figure.add_artist(kind(0, 1, line, transform=at, size=size, weight=weight, color=colour))
    return figure


def _facts(subject: str, width: int) -> list[str]:
    """Lines that break between facts, and within one only if it is too long."""
    lines: list[str] = []
    for fact in filter(None, subject.split(BETWEEN_FACTS)):
        if lines and len(joined := lines[-1] + BETWEEN_FACTS + fact) <= width:
            lines[-1] = label(joined, width)
        else:
            lines += wrapped(fact, width)
    return lines


def _grow(figure: Figure, inches: float) -> None:
    """Make room at the top. All else keeps its size and its distance from the bottom."""
    share = figure.get_figheight() / (figure.get_figheight() + inches)
    figure.set_figheight(figure.get_figheight() + inches)
    for axes in figure.axes:
        x, y, across, up = axes.get_position(original=True).bounds
        axes.set_position((x, y * share, across, up * share))
    for key in figure.legends:
        key.set_bbox_to_anchor((0, 0, 1, share))


def _compact(svg: bytes) -> bytes:
    """Shapes to a hundredth of a point, where matplotlib writes a millionth. Text is left alone."""

    def shortened(shape: re.Match[bytes]) -> bytes:
        return b" ".join(_EXTRA_DECIMALS.sub(b"", shape[0]).split())

    return _SHAPE.sub(shortened, svg)


def canvas(
    width: float,
    height: float,
    *,
    left: float = 0.7,
    top: float = 0.45,
    bottom: float = 0.55,
    right: float = 0.2,
) -> Figure:
    """Margins are in inches. A layout engine would draw everything twice."""
    figure = _Drawing(width, height)
    figure.subplots_adjust(left / width, bottom / height, 1 - right / width, 1 - top / height)
    return figure


def panels(figure: Figure, rows: int = 1, columns: int = 1, **spacing: float) -> list[Axes]:
    """Axes that need no more than `QuickAxes` give. A user's own figure gets matplotlib's."""
    kind = QuickAxes if _FOR_A_PAGE.get() else Axes
    grid = figure.add_gridspec(rows, columns, **spacing)
    return [figure.add_subplot(grid[place], axes_class=kind) for place in range(rows * columns)]


def name_points(
    axes: Axes, x: ArrayLike, y: ArrayLike, texts: Iterable[str], keys: Iterable[str] | None = None
) -> None:
    """A page shows a point's text on hover and focus. A table's row with its key lights it."""
    said, xy = list(texts), np.column_stack([x, y]).astype(float)
    known = [""] * len(said) if keys is None else list(keys)
    cast(_Drawing, axes.figure).named.append((axes, xy, said, known))


def letters(inches: float, size: float = SMALL) -> int:
    return int(inches / (_LETTER * size))


def wrapped(text: str, width: int, longest: int = _LONGEST_NAME) -> list[str]:
    """A user's name in lines of `width` letters."""
    return textwrap.wrap(label(text, longest), width)


def write_lines(
    axes: Axes, x: float, y: float, lines: Sequence[tuple[str, dict[str, Any]]], ha: str = "right"
) -> None:
    """Each line with its look, centred on the height `y`, at the share `x` of the axes' width.

    Each is a text of its own, to keep its alignment in any font.
    """
    for place, (line, look) in enumerate(lines):
        up = LINE * ((len(lines) - 1) / 2 - place)
        at = axes.get_yaxis_transform()
        at = at + ScaledTranslation(0, up, axes.figure.dpi_scale_trans) if up else at
        axes.text(x, y, line, transform=at, ha=ha, va="center", **look)


def label(text: str, longest: int = 30) -> str:
    """A user's name on one line, in characters that XML allows. Names often differ at the end."""
    plain = "".join(letter if letter.isprintable() else " " for letter in text)
    half = longest // 2
    return plain if len(plain) <= longest else f"{plain[:half]}…{plain[1 - half :]}"


def mark(colour: str, marker: str = "", line: str = "", *, hollow: bool = False) -> Line2D:
    face = "white" if hollow else colour
    handle = Line2D([], [], color=colour, marker=marker, markerfacecolor=face, markersize=5)
    handle.set(linestyle=line)
    return handle


def legend(figure: Figure, entries: Sequence[tuple[Artist, str]], columns: int = 4) -> None:
    """If the names do not fit in `columns`, they take fewer and wrap, and the figure grows."""
    room, handle = letters(figure.get_figwidth(), 9), 6
    names = [wrapped(name, room - handle - 2) or [""] for _, name in entries]
    for used in range(min(columns, len(names)), 0, -1):
        stacks = [
            [line for place in stack for line in names[place]]
            for stack in np.array_split(np.arange(len(names)), used)
        ]
        if sum(handle + max(map(len, lines)) for lines in stacks) <= room:
            break
    if more := max(map(len, stacks)) - math.ceil(len(names) / columns):
        _grow(figure, 0.185 * more)
    # Names go in afterwards, since matplotlib drops those that start with an underscore.
    key = figure.legend(
        [handle for handle, _ in entries],
        [""] * len(names),
        loc="upper center",
        ncols=used,
        borderaxespad=0.1,
    )
    for text, lines in zip(key.get_texts(), names, strict=True):
        text.set_text("\n".join(lines))


def flag_failed(axes: Axes) -> None:
    """On the picture itself, which may be copied out of its page."""
    axes.text(0.02, 0.93, "Does not pass its diagnostics", weight="bold", transform=axes.transAxes)


def logs(ratios: ArrayLike) -> Floats:
    with np.errstate(divide="ignore"):
        return np.log(np.asarray(ratios, dtype=float))


def log_range(log_ratios: ArrayLike, widest: float = WIDEST_RATIO) -> tuple[float, float]:
    """Room for the finite values and for some way either side of no effect."""
    values, reach = np.asarray(log_ratios, dtype=float), math.log(widest)
    values = values[np.isfinite(values)].clip(-reach, reach)
    low, high = values.min(initial=-0.4), values.max(initial=0.4)
    margin = 0.06 * (high - low)
    return float(low - margin), float(high + margin)


def ratio_ticks(axis: Axis, low: float, high: float, most: int = 8) -> None:
    """Label an axis of log ratios with the ratios, as closely as `most` ticks allow."""
    ladders = (
        [0.1, 0.15, 0.25, 0.35, 0.5, 0.7, 1, 1.5, 2, 3, 4, 6, 10, 15, 25],
        [0.05, 0.1, 0.25, 0.5, 1, 2, 4, 10, 20, 50],
        [0.01, 0.05, 0.2, 1, 5, 20, 100],
    )
    for ladder in ladders:
        ticks = [tick for tick in ladder if low <= math.log(tick) <= high]
        if len(ticks) <= most:
            break
    axis.set_ticks(np.log(ticks), [f"{tick:g}" for tick in ticks])
