"""Estimates side by side, before and after calibration."""

import math
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ohdsi_lite.report import figures
from ohdsi_lite.report.figures import BLUE, GREY, INK, PALE, VERMILION, mark
from ohdsi_lite.report.formats import RatioInterval


class ForestRow(NamedTuple):
    name: str
    uncalibrated: RatioInterval
    calibrated: RatioInterval
    flagged: bool
    note: str  # written in place of the intervals, or beside them if the row is flagged


def forest_plot(rows: tuple[ForestRow, ...], measure: str) -> Figure:
    names = [figures.label(row.name) for row in rows]
    left = max(0.3 + 0.08 * max(map(len, names)), 1.3)
    figure = figures.canvas(figures.WIDE, 0.95 + 0.42 * len(rows), left=left, top=0.35)
    axes = figure.add_subplot()
    shown = [each for row in rows for each in (row.uncalibrated, row.calibrated)]
    ends = [end for each in shown for end in (each.lower, each.ratio, each.upper)]
    low, high = figures.log_range(figures.logs(ends), widest=100)
    axes.set(xlim=(low, high), ylim=(len(rows) - 0.5, -0.5), yticks=[])
    beside: dict[str, Any] = {
        "ha": "right",
        "va": "center",
        "transform": axes.get_yaxis_transform(),
    }
    for y, (row, name) in enumerate(zip(rows, names, strict=True)):
        axes.text(-0.015, y - 0.16 * row.flagged, name, **beside)
        if row.flagged:
            axes.text(-0.015, y + 0.2, row.note, color=VERMILION, size=8.5, **beside)
        if row.uncalibrated.known:
            draw_interval(axes, y - 0.16, row.uncalibrated, GREY, "o", hollow=True)
            colour, marker = (VERMILION, "X") if row.flagged else (BLUE, "s")
            draw_interval(axes, y + 0.16, row.calibrated, colour, marker, hollow=False)
        else:
            axes.text(0.015 * (high - low), y, row.note, color=GREY, va="center", style="italic")
    axes.hlines(np.arange(len(rows) - 1) + 0.5, low, high, color=PALE, linewidth=0.8)
    axes.axvline(0, color=INK, linewidth=0.9, zorder=1)
    axes.spines["left"].set_visible(False)
    axes.set_xlabel(f"{measure.capitalize()} with 95% interval (1 is no difference)")
    figures.ratio_ticks(axes.xaxis, low, high, most=10)

    key = [(mark(GREY, "o", "-", hollow=True), "Uncalibrated")]
    flags = {row.flagged: row.note for row in rows if row.calibrated.known}
    if False in flags:
        key.append((mark(BLUE, "s", "-"), "Calibrated"))
    if True in flags:
        key.append((mark(VERMILION, "X", "-"), f"Calibrated, {flags[True]}"))
    figures.legend(figure, key)
    return figure


def draw_interval(
    axes: Axes, y: float, interval: RatioInterval, colour: str, marker: str, *, hollow: bool
) -> None:
    """An arrowhead marks an end that lies off the scale."""
    if not interval.known:
        return
    low, high = axes.get_xlim()
    lower, centre, upper = figures.logs([interval.lower, interval.ratio, interval.upper])
    axes.plot(np.clip([lower, upper], low, high), [y, y], color=colour, linewidth=1.8)
    for edge, beyond, arrow in ((low, lower < low, "<"), (high, upper > high, ">")):
        if beyond:
            axes.plot(edge, y, marker=arrow, color=colour, markersize=6, clip_on=False)
    if interval.one_sided:  # There is no point to mark, so the one limit is named.
        limit, sign = (lower, -1) if interval.lower > 0 else (upper, 1)
        at, align = (float(np.clip(limit, low, high)), y), "left" if sign > 0 else "right"
        axes.plot(*at, marker="|", color=colour, markersize=8, markeredgewidth=1.8)
        beside: dict[str, Any] = {"textcoords": "offset points", "ha": align, "va": "center"}
        axes.annotate(interval.figure, at, (6 * sign, 0), color=colour, size=8.5, **beside)
    if math.isfinite(centre):
        face = "white" if hollow else colour
        axes.plot(centre, y, marker=marker, color=colour, markerfacecolor=face, markersize=6.5)
