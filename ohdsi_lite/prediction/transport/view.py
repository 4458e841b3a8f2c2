"""The report of a transport analysis, and its figures."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ohdsi_lite.prediction.decision_view import DecisionView
from ohdsi_lite.prediction.time_units import duration
from ohdsi_lite.prediction.transport import result as words
from ohdsi_lite.prediction.transport.result import Transport, TransportFindings
from ohdsi_lite.prediction.transport.stats.generators import FAMILIES
from ohdsi_lite.prediction.transport.stats.overlap import CovariateShift, OverlapCheck, Spread
from ohdsi_lite.prediction.transport.stats.sample import YES_NO
from ohdsi_lite.report.figures import (
    BLUE,
    GREY,
    HALF,
    INK,
    LINE,
    VERMILION,
    WIDE,
    Plot,
    canvas,
    label,
    legend,
    mark,
    name_points,
    panels,
    wrapped,
    write_lines,
)
from ohdsi_lite.report.formats import number, percent
from ohdsi_lite.report.page import Page
from ohdsi_lite.stats.intervals import Interval

PANELS_ACROSS = 3
LEVEL_LETTERS = 30  # that fit under a panel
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
    subject = {
        "Model": result.model_name or words.MODELS[result.overall.model],
        **result.subject,
        "Horizon": duration(result.horizon, result.time_unit) if result.horizon else "",
    }
    return Page("transport.html", result=result, view=TransportView(), words=words, subject=subject)


class TransportView:
    families, fits, yes_no = FAMILIES, FITS, YES_NO

    def histograms(self, findings: TransportFindings) -> list[Plot]:
        """A covariate whose levels would not fit under a panel has a figure of its own."""
        covariates = tuple(filter(_fits_a_panel, findings.covariates))
        return [
            Plot(histograms, covariates[first : first + PANELS_A_FIGURE])
            for first in range(0, len(covariates), PANELS_A_FIGURE)
        ] + [Plot(level_shares, each) for each in findings.covariates if not _fits_a_panel(each)]

    def decisions(self, findings: TransportFindings, model: str) -> DecisionView | None:
        useful = findings.usefulness
        return DecisionView({model: useful}) if useful else None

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
    titles = [wrapped(covariate.name, 28) for covariate in covariates]
    more = LINE * (max(map(len, titles)) - 1)
    figure = canvas(WIDE, 0.5 + (2.05 + more) * rows, left=0.75, top=0.65 + more, bottom=0.5)
    figure.subplots_adjust(wspace=0.3, hspace=0.6 + more)
    for place, covariate in enumerate(covariates, 1):
        axes = figure.add_subplot(rows, PANELS_ACROSS, place)
        (_bars if covariate.levels else _steps)(axes, covariate)
        axes.set_title("\n".join(titles[place - 1]), fontsize=9.5, fontweight="bold", loc="left")
        axes.set_ylabel("Share of people" * (place % PANELS_ACROSS == 1))
        axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
    legend(figure, _key())
    return figure


def _fits_a_panel(covariate: CovariateShift) -> bool:
    return len(covariate.levels) * (1 + max(map(len, covariate.levels), default=0)) <= LEVEL_LETTERS


def _key() -> list[tuple[Artist, str]]:
    return [
        (Patch(color=SOURCE_FILL), "Source"),
        (mark(VERMILION, line="-"), "Target"),
        (mark(INK, line=":"), "Source, weighted"),
    ]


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
    name_points(axes, places, covariate.target.shares, _level_texts(covariate, names))
    axes.set_xticks(places, [label(name) for name in names])


def level_shares(covariate: CovariateShift) -> Figure:
    names = [wrapped(name, 20) or [""] for name in covariate.levels]
    heights = np.array([0.12 + LINE * len(name) for name in names])
    places, heading = (
        heights.cumsum() - heights / 2,
        wrapped(f"Share of people, by {covariate.name}", 36),
    )
    bottom = 0.4 + LINE * len(heading)
    figure = canvas(HALF, 0.4 + bottom + heights.sum(), left=1.7, top=0.4, bottom=bottom)
    [axes] = panels(figure)
    axes.barh(places, covariate.source.shares, 0.18, color=SOURCE_FILL)
    axes.barh(places, covariate.target.shares, 0.18, fill=False, edgecolor=VERMILION, linewidth=1.5)
    axes.vlines(covariate.weighted.shares, places - 0.13, places + 0.13, INK, ":", linewidth=1.2)
    for place, name in zip(places, names, strict=True):
        write_lines(axes, -0.03, place, [(line, {}) for line in name])
    name_points(axes, covariate.target.shares, places, _level_texts(covariate, covariate.levels))
    axes.set(ylim=(heights.sum(), 0), yticks=[], xlabel="\n".join(heading))
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(PercentFormatter(1, 0))
    legend(figure, _key())
    return figure


def _level_texts(covariate: CovariateShift, names: Sequence[str]) -> list[str]:
    shares = zip(names, covariate.source.shares, covariate.target.shares, strict=True)
    return [
        f"{covariate.name}, {name}: {percent(source)} of source, {percent(target)} of target"
        for name, source, target in shares
    ]


def estimate_plot(rows: tuple[Row, ...]) -> Figure:
    figure = canvas(HALF, 0.8 + 0.36 * len(rows), left=1.25, top=0.1, bottom=0.7)
    both = panels(figure, 1, 2, wspace=0.2)
    for column, (axes, measure) in enumerate(zip(both, ("Brier score", "AUC"), strict=True)):
        for place, (name, *values, leads) in enumerate(rows):
            value, colour = values[column], BLUE if leads else GREY
            axes.plot([value.lb, value.ub], [place, place], color=colour)
            axes.plot(value.estimate, place, "D" if leads else "o", color=colour, markersize=5)
            text = f"{name}: {measure} {words.interval(value)}"
            name_points(axes, [value.estimate], [place], [text], [name])
            if not column:
                write_lines(axes, -0.05, place, [(line, {}) for line in wrapped(name, 15)])
        axes.set(ylim=(len(rows) - 0.5, -0.5), yticks=[])
        axes.set_xlabel(f"{measure}\n({'higher' if column else 'lower'} is better)")
        axes.grid(axis="x")
        axes.xaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10]))
    return figure
