"""The look of every figure."""

import io
import math
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any

import matplotlib.style
import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from numpy.typing import ArrayLike

from ohdsi_lite.core import Floats
from ohdsi_lite.io.digest import digest, files_digest
from ohdsi_lite.io.resources import PACKAGE
from ohdsi_lite.version import __version__

# Blue and vermilion are Okabe and Ito's. A shape or a dash always repeats what a colour says.
BLUE, VERMILION, INK, GREY, PALE = "#0072b2", "#d55e00", "#1f2933", "#6b7682", "#e3e7eb"
WIDE, HALF = 8.6, 4.9  # inches
MANY_POINTS = 600  # beyond this a scatter is smaller as pixels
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
    "xtick.color": GREY,
    "ytick.color": GREY,
    "xtick.labelcolor": INK,
    "ytick.labelcolor": INK,
    "grid.color": PALE,
    "legend.frameon": False,
    "legend.fontsize": 9,
    "legend.handletextpad": 0.4,
    "legend.columnspacing": 1.0,
}
# Text is measured in matplotlib's own font, the same on every machine, and shown in a narrower one.
_FONT = b"text{font-family:Helvetica,Arial,sans-serif!important}</style>"
_NO_METADATA = dict.fromkeys(["Date", "Creator", "Format", "Type"])
_PIXELS_AN_INCH = 96
_SHAPE, _EXTRA_DECIMALS = re.compile(rb"<(?:path|use) [^>]*>\s*"), re.compile(rb"(?<=\.\d\d)\d+")


class _Drawing(Figure):
    def _repr_png_(self) -> bytes:
        """Jupyter shows a figure that pyplot does not manage only if it can show itself."""
        png = io.BytesIO()
        with _house_style():
            self.savefig(png, format="png", dpi=110)
        return png.getvalue()


@contextmanager
def _house_style() -> Iterator[None]:
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        # A browser has the glyphs that matplotlib's font lacks.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")
        yield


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

    def figure(self) -> Figure:
        with _house_style():
            figure = self._draw(*self._inputs)
            figure.draw_without_rendering()  # Ticks take the style in force when first drawn.
        return figure

    def svg(self) -> tuple[bytes, int, int]:
        """With its width and height in pixels."""
        svg = io.BytesIO()
        with _house_style():
            figure = self._draw(*self._inputs)
            figure.savefig(svg, format="svg", dpi=170, metadata=_NO_METADATA)
        width, height = (round(side * _PIXELS_AN_INCH) for side in figure.get_size_inches())
        return _compact(svg.getvalue()).replace(b"</style>", _FONT, 1), width, height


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
    figure = _Drawing(figsize=(width, height))
    figure.subplots_adjust(left / width, bottom / height, 1 - right / width, 1 - top / height)
    return figure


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
    handles, names = zip(*entries, strict=True)
    # Names go in afterwards, since matplotlib drops those that start with an underscore.
    blanks = [""] * len(names)
    key = figure.legend(handles, blanks, loc="upper center", ncols=columns, borderaxespad=0.1)
    for text, name in zip(key.get_texts(), names, strict=True):
        text.set_text(name)


def flag_failed(axes: Axes) -> None:
    """On the picture itself, which may be copied out of its page."""
    axes.text(0.02, 0.94, "Does not pass its diagnostics", weight="bold", transform=axes.transAxes)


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
