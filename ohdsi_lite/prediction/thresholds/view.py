"""The report of a threshold analysis. Blue respects censoring; grey and dashed ignores it."""

import math
from typing import Any

import numpy as np
import pandas as pd
import scipy
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from numpy.typing import ArrayLike

from ohdsi_lite.core import Floats
from ohdsi_lite.prediction.decision_view import DecisionView
from ohdsi_lite.prediction.drawing import GUIDE, LOOKS, model_keys, percents, single
from ohdsi_lite.prediction.results import limits
from ohdsi_lite.prediction.stats.decisions import benefit
from ohdsi_lite.prediction.thresholds import result as words
from ohdsi_lite.prediction.thresholds.result import CRUDE, HORIZON, Thresholds
from ohdsi_lite.prediction.time_units import duration, time_axis
from ohdsi_lite.report.figures import (
    BLUE,
    GREY,
    HALF,
    INK,
    SMALL,
    VERMILION,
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
from ohdsi_lite.report.page import Page

MOST_POINTS, BARS = 300, 12
GROUP_LOOKS = {"low": (BLUE, "-"), "middle": (INK, "-."), "high": (VERMILION, "--")}
_CRUDE: dict[str, Any] = {"color": GREY, "linestyle": "--", "linewidth": 1.2}
_CUT: dict[str, Any] = {"color": VERMILION, "linewidth": 0.9}


class ModelView:
    def __init__(self, result: Thresholds, name: str) -> None:
        self.name, self.verdict = name, words.verdict(result, name)
        bases = (HORIZON,) if result.about.binary else (HORIZON, CRUDE)
        self.about = next(result.rows("models", name).itertuples())
        self.groups = list(result.rows("groups", name).itertuples())
        self.recalibration = list(result.rows("recalibration", name).itertuples())
        self.key_points = {b: words.key_points(result, name, b) for b in bases}
        chosen = result.rows("at_thresholds", name)
        self.cuts = [words.threshold(result, cut) for cut in sorted(chosen.threshold)]
        self.high = high = next(chosen.itertuples())
        self.crude_high = next(result.rows("at_thresholds", name, CRUDE).itertuples(), None)

        sample = result.about
        sweeps = [thinned(result.rows("sweep", name, b)) for b in (HORIZON, CRUDE)]
        named = result.rows("key_points", name)
        named = named.assign(key=[words.point_name(result, name, each) for each in named.point])
        texts = [
            f"{row.key}, {words.threshold(result, row.threshold)}: sensitivity "
            f"{words.share(row.sensitivity)}, specificity {words.share(row.specificity)}, "
            f"relative risk {limits(words.of_row(row, 'rr'))}"
            for row in named.itertuples()
        ]
        named = named.assign(text=texts)
        self.relative_risk = Plot(relative_risk, *sweeps, high.sensitivity, named)
        self.roc = Plot(roc, *sweeps, high.sensitivity, high.specificity, named)
        curves = result.rows("kaplan_meier", name)
        self.kaplan_meier = Plot(kaplan_meier, curves, sample.horizon, sample.time_unit)
        if not sample.marker:
            cuts = tuple(chosen.threshold)
            self.decisions = DecisionView({name: result.usefulness(name)}, *cuts)
            self.crude_decisions = Plot(crude_decisions, *sweeps, sample.observed_risk, cuts)
            self.by_risk = [thinned(result.rows("cumulative", name, b)) for b in (HORIZON, CRUDE)]
            self.by_time = thinned(result.rows("events_over_time", name))
            self.cumulative = Plot(cumulative, *self.by_risk)
            self.events_over_time = Plot(
                events_over_time, self.by_time, sample.horizon, sample.time_unit
            )


def thresholds_page(result: Thresholds) -> Page:
    models, compared = [ModelView(result, name) for name in result.names], {}
    if len(models) == 2 and not result.about.marker:
        (first, second), names = models, tuple(result.names)
        compared = {
            HORIZON: Plot(compared_totals, first.by_risk[0], second.by_risk[0], names),
            CRUDE: Plot(compared_totals, first.by_risk[1], second.by_risk[1], names),
            "time": Plot(compared_totals, first.by_time, second.by_time, names),
        }
    return Page(
        "thresholds/report.html",
        result=result,
        about=result.about,
        models=models,
        compared=compared,
        subject=result.subject
        | {"Horizon": "" if result.about.binary else result.duration(result.about.horizon)},
        words=words,
    )


def thinned(rows: pd.DataFrame, most: int = MOST_POINTS) -> pd.DataFrame:
    """Evenly spaced rows, the ends among them."""
    return rows.iloc[np.linspace(0, len(rows) - 1, min(most, len(rows))).round().astype(int)]


def cumulative(rows: pd.DataFrame, crude: pd.DataFrame) -> Figure:
    figure, axes = _single()
    axes.plot([0, *crude.expected], [0, *crude.observed], **_CRUDE)
    axes.plot([0, *rows.expected], [0, *rows.observed], color=BLUE)
    _bars(axes, rows.expected, rows.observed)
    axes.axline((0, 0), slope=1, **GUIDE)
    top = max(*axes.get_xlim(), *axes.get_ylim())
    axes.set(xlabel="Sum of risks, highest first", ylabel="Observed events")
    axes.set(xlim=(0, top), ylim=(0, top))
    _key(figure, crude, (mark(GREY, line=":"), "Perfect"))
    return figure


def crude_decisions(
    rows: pd.DataFrame, crude: pd.DataFrame, risk: float, cuts: tuple[float, ...]
) -> Figure:
    figure, axes = _single()
    rows = rows.dropna(subset="net_benefit")
    axes.plot(crude.threshold, crude.net_benefit, **_CRUDE)
    axes.plot(crude.threshold, crude.treat_all, "-.", color=GREY, linewidth=0.8, alpha=0.5)
    axes.plot(rows.threshold, rows.net_benefit, ".", color=BLUE, markersize=2.5)
    top = 1.1 * max([risk, *crude.net_benefit.dropna()])
    shown = rows[rows.net_benefit > -top]
    axes.plot(*smoothed(shown.threshold, shown.net_benefit), color=BLUE)
    right = min(1.02 * max([*(rows if crude.empty else crude).threshold, *cuts, risk]), 1)
    every = np.linspace(0, min(right, 0.999), MOST_POINTS)
    axes.plot(every, benefit(risk, 1 - risk, every), "-.", color=INK, linewidth=1)
    axes.axhline(0, **GUIDE)
    for cut in cuts:
        axes.axvline(cut, **_CUT)
    axes.set(xlabel="Threshold of risk", ylabel="Net benefit")
    axes.set(xlim=(0, right), ylim=(-0.2 * top, top))
    percents(axes.xaxis)
    _key(
        figure,
        crude,
        (mark(INK, line="-."), "Treat everyone"),
        (mark(GREY, line=":"), "Treat nobody"),
    )
    return figure


def relative_risk(
    rows: pd.DataFrame, crude: pd.DataFrame, sensitivity: float, named: pd.DataFrame
) -> Figure:
    figure = canvas(HALF, 3.9, left=0.7, top=0.55, right=0.35)
    axes = figure.subplots()
    rows, crude = rows[rows.rr > 0], crude[crude.rr > 0]
    axes.plot(crude.sensitivity, logs(crude.rr), **_CRUDE)
    axes.vlines(rows.sensitivity, logs(rows.rr_lb), logs(rows.rr_ub), BLUE, alpha=0.3, lw=0.7)
    sizes = 4 + 36 * rows.ppv / rows.ppv.max()
    dots = axes.scatter(rows.sensitivity, logs(rows.rr), sizes, rows.specificity, vmin=0, vmax=1)
    rising = rows.sort_values("sensitivity")
    axes.plot(*smoothed(rising.sensitivity, logs(rising.rr)), color=BLUE, linewidth=1.2)
    axes.axhline(0, **GUIDE)
    axes.axvline(sensitivity, **_CUT)
    low, high = log_range(logs(pd.concat([rows.rr_lb, rows.rr_ub])), widest=100)
    ratio_ticks(axes.yaxis, low, high)
    axes.set(xlabel="Sensitivity", ylabel="Relative risk", xlim=(0, 1.02), ylim=(low, high))
    figure.colorbar(dots, label="Specificity", fraction=0.16, aspect=30, format=PercentFormatter(1))
    percents(axes.xaxis)
    name_points(axes, named.sensitivity, logs(named.rr), named.text, named.key)
    _key(figure, crude)
    return figure


def roc(
    rows: pd.DataFrame,
    crude: pd.DataFrame,
    sensitivity: float,
    specificity: float,
    named: pd.DataFrame,
) -> Figure:
    figure, axes = _single()
    for curve, look in (crude, _CRUDE), (rows.dropna(subset="sensitivity"), {"color": BLUE}):
        if len(curve):
            axes.plot([1, *(1 - curve.specificity), 0], [1, *curve.sensitivity, 0], **look)
    axes.plot([0, 1], [0, 1], **GUIDE)
    axes.plot(1 - named.specificity, named.sensitivity, "o", color=INK, markersize=4, clip_on=False)
    name_points(axes, 1 - named.specificity, named.sensitivity, named.text, named.key)
    axes.plot(1 - specificity, sensitivity, "D", color=VERMILION)
    axes.set(xlabel="False positives (1 \N{MINUS SIGN} specificity)", ylabel="Sensitivity")
    axes.set(xlim=(0, 1), ylim=(0, 1.01))
    percents(axes.xaxis, axes.yaxis)
    _key(
        figure,
        crude,
        (mark(VERMILION, "D"), "High threshold"),
        (mark(INK, "o"), "Other key points"),
    )
    return figure


def events_over_time(rows: pd.DataFrame, horizon: float, unit: str | None) -> Figure:
    figure, axes = _single()
    axes.plot([0, *rows.time], [0, *rows.observed], color=BLUE, drawstyle="steps-post")
    _bars(axes, rows.time, rows.observed)
    axes.plot([0, *rows.time], [0, *rows.expected], "-.", color=INK, linewidth=1.2)
    axes.axvline(horizon, **GUIDE)
    axes.set(xlabel=time_axis(unit), ylabel="Events so far", xlim=(0, None), ylim=(0, None))
    keys = (BLUE, "-", "Observed"), (INK, "-.", "Expected"), (GREY, ":", "Horizon")
    legend(figure, [(mark(colour, line=line), name) for colour, line, name in keys])
    return figure


def kaplan_meier(curves: pd.DataFrame, horizon: float, unit: str | None) -> Figure:
    (figure, axes), keys = single(4.3, left=1.0, bottom=1.25), []
    ticks = np.asarray(MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(0, curves.time.max()))
    ticks = ticks[ticks <= curves.time.max()]
    under: dict[str, Any] = {"transform": axes.get_xaxis_transform(), "ha": "center", "size": SMALL}
    for place, (group, rows) in enumerate(curves.groupby("group", sort=False)):
        colour, line = GROUP_LOOKS[group]
        axes.fill_between(rows.time, rows.lb, rows.ub, step="post", color=colour, alpha=0.14, lw=0)
        axes.step(rows.time, rows.survival, line, where="post", color=colour)
        keys.append((mark(colour, line=line), group.capitalize()))
        then = rows[rows.time == horizon]
        said = f"{group.capitalize()} group: {{}} had the event within {duration(horizon, unit)}"
        texts = [said.format(words.share(1 - each)) for each in then.survival]
        name_points(axes, then.time, then.survival, texts, [group] * len(then))
        height = -0.27 - 0.07 * place
        axes.text(-0.28, height, group.capitalize(), transform=axes.transAxes, color=colour)
        for tick, count in zip(ticks, np.interp(ticks, rows.time, rows.at_risk), strict=True):
            axes.text(tick, height, f"{count:,.0f}", color=colour, **under)
    axes.text(-0.28, -0.2, "At risk", transform=axes.transAxes)
    axes.axvline(horizon, **GUIDE)
    axes.set(
        xlabel=time_axis(unit),
        ylabel="Free of the event",
        xticks=ticks,
        xlim=(0, None),
        ylim=(None, 1),
    )
    percents(axes.yaxis)
    legend(figure, [*keys, (mark(GREY, line=":"), "Horizon")])
    return figure


def compared_totals(first: pd.DataFrame, second: pd.DataFrame, names: tuple[str, str]) -> Figure:
    """Two running totals, as expected against observed and as their difference."""
    figure = canvas(WIDE, 3.3, left=0.8)
    against, gap = panels(figure, 1, 2, wspace=0.28)
    for rows, (colour, line, _) in zip((first, second), LOOKS, strict=True):
        against.plot(rows.observed, rows.expected, line, color=colour)
        gap.plot(rows.observed, rows.expected - rows.observed, line, color=colour)
    against.axline((0, 0), slope=1, **GUIDE)
    gap.axhline(0, **GUIDE)
    against.set(xlabel="Observed events", ylabel="Expected events", xlim=(0, None), ylim=(0, None))
    gap.set(xlabel="Observed events", ylabel="Expected less observed", xlim=(0, None))
    legend(figure, model_keys(names, ("Perfect", ":")), 3)
    return figure


def _single() -> tuple[Figure, Axes]:
    return single(3.9, top=0.55)


def _bars(axes: Axes, x: pd.Series, observed: pd.Series) -> None:
    some = thinned(pd.DataFrame({"x": x, "y": observed}), BARS)
    reach = 2 * some.y.map(math.sqrt)
    axes.vlines(some.x, some.y - reach, some.y + reach, color=BLUE, linewidth=0.8)


def _key(figure: Figure, crude: pd.DataFrame, *more: tuple[Any, str]) -> None:
    """A binary outcome has one basis, and no `crude` rows."""
    if crude.empty:
        legend(figure, [(mark(BLUE, line="-"), "Observed"), *more], 2)
        return
    bases = (mark(BLUE, line="-"), "By the horizon"), (mark(GREY, line="--"), "Ignoring censoring")
    legend(figure, [*bases, *more], 2 if len(more) > 1 else 3)


def smoothed(x: ArrayLike, y: ArrayLike) -> Floats:
    """A line to guide the eye along points in order. Both axes are blurred, so a line stays one."""
    points = np.array([x, y], dtype=np.float64)
    blurred: Floats = scipy.ndimage.gaussian_filter1d(
        points, max(points.shape[1] / 30, 0.2), mode="nearest"
    )
    return blurred
