"""The figures of a transport report."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ohdsi_lite.prediction.transport.stats.overlap import CovariateShift
from ohdsi_lite.prediction.transport.stats.sample import YES_NO
from ohdsi_lite.report.figures import BLUE, GREY, INK, VERMILION, WIDE, canvas, label, legend, mark
from ohdsi_lite.stats.intervals import Interval

PANELS_ACROSS = 3
SOURCE_FILL = "#a9cfe6"

# A name, the Brier score, the AUC, and whether it is the headline.
Row = tuple[str, Interval, Interval, bool]


def histograms(covariates: tuple[CovariateShift, ...]) -> Figure:
    rows = math.ceil(len(covariates) / PANELS_ACROSS)
    figure = canvas(WIDE, 0.5 + 2.05 * rows, left=0.55, top=0.65, bottom=0.5)
    figure.subplots_adjust(wspace=0.3, hspace=0.6)
    for place, covariate in enumerate(covariates, 1):
        axes = figure.add_subplot(rows, PANELS_ACROSS, place)
        (_bars if covariate.levels else _steps)(axes, covariate)
        axes.set_title(label(covariate.name), fontsize=9.5, fontweight="bold", loc="left")
        axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
    entries = [
        (Patch(color=SOURCE_FILL), "Source"),
        (mark(VERMILION, line="-"), "Target"),
        (mark(INK, line=":"), "Source, weighted"),
    ]
    legend(figure, entries)
    return figure


def _steps(axes: Axes, covariate: CovariateShift) -> None:
    axes.stairs(covariate.source.shares, covariate.edges, fill=True, color=SOURCE_FILL)
    axes.stairs(covariate.target.shares, covariate.edges, color=VERMILION, linewidth=1.5)
    axes.stairs(covariate.weighted.shares, covariate.edges, color=INK, linestyle=":")
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))


def _bars(axes: Axes, covariate: CovariateShift) -> None:
    places = np.arange(len(covariate.levels))
    axes.bar(places, covariate.source.shares, 0.7, color=SOURCE_FILL)
    axes.bar(places, covariate.target.shares, 0.7, fill=False, edgecolor=VERMILION, linewidth=1.5)
    axes.hlines(covariate.weighted.shares, places - 0.45, places + 0.45, INK, ":", linewidth=1.2)
    names = ("no", "yes") if covariate.levels == YES_NO else covariate.levels
    if places.size > 4:
        axes.set_xticks(places, [label(name, 7) for name in names], rotation=90, fontsize=7)
    else:
        axes.set_xticks(places, [label(name, 32 // places.size) for name in names])


def estimate_plot(rows: tuple[Row, ...]) -> Figure:
    figure = canvas(WIDE, 0.75 + 0.32 * len(rows), left=2.1, top=0.15)
    figure.subplots_adjust(wspace=0.1)
    brier, auc = figure.subplots(1, 2, sharey=True)
    for place, (_, *values, leads) in enumerate(rows):
        colour = BLUE if leads else GREY
        for axes, value in zip((brier, auc), values, strict=True):
            axes.plot([value.lb, value.ub], [place, place], color=colour)
            axes.plot(value.estimate, place, "D" if leads else "o", color=colour, markersize=5)
    brier.set_yticks(range(len(rows)), [label(row[0]) for row in rows])
    brier.set_ylim(len(rows) - 0.5, -0.5)
    for axes, name in ((brier, "Brier score (lower is better)"), (auc, "AUC (higher is better)")):
        axes.set_xlabel(name)
        axes.grid(axis="x")
        axes.tick_params(axis="y", length=0)
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    return figure
