"""The report of a validation. The first model is blue and solid, the second red and dashed."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter
from scipy.ndimage import median_filter

from ohdsi_lite.prediction.results import figure as figure_text
from ohdsi_lite.prediction.results import risk_text, with_limits
from ohdsi_lite.prediction.stats.performance import LABELS
from ohdsi_lite.prediction.validate.result import Validation, comparison, verdict
from ohdsi_lite.report.figures import (
    BLUE,
    GREY,
    HALF,
    INK,
    VERMILION,
    WIDE,
    Plot,
    canvas,
    label,
    legend,
    log_range,
    logs,
    mark,
    ratio_ticks,
)
from ohdsi_lite.report.page import Page

Names = tuple[str, ...]

LOOKS = ((BLUE, "-", "o"), (VERMILION, "--", "s"))
GUIDE: dict[str, Any] = {"color": GREY, "linewidth": 0.9, "linestyle": ":"}
TICK_EVERY = 25


class ValidationView:
    """For the macros of templates/report/prediction/sections.html."""

    labels = LABELS
    figure, risk = staticmethod(figure_text), staticmethod(risk_text)

    def __init__(self, validation: Validation) -> None:
        self.tables, self.about, self.binary = validation, validation.about, validation.binary
        self.names = names = tuple(validation.names)
        self.verdicts = [verdict(validation, name) for name in names]
        self.comparison = comparison(validation) if len(names) == 2 else ""
        self.calibration = Plot(calibration, validation.calibration, validation.risk_groups, names)
        self.histogram = Plot(histogram, validation.histogram, names)
        self.oe_by_lp = Plot(oe_by_lp, validation.oe_by_lp, names)
        self.discrimination = Plot(discrimination, validation.over_time, names)
        self.decisions = Plot(decisions, validation.decisions, names, self.about.threshold)
        self.survival = Plot(survival, validation.survival, validation.over_time, names)

    def metrics(self, *wanted: str) -> list[str]:
        return [metric for metric in wanted if metric in self.tables.shown]

    def value(self, metric: str, model: str) -> str:
        return with_limits(self.tables.interval(metric, model), metric)

    def difference(self, metric: str) -> str:
        return with_limits(self.tables.difference(metric), metric)


def validation_page(validation: Validation) -> Page:
    return Page("prediction/validation.html", view=ValidationView(validation))


def band(axes: Axes, x: Any, y: Any, lb: Any, ub: Any, look: int = 0) -> None:
    colour, line, _ = LOOKS[look]
    axes.fill_between(x, lb, ub, color=colour, alpha=0.14, linewidth=0)
    axes.plot(x, y, color=colour, linestyle=line, linewidth=1.6)


def calibration(curves: pd.DataFrame, groups: pd.DataFrame, names: Names) -> Figure:
    figure = canvas(HALF, 4.7, top=0.55)
    axes = figure.subplots()
    for look, rows in _by_model(curves, names):
        band(axes, rows.risk, rows.observed, rows.lb, rows.ub, look)
    for look, rows in _by_model(groups, names):
        colour, _, marker = LOOKS[look]
        axes.vlines(rows.risk, rows.lb, rows.ub, color=colour, linewidth=0.7)
        axes.plot(rows.risk, rows.observed, marker, color=colour, markersize=4)
    shown = pd.concat(
        [groups.risk, groups.ub, *([curves.risk, curves.observed] * (len(curves) > 0))]
    )
    top = min(1.0, 1.06 * shown.max())
    axes.plot([0, 1], [0, 1], **GUIDE)
    axes.set(xlim=(0, top), ylim=(0, top), xlabel="Predicted risk", ylabel="Observed risk")
    percents(axes.xaxis, axes.yaxis)
    model_key(figure, names, ("Perfect", ":"))
    return figure


def histogram(bins: pd.DataFrame, names: Names) -> Figure:
    figure = canvas(HALF, 2.9, left=0.8)
    axes = figure.subplots()
    for look, rows in _by_model(bins, names):
        # The last bin runs to 1, and is drawn as wide as the rest.
        width = np.minimum(rows.up_to - rows.above, rows.up_to.iloc[1] - rows.above.iloc[1])
        heights = rows.people * (-1) ** look
        axes.bar(rows.above, heights, 0.9 * width, align="edge", color=LOOKS[look][0])
    axes.set(xlabel="Predicted risk", ylabel="People", xlim=(0, None))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda count, _: f"{abs(count):,.10g}"))
    percents(axes.xaxis)
    model_key(figure, names)
    return figure


def oe_by_lp(curves: pd.DataFrame, names: Names) -> Figure:
    figure = canvas(HALF, 3.2)
    axes = figure.subplots()
    for look, rows in _by_model(curves, names):
        band(axes, rows.lp, logs(rows.oe), logs(rows.lb), logs(rows.ub), look)
    axes.axhline(0, **GUIDE)
    limits = log_range(logs(pd.concat([curves.lb, curves.ub])))
    ratio_ticks(axes.yaxis, *limits)
    axes.set(xlabel="Linear predictor", ylabel="Observed / expected", ylim=limits)
    model_key(figure, names)
    return figure


def discrimination(over_time: pd.DataFrame, names: Names) -> Figure:
    figure = canvas(WIDE, 3.1, top=0.65)
    panels = figure.subplots(1, 3, sharey=True, gridspec_kw={"wspace": 0.08})
    for axes, metric in zip(panels, ("harrell_c", "uno_c", "auc"), strict=True):
        for look, rows in _by_model(over_time[over_time.metric == metric], names):
            band(axes, rows.time, rows.estimate, rows.lb, rows.ub, look)
        axes.axhline(0.5, **GUIDE)
        axes.set(xlabel="Time", xlim=(0, None))
        axes.set_title(LABELS[metric], fontsize=10)
        axes.grid(axis="y")
    model_key(figure, names)
    return figure


def decisions(curves: pd.DataFrame, names: Names, threshold: float) -> Figure:
    figure = canvas(WIDE, 3.5, left=0.8)
    benefit, avoided = figure.subplots(1, 2, gridspec_kw={"wspace": 0.25})
    curves = curves.dropna(subset="net_benefit")
    for look, rows in _by_model(curves, names):
        drawn = median_filter(rows.net_benefit, 5, mode="nearest")  # takes out the jitter
        band(benefit, rows.threshold, drawn, rows.lb, rows.ub, look)
        colour, line, _ = LOOKS[look]
        avoided.plot(rows.threshold, rows.avoided_per_100, color=colour, linestyle=line)
    everyone = curves.drop_duplicates("threshold").sort_values("threshold")
    benefit.plot(everyone.threshold, everyone.treat_all, color=INK, linewidth=1, linestyle="-.")
    top = 1.1 * max(curves.ub.max(), everyone.treat_all.max(), 1e-6)
    benefit.set(ylabel="Net benefit", ylim=(-0.15 * top, top))
    avoided.set(ylabel="Treatments avoided in 100 people", ylim=(-10, 100))
    for axes in (benefit, avoided):
        axes.axhline(0, **GUIDE)
        axes.axvline(threshold, color=GREY, linewidth=0.8)
        axes.set(xlabel="Threshold of risk", xlim=(0, None))
        percents(axes.xaxis)
    model_key(figure, names, ("Treat everyone", "-."))
    return figure


def survival(curves: pd.DataFrame, over_time: pd.DataFrame, names: Names) -> Figure:
    figure = canvas(WIDE, 3.7, left=0.8, bottom=0.85)
    free, followed = figure.subplots(1, 2, sharex=True, gridspec_kw={"wspace": 0.25})
    free.fill_between(curves.time, curves.lb, curves.ub, color=GREY, alpha=0.2, linewidth=0)
    free.plot(curves.time, curves.survival, color=INK, linewidth=1.3)
    predicted = over_time[over_time.metric == "mean_risk"]
    keys = [(mark(INK, line="-"), "Observed")]
    if curves.died.any():
        free.plot(curves.time, 1 - curves.died, color=GREY, linestyle="--", linewidth=1.3)
        keys.append((mark(GREY, line="--"), "Not dead before the event"))
    for look, rows in _by_model(predicted, names):
        colour, _, marker = LOOKS[look]
        free.plot(rows.time, 1 - rows.estimate, marker, color=colour, markersize=3.5)
        keys.append((mark(colour, marker), f"Predicted by {label(names[look])}"))
    followed.plot(curves.time, curves.uncensored, color=INK, linewidth=1.3)
    ticks = curves.iloc[:: TICK_EVERY * (2 if curves.at_risk.iloc[0] >= 100_000 else 1)]
    free.set(ylabel="Free of the event", xlim=(0, None), xticks=ticks.time, ylim=(None, 1))
    followed.set(ylabel="Not censored", xlabel="Time", ylim=(0, 1.02))
    under: dict[str, Any] = {"fontsize": 8, "color": GREY, "ha": "center"}
    for time, count in zip(ticks.time, ticks.at_risk, strict=True):
        free.text(time, -0.17, f"{count:,}", transform=free.get_xaxis_transform(), **under)
    free.text(0.5, -0.27, "Time, and people at risk", transform=free.transAxes, ha="center")
    percents(free.yaxis, followed.yaxis)
    legend(figure, keys)
    return figure


def _by_model(table: pd.DataFrame, names: Names) -> Iterator[tuple[int, pd.DataFrame]]:
    for look, name in enumerate(names):
        if len(rows := table[table.model == name]):
            yield look, rows


def percents(*axes: Axis) -> None:
    for axis in axes:
        axis.set_major_formatter(FuncFormatter(lambda share, _: f"{100 * share:.6g}%"))


def model_key(figure: Figure, names: Names, *guides: tuple[str, str]) -> None:
    keys = [
        (mark(c, line=line), label(name)) for (c, line, _), name in zip(LOOKS, names, strict=False)
    ]
    keys += [(mark(INK, line=line), name) for name, line in guides]
    legend(figure, keys, 3 if figure.get_figwidth() > HALF else 2)
