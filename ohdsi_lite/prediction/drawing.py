"""What risk models' figures share. The first model is blue and solid, the second red and dashed."""

from collections.abc import Iterator
from typing import Any

import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from ohdsi_lite.report.figures import BLUE, GREY, HALF, INK, VERMILION, canvas, mark, panels

Names = tuple[str, ...]

LOOKS = ((BLUE, "-", "o"), (VERMILION, "--", "s"))
GUIDE: dict[str, Any] = {"color": GREY, "linewidth": 0.9, "linestyle": ":"}


def single(height: float, **margins: float) -> tuple[Figure, Axes]:
    """One panel, which fits a phone."""
    figure = canvas(HALF, height, **{"left": 0.8, "right": 0.25} | margins)
    return figure, panels(figure)[0]


def band(axes: Axes, x: Any, y: Any, lb: Any, ub: Any, look: int = 0) -> None:
    colour, line, _ = LOOKS[look]
    axes.fill_between(x, lb, ub, color=colour, alpha=0.14, linewidth=0)
    axes.plot(x, y, color=colour, linestyle=line, linewidth=1.6)


def by_model(table: pd.DataFrame, names: Names) -> Iterator[tuple[int, pd.DataFrame]]:
    for look, name in enumerate(names):
        if len(rows := table[table.model == name]):
            yield look, rows


def percents(*axes: Axis) -> None:
    for axis in axes:
        axis.set_major_formatter(FuncFormatter(lambda share, _: f"{100 * share:.6g}%"))


def model_keys(names: Names, *guides: tuple[str, str]) -> list[tuple[Artist, str]]:
    """For a legend. A guide is a name and the style of its line."""
    lines = [(colour, line, name) for (colour, line, _), name in zip(LOOKS, names, strict=False)]
    lines += [(INK, line, name) for name, line in guides]
    return [(mark(colour, line=line), name) for colour, line, name in lines]
