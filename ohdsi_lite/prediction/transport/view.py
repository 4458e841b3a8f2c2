"""The report of a transport analysis, and its figures."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ohdsi_lite.prediction.transport import result as words
from ohdsi_lite.prediction.transport.result import Transport, TransportFindings
from ohdsi_lite.prediction.transport.stats.generators import FAMILIES
from ohdsi_lite.prediction.transport.stats.overlap import CovariateShift, OverlapCheck, Spread
from ohdsi_lite.prediction.transport.stats.sample import YES_NO
from ohdsi_lite.report.figures import (
    BLUE,
    GREY,
    INK,
    VERMILION,
    WIDE,
    Plot,
    canvas,
    label,
    legend,
    mark,
)
from ohdsi_lite.report.formats import number, percent
from ohdsi_lite.report.page import Page
from ohdsi_lite.stats.intervals import Interval

PANELS_ACROSS = 3
SOURCE_FILL = "#a9cfe6"

# A name, the Brier score, the AUC, and whether it is the headline.
Row = tuple[str, Interval, Interval, bool]

PANELS_A_FIGURE = 12
FITS = {
    "membership": "In the source",
    "outcome": "Outcome",
    "membership_training": "In the source, training rows",
    "plain": "Plain",
    "tailored": "Tailored",
}


def transport_page(result: Transport) -> Page:
    return Page("transport.html", result=result, view=TransportView(), words=words)


class TransportView:
    families, fits, yes_no = FAMILIES, FITS, YES_NO

    def histograms(self, findings: TransportFindings) -> list[Plot]:
        covariates = tuple(findings.covariates)
        return [
            Plot(histograms, covariates[first : first + PANELS_A_FIGURE])
            for first in range(0, len(covariates), PANELS_A_FIGURE)
        ]

    def estimates(self, findings: TransportFindings) -> Plot:
        found = findings.estimates
        rows = [
            (name, found[brier], found.get(auc, Interval()), brier in findings.headline)
            for name, brier, auc in words.ESTIMATORS
        ]
        return Plot(estimate_plot, tuple(rows))

    def generators(self, result: Transport) -> Plot:
        rows = [
            (
                f"{generator.replace('_', ' ').capitalize()}, {name.lower()}",
                findings.estimates[brier],
                findings.estimates[auc],
                findings is result.overall and brier in findings.headline,
            )
            for name, brier, auc in (words.ESTIMATORS[1], words.ESTIMATORS[-1])
            for generator, findings in result.generators.items()
        ]
        return Plot(estimate_plot, tuple(rows))

    def numbers(self, covariate: CovariateShift, spread: Spread) -> tuple[str, str]:
        """Mean (SD) and median (quartiles), to the precision that the covariate's scale needs."""
        scale = max(covariate.source.sd, covariate.target.sd) or 1
        decimals = min(max(1 - math.floor(math.log10(scale / 5)), 0), 6)
        mean, sd, low, median, high = (
            number(value, decimals) for value in (spread.mean, spread.sd, *spread.quartiles)
        )
        return f"{mean} ({sd})", f"{median} ({low} to {high})"

    def share(self, value: float) -> str:
        return number(100 * value, 1) + "%"

    def check(self, check: OverlapCheck) -> tuple[str, str]:
        """The value and its limit."""
        if "share" in check.name:
            return self.share(check.value), f"at most {percent(check.high)}"
        if check.high == math.inf:
            return number(check.value, 0), f"at least {number(check.low, 0)}"
        limit = f"{number(check.low)} to " if check.low else "at most "
        return number(check.value, apart_from=check.high), limit + number(check.high)

    def terms(self, findings: TransportFindings) -> list[str]:
        return list(dict.fromkeys(term for fit in findings.coefficients.values() for term in fit))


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
