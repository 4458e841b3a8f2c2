"""Estimates side by side, before and after calibration."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from ohdsi_lite.core import Floats
from ohdsi_lite.report import figures
from ohdsi_lite.report.figures import BLUE, GREY, HALF, INK, LINE, PALE, SMALL, VERMILION, mark
from ohdsi_lite.report.formats import RatioInterval

_NAME_LETTERS = 22
_APART = 0.07  # inches from the middle of a row to each of its intervals


class ForestRow(NamedTuple):
    name: str
    uncalibrated: RatioInterval
    calibrated: RatioInterval
    flagged: bool
    note: str  # written in place of the intervals, or beside them if the row is flagged
    key: str = ""  # of its row in a table
    detail: str = ""  # under its name


def forest_plot(rows: tuple[ForestRow, ...], measure: str) -> Figure:
    names = [_name(row) for row in rows]
    heights = np.array([max(0.36, 0.1 + LINE * len(lines)) for lines in names])
    longest = max(len(line) for lines in names for line, _ in lines)
    left = max(0.2 + 0.074 * longest, 0.9)
    figure = figures.canvas(HALF, 0.9 + heights.sum(), left=left, top=0.35)
    [axes] = figures.panels(figure)
    shown = [each for row in rows for each in (row.uncalibrated, row.calibrated)]
    ends = [end for each in shown for end in (each.lower, each.ratio, each.upper)]
    low, high = figures.log_range(figures.logs(ends), widest=100)
    axes.set(xlim=(low, high), ylim=(heights.sum(), 0), yticks=[])
    middles = heights.cumsum() - heights / 2
    for y, row, lines in zip(middles, rows, names, strict=True):
        figures.write_lines(axes, -0.03, y, lines)
        if not row.uncalibrated.known:
            behind = {"facecolor": "white", "linewidth": 0, "pad": 1}
            look = {"color": GREY, "style": "italic", "size": SMALL, "bbox": behind}
            figures.write_lines(axes, 0.02, y, [(row.note, look)], ha="left")

    key = [(mark(GREY, "o", "-", hollow=True), "Uncalibrated")]
    before = [row.uncalibrated for row in rows]
    draw_intervals(axes, middles - _APART, before, GREY, "o", hollow=True)
    _name_intervals(axes, middles - _APART, rows, "uncalibrated", measure)
    _name_intervals(axes, middles + _APART, rows, "calibrated", measure)
    for flagged, colour, marker in ((False, BLUE, "s"), (True, VERMILION, "X")):
        own = [n for n, row in enumerate(rows) if row.flagged == flagged and row.calibrated.known]
        if own:
            after = [rows[n].calibrated for n in own]
            draw_intervals(axes, middles[own] + _APART, after, colour, marker, hollow=False)
            key.append(
                (mark(colour, marker, "-"), "Calibrated" + f", {rows[own[0]].note}" * flagged)
            )
    rules = heights.cumsum()[:-1]
    across = broken(np.full(rules.size, low), np.full(rules.size, high))
    axes.plot(across, broken(rules, rules), color=PALE, linewidth=0.8, zorder=1)
    axes.axvline(0, color=INK, linewidth=0.9, zorder=1)
    axes.spines["left"].set_visible(False)
    axes.set_xlabel(f"{measure.capitalize()} with 95% interval")
    figures.ratio_ticks(axes.xaxis, low, high, most=7)
    figures.legend(figure, key)
    return figure


def _name(row: ForestRow) -> list[tuple[str, dict[str, Any]]]:
    parts: list[tuple[str, dict[str, Any]]] = [
        (row.name, {}),
        (row.detail, {"color": GREY, "size": SMALL}),
        (row.note * row.flagged, {"color": VERMILION, "size": SMALL}),
    ]
    lines = [(line, look) for text, look in parts for line in figures.wrapped(text, _NAME_LETTERS)]
    return lines or [("", {})]


def _name_intervals(
    axes: Axes, y: Floats, rows: Sequence[ForestRow], stage: str, measure: str
) -> None:
    """An interval without an estimate is named at its one limit."""
    intervals = [getattr(row, stage) for row in rows]
    at = [(e.lower or e.upper) if e.one_sided else e.ratio for e in intervals]
    texts = [
        f"{', '.join(filter(None, (row.name, row.detail)))}: {stage} {measure} {each.text}"
        + f", {row.note}" * row.flagged
        for row, each in zip(rows, intervals, strict=True)
    ]
    x = figures.logs(at).clip(*axes.get_xlim())
    figures.name_points(axes, x, y, texts, [row.key for row in rows])


def broken(starts: Floats, ends: Floats) -> Floats:
    """Many segments as one line, which is far smaller in SVG."""
    return np.column_stack([starts, ends, np.full(len(starts), np.nan)]).ravel()


def draw_interval(
    axes: Axes, y: float, interval: RatioInterval, colour: str, marker: str, *, hollow: bool
) -> None:
    draw_intervals(axes, [y], [interval], colour, marker, hollow=hollow)


def draw_intervals(
    axes: Axes,
    heights: ArrayLike,
    intervals: Sequence[RatioInterval],
    colour: str,
    marker: str,
    *,
    hollow: bool,
) -> None:
    """An arrowhead marks an end that lies off the scale."""
    y = np.asarray(heights, float)[[each.known for each in intervals]]
    if not (known := [each for each in intervals if each.known]):
        return
    low, high = axes.get_xlim()
    lower, centre, upper = figures.logs([(e.lower, e.ratio, e.upper) for e in known]).T
    axes.plot(broken(lower, upper).clip(low, high), broken(y, y), color=colour, linewidth=1.8)
    for edge, beyond, arrow in ((low, lower < low, "<"), (high, upper > high, ">")):
        if beyond.any():
            axes.plot([edge] * beyond.sum(), y[beyond], arrow, color=colour, ms=6, clip_on=False)
    for place, each in enumerate(known):
        if each.one_sided:  # There is no point to mark, so the one limit is named.
            limit, sign = (lower[place], -1) if each.lower > 0 else (upper[place], 1)
            at, align = (
                (float(np.clip(limit, low, high)), y[place]),
                "left" if sign > 0 else "right",
            )
            axes.plot(*at, marker="|", color=colour, markersize=8, markeredgewidth=1.8)
            beside: dict[str, Any] = {"textcoords": "offset points", "ha": align, "va": "center"}
            axes.annotate(each.figure, at, (6 * sign, 0), color=colour, size=SMALL, **beside)
    face, finite = "white" if hollow else colour, np.isfinite(centre)
    axes.plot(centre[finite], y[finite], ls="", marker=marker, color=colour, mfc=face, ms=6.5)


def bar_style(interval: RatioInterval) -> str:
    """For a table's cell: where the ends and the estimate lie, in hundredths from 0.1 to 10."""
    places = {"l": interval.lower, "u": interval.upper}
    if 0.1 <= interval.ratio <= 10:
        places["m"] = interval.ratio
    return ";".join(
        f"--{name}:{50 + 50 * math.log10(min(max(value, 0.1), 10)):.1f}%"
        for name, value in places.items()
    )
