"""Forest plots of sites, and I squared before and after calibration."""

from typing import Any, Literal, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ohdsi_lite.report import figures
from ohdsi_lite.report.figures import BLUE, GREY, INK, PALE, VERMILION, mark
from ohdsi_lite.report.forest import draw_interval
from ohdsi_lite.report.formats import RatioInterval, ratio

LOW_I2 = 0.25
_NAMED_POINTS = 12


class Line(NamedTuple):
    name: str
    intervals: tuple[RatioInterval, ...]  # one for each panel
    kind: Literal["site", "left_out", "pool", "prediction"] = "site"
    note: str = ""  # written where it has no interval


def site_forest(lines: tuple[Line, ...], titles: tuple[str, ...], measure: str) -> Figure:
    names = [figures.label(line.name) for line in lines]
    left = max(0.32 + 0.068 * max(map(len, names)), 1.0)
    figure = figures.canvas(figures.WIDE, 0.95 + 0.25 * len(lines), left=left, top=0.35, right=0.05)
    shown = [each for line in lines if line.kind != "prediction" for each in line.intervals]
    ends = [end for each in shown for end in (each.lower, each.ratio, each.upper)]
    low, high = figures.log_range(figures.logs(ends), widest=50)
    start, bottom, room, height = figure.subplotpars.left, *_frame(figure, len(titles))
    for panel, title in enumerate(titles):
        axes = figure.add_axes((start + panel * room, bottom, room - 1.4 / figures.WIDE, height))
        axes.set(xlim=(low, high), ylim=(len(lines) - 0.4, -0.6), yticks=[])
        axes.set_title(title, loc="left", size=10, weight="bold")
        beside: dict[str, Any] = {"va": "center", "transform": axes.get_yaxis_transform()}
        for y, (line, name) in enumerate(zip(lines, names, strict=True)):
            each = line.intervals[panel]
            look: dict[str, Any] = beside | {"color": VERMILION if line.kind == "left_out" else INK}
            look["weight"] = "bold" if line.kind == "pool" else "normal"
            if not panel:
                axes.text(-0.06, y, name, ha="right", **look)
            _draw(axes, y, line, each)
            words = f"{ratio(each.ratio)} ({each.span})" if each.ratio > 0 else each.span
            if each.known:
                axes.text(1.06, y, words, size=8.5, **look)
            else:
                axes.text(1.06, y, line.note, size=8.5, style="italic", color=GREY, **beside)
        if pools := [y for y, line in enumerate(lines) if line.kind == "pool"]:
            axes.axhline(pools[0] - 0.5, color=PALE, linewidth=1)
        axes.axvline(0, color=INK, linewidth=0.9, zorder=1)
        axes.spines["left"].set_visible(False)
        axes.set_xlabel(measure.capitalize())
        figures.ratio_ticks(axes.xaxis, low, high, most=10 // len(titles))
    return figure


def _frame(figure: Figure, panels: int) -> tuple[float, float, float]:
    edges = figure.subplotpars
    return edges.bottom, (edges.right - edges.left) / panels, edges.top - edges.bottom


def _draw(axes: Axes, y: int, line: Line, each: RatioInterval) -> None:
    lower, centre, upper = figures.logs([each.lower, each.ratio, each.upper])
    low, high = axes.get_xlim()
    if line.kind == "pool" and low <= lower <= centre <= upper <= high:
        axes.fill([lower, centre, upper, centre], y + np.array([0, 0.33, 0, -0.33]), color=INK)
        return
    looks = {"site": (BLUE, "s"), "left_out": (VERMILION, "X"), "pool": (INK, "D")}
    draw_interval(axes, y, each, *looks.get(line.kind, (GREY, "")), hollow=False)


def i2_plot(points: tuple[tuple[str, float, float], ...]) -> Figure:
    """Each point is a label, with I squared before and after calibration."""
    figure = figures.canvas(figures.HALF, 3.3, top=0.4, left=0.75)
    axes = figure.add_subplot()
    few = len(points) <= _NAMED_POINTS
    labelled = -1.0
    for name, before, after in sorted(points, key=lambda point: point[1]):
        axes.plot([0, 1], [before, after], "o-", color=BLUE, ms=4.5, alpha=0.85 if few else 0.3)
        if few:
            labelled = max(before, labelled + 0.055)
            axes.text(-0.05, labelled, figures.label(name, 22), ha="right", va="center", size=8.5)
    axes.axhline(LOW_I2, color=GREY, linestyle="--", linewidth=1)
    axes.set(xlim=(-0.9 if few else -0.2, 1.2), ylim=(-0.04, max(1.02, labelled + 0.04)))
    axes.set_ylabel("I\N{SUPERSCRIPT TWO}")
    axes.set_xticks([0, 1], ["Before calibration", "After"])
    axes.set_yticks(np.linspace(0, 1, 5), ["0%", "25%", "50%", "75%", "100%"])
    key = [(mark(BLUE, "o", "-"), "A question in one analysis"), (mark(GREY, line="--"), "25%")]
    figures.legend(figure, key)
    return figure
