"""One metric of every method, with a dot for each stratum."""

from itertools import cycle, pairwise

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator, PercentFormatter, StrMethodFormatter

from ohdsi_lite.report.figures import BLUE, GREY, INK, VERMILION, WIDE, canvas, label, legend, mark

# Okabe and Ito's colours, less the yellow.
COLOURS = (BLUE, VERMILION, "#009e73", "#cc79a7", "#e69f00", "#56b4e9", INK, GREY)
MARKERS = "os^DvPX*<>ph"
NOMINAL = {"coverage": 0.95, "type_1_error": 0.05, "auc": 0.5}
LOGARITHMIC = ("mean_precision", "mse")
ROW_INCHES, LEGEND_COLUMNS = 0.21, 4


def metric_plot(
    dots: pd.DataFrame,
    methods: tuple[tuple[str, str], ...],
    strata: tuple[str, ...],
    metric: str,
    name: str,
) -> Figure:
    """`methods` are names with their designs. Too many strata to tell apart all look alike."""
    named = len(strata) <= len(MARKERS)
    looks = list(zip(cycle(COLOURS), MARKERS) if named else [(BLUE, "o")] * len(strata))
    top = 0.45 + 0.2 * -(-len(strata) // LEGEND_COLUMNS) * named
    figure = canvas(WIDE, top + 0.55 + ROW_INCHES * max(len(methods), 3), left=2.05, top=top)
    panels = figure.subplots(1, 2, sharex=True, gridspec_kw={"wspace": 0.1})
    row = dots.analysis.map({method: number for number, (method, _) in enumerate(methods)})
    # Strata sit a little apart, so that equal values do not hide each other.
    nudges = np.linspace(-0.25, 0.25, len(strata)) * (len(strata) > 1)
    for axes, calibrated in zip(panels, (False, True), strict=True):
        for stratum, (colour, marker), nudge in zip(strata, looks, nudges, strict=False):
            own = (dots.stratum == stratum) & (dots.calibrated == calibrated)
            style = {"color": colour, "markersize": 4.5, "markeredgewidth": 0, "alpha": 0.85}
            axes.plot(dots.value[own], row[own] + nudge, marker, **style)
        axes.set_title("After calibration" if calibrated else "Uncalibrated", fontsize=10)
        axes.set_xlabel(name)
        _rule_rows(axes, [design for _, design in methods])
        _scale(axes, metric, dots.value)
    panels[0].set_yticks(range(len(methods)), [label(method) for method, _ in methods])
    if named:
        keys = [(mark(*look), label(s, 26)) for look, s in zip(looks, strata, strict=False)]
        legend(figure, keys, LEGEND_COLUMNS)
    return figure


def _rule_rows(axes: Axes, designs: list[str]) -> None:
    across = axes.get_yaxis_transform()
    axes.hlines(range(0, len(designs), 2), 0, 1, "#f3f5f7", lw=15, transform=across, zorder=0)
    changes = [n + 0.5 for n, (one, other) in enumerate(pairwise(designs)) if one != other]
    axes.hlines(changes, 0, 1, GREY, lw=0.5, transform=across)
    axes.set(yticks=[], ylim=(len(designs) - 0.5, -0.5))
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x")


def _scale(axes: Axes, metric: str, values: pd.Series) -> None:
    if metric in NOMINAL:
        axes.axvline(NOMINAL[metric], color=INK, linestyle="--", linewidth=1)
    if metric not in LOGARITHMIC:
        axes.set_xlim(-0.03, 1.03)
        if metric != "auc":
            axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    elif (values > 0).any():
        low, high = values[values > 0].min() / 1.6, values.max() * 1.6
        axes.set(xlim=(low, high), xscale="log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 100 else (1,)))
        axes.xaxis.set_minor_locator(NullLocator())
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
