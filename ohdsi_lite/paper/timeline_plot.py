"""The diagram of an analysis's windows around day 0. It shows their order, and not their scale."""

import textwrap
from typing import Any

from matplotlib.figure import Figure

from ohdsi_lite.designs.settings import OBSERVATION_END, Moment
from ohdsi_lite.designs.timeline import OBSERVATION_START, VARYING, Stretch, Timeline
from ohdsi_lite.report import figures
from ohdsi_lite.report.figures import BLUE, GREY, INK, PALE, SMALL, VERMILION
from ohdsi_lite.report.formats import counted, number

_DAY_ZERO = Moment("start", 0)
# In the order of time.
_ANCHORS = {
    OBSERVATION_START: "start of observation",
    VARYING: "a day that varies",
    "start": "",
    "end": "end of exposure",
    OBSERVATION_END: "end of observation",
}
_COLOURS = {"eligibility": GREY, "covariates": "#56b4e9", "reference": BLUE, "at risk": VERMILION}
_MOST_UPRIGHT = 10  # labels of the axis that fit side by side


def moment_words(moment: Moment) -> str:
    if moment.anchor == "start":
        return f"day {number(moment.days, 0)}"
    sign = "+" if moment.days > 0 else "\N{MINUS SIGN}"
    offset = f" {sign}\N{NO-BREAK SPACE}{counted(abs(moment.days), 'day')}" * bool(moment.days)
    return _ANCHORS[moment.anchor] + offset


def stretch_words(stretch: Stretch) -> str:
    return " to ".join(dict.fromkeys(map(moment_words, (stretch.first, stretch.last))))


def timeline_plot(timeline: Timeline) -> Figure:
    stretches = timeline.stretches
    moments = {_DAY_ZERO, *(end for each in stretches for end in (each.first, each.last))}
    ordered = sorted(moments, key=lambda each: (list(_ANCHORS).index(each.anchor), each.days))
    upright = len(ordered) <= _MOST_UPRIGHT
    bottom = 1.0 if upright else 1.7
    height = 0.3 + bottom + 0.36 * len(stretches)
    figure = figures.canvas(figures.WIDE, height, left=2.35, top=0.3, bottom=bottom, right=0.15)
    axes = figure.add_subplot()
    beside: dict[str, Any] = {"ha": "right", "va": "center", "size": 9}
    for y, each in enumerate(stretches):
        first, last = sorted(map(ordered.index, (each.first, each.last)))
        colour = _COLOURS.get(each.purpose, "#e69f00")
        axes.barh(y, last - first + 0.2, 0.56, first - 0.1, color=colour, zorder=2)
        figures.name_points(
            axes, [(first + last) / 2], [y], [f"{each.name}: {stretch_words(each)}"]
        )
        lines = figures.wrapped(each.name, 34)
        for place, line in enumerate(lines):  # One text would keep its lines' left edges.
            at = y + 0.4 * (place - (len(lines) - 1) / 2)
            axes.text(-0.015, at, line, transform=axes.get_yaxis_transform(), **beside)
    zero = ordered.index(_DAY_ZERO)
    axes.axvline(zero, color=INK, linewidth=1.2, zorder=3)
    share = (zero + 0.5) / len(ordered)
    align = "left" if share < 0.2 else "right" if share > 0.7 else "center"
    above = axes.get_xaxis_transform()
    axes.text(zero, 1.02, f"Day 0: {timeline.day_zero}", ha=align, va="bottom", transform=above)
    names = [moment_words(each).capitalize() for each in ordered]
    if upright:
        axes.set_xticks(range(len(names)), [textwrap.fill(name, 11) for name in names], size=SMALL)
    else:
        axes.set_xticks(
            range(len(names)), names, size=SMALL, rotation=45, ha="right", rotation_mode="anchor"
        )
    axes.set(xlim=(-0.5, len(ordered) - 0.5), ylim=(len(stretches) - 0.4, -0.6), yticks=[])
    axes.set_xlabel("Time, not to scale. A window includes its first and last day.", color=GREY)
    axes.grid(axis="x", color=PALE)
    axes.spines["left"].set_visible(False)
    return figure
