"""The report of a validation, and its figures."""

from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from ohdsi_lite.prediction.decision_view import DecisionView
from ohdsi_lite.prediction.drawing import (
    GUIDE,
    LOOKS,
    Names,
    band,
    by_model,
    model_keys,
    percents,
    single,
)
from ohdsi_lite.prediction.results import figure as figure_text
from ohdsi_lite.prediction.results import risk_text, with_limits
from ohdsi_lite.prediction.stats.performance import LABELS
from ohdsi_lite.prediction.time_units import duration, time_axis
from ohdsi_lite.prediction.validate.result import Validation, comparison, verdict
from ohdsi_lite.report.figures import (
    GREY,
    INK,
    SMALL,
    WIDE,
    Plot,
    canvas,
    legend,
    log_range,
    logs,
    mark,
    name_points,
    panels,
    ratio_ticks,
)
from ohdsi_lite.report.formats import counted, listing
from ohdsi_lite.report.page import Page
from ohdsi_lite.stats.intervals import Interval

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
        horizon = "" if self.binary else self.duration(self.about.horizon)
        self.subject = {"Model": listing(names), **validation.subject, "Horizon": horizon}
        unit = self.about.time_unit
        self.calibration = Plot(calibration, validation.calibration, validation.risk_groups, names)
        self.histogram = Plot(histogram, validation.histogram, names)
        self.oe_by_lp = Plot(oe_by_lp, validation.oe_by_lp, names)
        self.discrimination = Plot(discrimination, validation.over_time, names, unit)
        self.survival = Plot(survival, validation.survival, validation.over_time, names, unit)
        useful = {name: validation.usefulness(name) for name in names}
        self.decisions = DecisionView(useful, self.about.threshold)

    def duration(self, time: float) -> str:
        return duration(time, self.about.time_unit)

    def metrics(self, *wanted: str) -> list[str]:
        return [metric for metric in wanted if metric in self.tables.shown]

    def value(self, metric: str, model: str) -> str:
        return with_limits(self.tables.interval(metric, model), metric)

    def difference(self, metric: str) -> str:
        return with_limits(self.tables.difference(metric), metric)


def validation_page(validation: Validation) -> Page:
    return Page("prediction/validation.html", view=ValidationView(validation))


def calibration(curves: pd.DataFrame, groups: pd.DataFrame, names: Names) -> Figure:
    figure, axes = single(4.3)
    for look, rows in by_model(curves, names):
        band(axes, rows.risk, rows.observed, rows.lb, rows.ub, look)
    for look, rows in by_model(groups, names):
        colour, _, marker = LOOKS[look]
        axes.vlines(rows.risk, rows.lb, rows.ub, color=colour, linewidth=0.7)
        axes.plot(rows.risk, rows.observed, marker, color=colour, markersize=4)
        texts = (
            f"{row.model}, {counted(row.people, 'person', 'people')}: {risk_text(row.risk)} "
            f"predicted, {risk_text(row.observed)} observed "
            f"({risk_text(row.lb)} to {risk_text(row.ub)})"
            for row in rows.itertuples()
        )
        name_points(axes, rows.risk, rows.observed, texts)
    shown = pd.concat(
        [groups.risk, groups.ub, *([curves.risk, curves.observed] * (len(curves) > 0))]
    )
    top = min(1.0, 1.06 * shown.max())
    axes.plot([0, 1], [0, 1], **GUIDE)
    axes.set(xlim=(0, top), ylim=(0, top), xlabel="Predicted risk", ylabel="Observed risk")
    percents(axes.xaxis, axes.yaxis)
    legend(figure, model_keys(names, ("Perfect", ":")), 3)
    return figure


def histogram(bins: pd.DataFrame, names: Names) -> Figure:
    figure, axes = single(2.9, left=0.9)
    for look, rows in by_model(bins, names):
        # The last bin runs to 1, and is drawn as wide as the rest.
        last = rows.above.iloc[-1] + rows.up_to.iloc[1] - rows.above.iloc[1]
        heights = rows.people * (-1) ** look
        axes.stairs(heights, [*rows.above, last], fill=True, color=LOOKS[look][0])
    axes.set(xlabel="Predicted risk", ylabel="People", xlim=(0, None))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda count, _: f"{abs(count):,.10g}"))
    percents(axes.xaxis)
    legend(figure, model_keys(names), 2)
    return figure


def oe_by_lp(curves: pd.DataFrame, names: Names) -> Figure:
    figure, axes = single(3.2)
    for look, rows in by_model(curves, names):
        band(axes, rows.lp, logs(rows.oe), logs(rows.lb), logs(rows.ub), look)
    axes.axhline(0, **GUIDE)
    limits = log_range(logs(pd.concat([curves.lb, curves.ub])))
    ratio_ticks(axes.yaxis, *limits)
    axes.set(xlabel="Linear predictor", ylabel="Observed / expected", ylim=limits)
    legend(figure, model_keys(names), 2)
    return figure


def discrimination(over_time: pd.DataFrame, names: Names, unit: str | None) -> Figure:
    figure, metrics = canvas(WIDE, 3.1, top=0.65), ("harrell_c", "uno_c", "auc")
    drawn = over_time[over_time.metric.isin(metrics)]
    limits = min(0.5, drawn.lb.min()) - 0.02, max(0.5, drawn.ub.max()) + 0.02
    for axes, metric in zip(panels(figure, 1, 3, wspace=0.25), metrics, strict=True):
        for look, rows in by_model(drawn[drawn.metric == metric], names):
            band(axes, rows.time, rows.estimate, rows.lb, rows.ub, look)
            texts = (
                f"{row.model}, within {duration(row.time, unit)}: {LABELS[metric]} "
                + with_limits(Interval(row.estimate, row.lb, row.ub), metric)
                for row in rows.itertuples()
            )
            name_points(axes, rows.time, rows.estimate, texts)
        axes.axhline(0.5, **GUIDE)
        axes.set(xlabel=time_axis(unit), xlim=(0, None), ylim=limits)
        axes.set_title(LABELS[metric], fontsize=10)
        axes.grid(axis="y")
    legend(figure, model_keys(names), 2)
    return figure


def survival(
    curves: pd.DataFrame, over_time: pd.DataFrame, names: Names, unit: str | None
) -> Figure:
    figure = canvas(WIDE, 3.7, left=0.8, bottom=0.85)
    free, followed = panels(figure, 1, 2, wspace=0.25)
    free.fill_between(curves.time, curves.lb, curves.ub, color=GREY, alpha=0.2, linewidth=0)
    free.plot(curves.time, curves.survival, color=INK, linewidth=1.3)
    predicted = over_time[over_time.metric == "mean_risk"]
    keys = [(mark(INK, line="-"), "Observed")]
    if curves.died.any():
        free.plot(curves.time, 1 - curves.died, color=GREY, linestyle="--", linewidth=1.3)
        keys.append((mark(GREY, line="--"), "Not dead before the event"))
    for look, rows in by_model(predicted, names):
        colour, _, marker = LOOKS[look]
        free.plot(rows.time, 1 - rows.estimate, marker, color=colour, markersize=3.5)
        keys.append((mark(colour, marker), f"Predicted by {names[look]}"))
        texts = (
            f"{row.model} predicts {risk_text(row.estimate)} within {duration(row.time, unit)}"
            for row in rows.itertuples()
        )
        name_points(free, rows.time, 1 - rows.estimate, texts)
    followed.plot(curves.time, curves.uncensored, color=INK, linewidth=1.3)
    ticks = curves.iloc[:: TICK_EVERY * (2 if curves.at_risk.iloc[0] >= 100_000 else 1)]
    free.set(ylabel="Free of the event", xlim=(0, None), xticks=ticks.time, ylim=(None, 1))
    followed.set(ylabel="Not censored", xlabel=time_axis(unit), ylim=(0, 1.02))
    followed.set(xlim=free.get_xlim(), xticks=ticks.time)
    under: dict[str, Any] = {"fontsize": SMALL, "color": GREY, "ha": "center"}
    for time, count in zip(ticks.time, ticks.at_risk, strict=True):
        free.text(time, -0.17, f"{count:,}", transform=free.get_xaxis_transform(), **under)
    beneath = f"{time_axis(unit)}, and people at risk"
    free.text(0.5, -0.27, beneath, transform=free.transAxes, ha="center")
    percents(free.yaxis, followed.yaxis)
    legend(figure, keys)
    return figure
