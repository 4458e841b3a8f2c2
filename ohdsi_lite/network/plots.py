"""A network's plots: forests, I squared, and each site's scores, balance and risks."""

from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ohdsi_lite.report import figures
from ohdsi_lite.report.figures import BLUE, GREY, INK, PALE, VERMILION, mark
from ohdsi_lite.report.forest import draw_interval
from ohdsi_lite.report.formats import RatioInterval, ratio

LOW_I2 = 0.25
_NAMED_POINTS = 12
MOST_PANELS, _PANELS_ACROSS = 12, 4
_MOST_MARKED = 25
_ARM_LOOKS = {"target": (VERMILION, "-"), "comparator": (BLUE, "--")}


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


def _panels(
    rows: pd.DataFrame, arms: tuple[str, str], labels: tuple[str, str], *, one_scale: bool
) -> tuple[Figure, list[tuple[Axes, pd.DataFrame]]]:
    """A panel for each site. Without `one_scale`, heights have no numbers."""
    sites = list(rows.groupby("site"))
    across = min(max(len(sites), 2), _PANELS_ACROSS)
    down = -(-len(sites) // across)
    figure = figures.canvas(figures.WIDE, 0.95 + 1.75 * down, top=0.65)
    figure.subplots_adjust(hspace=0.45, wspace=0.12)
    panels: list[tuple[Axes, pd.DataFrame]] = []
    for place, (site, own) in enumerate(sites):
        first = panels[0][0] if panels else None
        axes = figure.add_subplot(
            down, across, place + 1, sharex=first, sharey=first if one_scale else None
        )
        axes.set_title(figures.label(site, 26), loc="left", size=9.5)
        axes.tick_params(left=one_scale, labelleft=one_scale and place % across == 0)
        axes.set_xlabel(labels[0] * (place + across >= len(sites)))
        axes.set_ylabel(labels[1] * (place % across == 0))
        panels.append((axes, own))
    looks = zip(_ARM_LOOKS.values(), arms, strict=True)
    figures.legend(figure, [(mark(c, line=s), figures.label(arm, 48)) for (c, s), arm in looks])
    return figure, panels


def preference_panels(rows: pd.DataFrame, target: str, comparator: str) -> Figure:
    figure, panels = _panels(
        rows, (target, comparator), ("Preference score", "Density"), one_scale=False
    )
    for axes, own in panels:
        own = own.sort_values("preference")
        middles = own.preference.to_numpy()
        edges = np.r_[0, (middles[1:] + middles[:-1]) / 2, 1]
        axes.axvspan(0.3, 0.7, color=PALE, alpha=0.5, linewidth=0)
        for arm, (colour, line) in _ARM_LOOKS.items():
            heights = own[f"{arm}_density"].fillna(0)
            axes.stairs(heights, edges, color=colour, fill=True, alpha=0.15)
            axes.stairs(heights, edges, color=colour, linestyle=line, linewidth=1.3)
        axes.set_xlim(0, 1)
        axes.set_xticks([0, 0.3, 0.7, 1], ["0", "0.3", "0.7", "1"])
    return figure


def risk_panels(rows: pd.DataFrame, target: str, comparator: str) -> Figure:
    figure, panels = _panels(
        rows, (target, comparator), ("Days at risk", "Risk, %"), one_scale=True
    )
    for axes, own in panels:
        for arm, (colour, line) in _ARM_LOOKS.items():
            curve = own[(own.arm == arm) & (own.day > 0)].sort_values("day")
            days = np.r_[0, curve.day.to_numpy(float)]
            risk, upper, lower = (100 * np.r_[0, 1 - curve[c]] for c in ("survival", "lb", "ub"))
            marker = "o" if len(days) < _MOST_MARKED else ""
            axes.fill_between(days, lower, upper, color=colour, alpha=0.13, linewidth=0)
            axes.plot(days, risk, color=colour, linestyle=line, marker=marker, ms=3.5)
    panels[0][0].set(xlim=(0, None), ylim=(0, None))
    return figure


def balance_strips(rows: pd.DataFrame, pooled: str, limit: float) -> Figure:
    """Each site's standardized differences, and last the `pooled` ones."""
    strips = sorted(rows.groupby("site").sdm_after, key=lambda each: each[0] == pooled)
    names = ["Network" if site == pooled else figures.label(site) for site, _ in strips]
    left = max(0.32 + 0.068 * max(map(len, names)), 1.0)
    figure = figures.canvas(figures.WIDE, 0.8 + 0.3 * len(strips), left=left, top=0.15)
    axes = figure.add_subplot()
    reach = min(max(1.5 * limit, 1.05 * rows.sdm_after.abs().max()), max(1.0, 1.5 * limit))
    for y, (site, values) in enumerate(strips):
        spread = (np.arange(len(values)) * 0.618 % 1 - 0.5) * 0.6
        look: dict[str, Any] = {"color": INK if site == pooled else BLUE, "s": 9, "alpha": 0.5}
        many = len(rows) > figures.MANY_POINTS
        axes.scatter(values.clip(-reach, reach), y + spread, rasterized=many, linewidths=0, **look)
    for x in (-limit, limit):
        axes.axvline(x, color=GREY, linestyle="--", linewidth=1)
    axes.set(xlim=(-1.03 * reach, 1.03 * reach), ylim=(len(strips) - 0.4, -0.6))
    axes.set_yticks(range(len(names)), names)
    axes.set_xlabel("Standardized difference, as analysed")
    return figure
