"""Figures that check a calibration against its own controls."""

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from ohdsi_lite.calibration.view.control_plots import BAND, BAND_EDGE, broken
from ohdsi_lite.core import Z_95
from ohdsi_lite.report import figures
from ohdsi_lite.report.figures import BLUE, GREY, INK, VERMILION, mark

_SHARES = [0, 0.25, 0.5, 0.75, 1]


def level_plot(levels: pd.DataFrame) -> Figure:
    """`levels` are rows of `calibration_level`."""
    figure = figures.canvas(figures.WIDE, 3.3, left=0.8, top=0.4, right=0.3)
    tests, intervals = figure.subplots(1, 2, gridspec_kw={"wspace": 0.3})
    key: list[tuple[Artist, str]] = [(mark(INK, line=":"), "As promised")]
    for calibrated, rows in levels.groupby("calibrated"):
        colour, line = (BLUE, "-") if calibrated else (GREY, "--")
        negatives, everyone = rows[rows.true_rr == 1], rows[rows.true_rr.isna()]
        tests.plot(negatives.alpha, negatives.significant, line, color=colour)
        intervals.plot(1 - everyone.alpha, everyone.coverage, line, color=colour)
        key.append((mark(colour, line=line), "Calibrated" if calibrated else "Uncalibrated"))
    tests.set(xlabel="Significance level", ylabel="Negative controls significant")
    intervals.set(xlabel="Confidence level", ylabel="Intervals that include the truth")
    for axes in (tests, intervals):
        axes.plot([0, 1], [0, 1], ":", color=INK, linewidth=1)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_ticks(_SHARES, [f"{share:.0%}" for share in _SHARES])
        axes.set(xlim=(0, 1), ylim=(-0.01, 1.01))
    figures.legend(figure, key)
    return figure


def error_model_plot(controls: pd.DataFrame, model: pd.DataFrame) -> Figure:
    """`model` has the mean and SD of the bias along `true_log_rr`."""
    figure = figures.canvas(figures.WIDE, 3.3, left=0.8, top=0.4)
    axes = figure.add_subplot()
    truth, along = np.log(controls.true_rr.to_numpy()), model.true_log_rr.to_numpy()
    error, se = controls.log_rr.to_numpy() - truth, controls.se_log_rr.to_numpy()
    lower, upper = (model.bias + side * Z_95 * model.sd for side in (-1, 1))
    low, high = figures.log_range([*error, *lower, *upper])
    axes.fill_between(along, lower, upper, fc=BAND, ec=BAND_EDGE)
    axes.plot(along, model.bias, color=VERMILION)
    # Controls of one size stand side by side, the most precise on the left.
    rank = controls.groupby("true_rr").se_log_rr.rank(method="first", pct=True).to_numpy()
    x = truth + 0.08 * np.ptp(along) * (rank - 0.5)
    precise = se <= np.median(se)
    for chosen, face in ((precise, BLUE), (~precise, "none")):
        axes.plot(
            x[chosen],
            error[chosen].clip(low, high),
            "o",
            color=BLUE,
            mfc=face,
            ms=3.5,
            mew=0.7,
            alpha=0.7,
            rasterized=len(controls) > figures.MANY_POINTS,
        )
    axes.axhline(0, color=INK, linewidth=0.9, zorder=1)
    axes.set(ylim=(low, high), xlabel="True ratio", ylabel="Estimate ÷ true ratio")
    figures.ratio_ticks(axes.xaxis, *axes.get_xlim())
    figures.ratio_ticks(axes.yaxis, low, high, most=7)
    key = [
        (mark(BLUE, "o"), "More precise control"),
        (mark(BLUE, "o", hollow=True), "Less precise"),
        (mark(VERMILION, line="-"), "Fitted mean bias"),
        (Patch(facecolor=BAND, edgecolor=BAND_EDGE), "95% of bias"),
    ]
    figures.legend(figure, key)
    return figure


def control_forest(controls: pd.DataFrame, mean: float | None, sd: float | None) -> Figure:
    """Negative controls with a `name`, `outlier` and `used_for_calibration`, and the null."""
    names = [figures.label(name, 40) for name in controls["name"]]
    left = max(0.25 + 0.065 * max(map(len, names)), 1.0)
    figure = figures.canvas(figures.WIDE, 0.95 + 0.15 * len(names), left=left, top=0.35)
    axes = figure.add_subplot()
    lower, upper = (figures.logs(controls[f"ci_95_{end}"]) for end in ("lb", "ub"))
    centre, y = controls.log_rr.to_numpy(), np.arange(len(names), dtype=float)
    low, high = figures.log_range([*lower, *upper, *centre])
    outlier, used = (controls[c].eq(True).to_numpy() for c in ("outlier", "used_for_calibration"))
    key: list[tuple[Artist, str]] = []
    for chosen, colour, marker, words in (
        (used & ~outlier, BLUE, "o", "Negative control"),
        (outlier, VERMILION, "D", "Outlying"),
        (~used, GREY, "x", "Left out"),
    ):
        if chosen.any():
            ends = broken(lower[chosen].clip(low, high), upper[chosen].clip(low, high))
            axes.plot(ends, broken(y[chosen], y[chosen]), color=colour, linewidth=1)
            axes.plot(centre[chosen], y[chosen], marker, color=colour, ms=4)
            key.append((mark(colour, marker, "-"), words))
    for place, name in enumerate(names):
        figure.text(
            -0.01,
            place,
            name,
            ha="right",
            va="center",
            size=8,
            transform=axes.get_yaxis_transform(),
        )
    if mean is not None and sd is not None:
        axes.axvspan(mean - Z_95 * sd, mean + Z_95 * sd, fc=BAND, ec=BAND_EDGE, zorder=0)
        key.append((Patch(facecolor=BAND, edgecolor=BAND_EDGE), "95% of bias"))
    axes.axvline(0, color=INK, linewidth=0.9, zorder=1)
    axes.set(xlim=(low, high), ylim=(len(names) - 0.3, -0.7), yticks=[])
    axes.set_xlabel("Uncalibrated ratio with 95% interval")
    axes.spines["left"].set_visible(False)
    figures.ratio_ticks(axes.xaxis, low, high, most=10)
    figures.legend(figure, key)
    return figure
