"""Figures of controls, whose true effect is known. Frames have the columns of `estimate`.

Each point also has a `text` that names it.
"""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from numpy.typing import ArrayLike

from ohdsi_lite.core import Z_95
from ohdsi_lite.report import figures
from ohdsi_lite.report.figures import BLUE, GREY, INK, PALE, SMALL, VERMILION, mark
from ohdsi_lite.report.forest import broken

LARGEST_ERROR = 1.5
BAND, BAND_EDGE = "#fbe9d0", "#d9a55b"
_CREDIBLE: dict[str, Any] = {"facecolor": INK, "alpha": 0.13, "linewidth": 0}


def effect_size_plot(controls: pd.DataFrame) -> Figure:
    """Each control's interval against its true ratio, before and after calibration."""
    stages = {"": "Uncalibrated"}
    if np.isfinite(controls.cal_se_log_rr).any():
        stages["cal_"] = "Calibrated"
    width = figures.WIDE if controls.true_rr.nunique() > 2 else figures.HALF
    figure = figures.canvas(width, 0.8 + 2 * len(stages), top=0.75, bottom=0.1)
    panels = figures.panels(figure, len(stages), hspace=0.2)
    ordered = controls.sort_values(["log_rr", "se_log_rr"]).to_records(index=False)
    groups = [(size, ordered[ordered.true_rr == size]) for size in np.unique(ordered.true_rr)]
    ends = figures.logs(controls[["ci_95_lb", "ci_95_ub"]]).ravel()
    # A few very wide intervals must not squash the rest.
    usual = np.percentile(ends[np.isfinite(ends)], [3, 99]) + np.array([-0.25, 0.25])
    centres = [*controls.log_rr, *controls.cal_log_rr, *np.log(controls.true_rr)]
    low, high = figures.log_range([*usual, *centres], widest=100)
    crowded = len(controls) > figures.MANY_POINTS
    for axes, (prefix, stage) in zip(panels, stages.items(), strict=True):
        for place, (true_rr, rows) in enumerate(groups):
            covered, drawn = _caterpillar(axes, place, rows, prefix, (low, high), crowded)
            words = " include it" if len(groups) <= 5 else ""
            above: dict[str, Any] = {
                "ha": "center",
                "va": "bottom",
                "transform": axes.get_xaxis_transform(),
            }
            axes.text(place + 0.5, 1.01, f"{covered} of {drawn}{words}", fontsize=9, **above)
            if not prefix:
                title = f"{'True ratio ' if words else ''}{true_rr:g}"
                axes.text(place + 0.5, 1.12, title, fontweight="bold", **above)
        axes.vlines(range(1, len(groups)), low, high, color=PALE)
        axes.set(xlim=(0, len(groups)), ylim=(low, high), xticks=[], ylabel=f"{stage} ratio")
        axes.spines["bottom"].set_color(PALE)
        figures.ratio_ticks(axes.yaxis, low, high, most=7)
    key = [
        (mark(INK, line="-"), "True ratio"),
        (mark(BLUE, "o"), "95% interval includes it"),
        (mark(VERMILION, "D", hollow=True), "95% interval misses it"),
    ]
    figures.legend(figure, key)
    return figure


def _caterpillar(
    axes: Axes,
    place: int,
    rows: Any,
    prefix: str,
    limits: tuple[float, float],
    crowded: bool,
) -> tuple[int, int]:
    """Draw one true effect's controls, and count those that cover it and those drawn."""
    truth = np.log(rows.true_rr[0])
    x = place + 0.04 + 0.92 * (np.arange(len(rows)) + 0.5) / len(rows)
    lower, upper = (figures.logs(rows[f"{prefix}ci_95_{end}"]) for end in ("lb", "ub"))
    centre = rows[f"{prefix}log_rr"].clip(*limits)
    drawn = np.isfinite(rows[f"{prefix}se_log_rr"])
    covers = drawn & (lower < truth) & (truth < upper)
    for chosen, colour, marker, face in (
        (covers, BLUE, "o", BLUE),
        (drawn & ~covers, VERMILION, "D", "white"),
    ):
        if not chosen.any():
            continue
        at = x[chosen]
        ends = broken(lower[chosen].clip(*limits), upper[chosen].clip(*limits))
        axes.plot(broken(at, at), ends, color=colour, lw=0.8, alpha=0.55, rasterized=crowded)
        axes.plot(
            at, centre[chosen], marker, color=colour, mfc=face, ms=2.6, mew=0.8, rasterized=crowded
        )
    if not crowded:
        _name(axes, x[drawn], centre[drawn], rows[drawn])
    axes.plot([place + 0.02, place + 0.98], [truth, truth], color=INK, linewidth=1.1)
    return int(covers.sum()), int(drawn.sum())


def _name(axes: Axes, x: ArrayLike, y: ArrayLike, rows: Any) -> None:
    """From left to right, which is how the arrow keys go."""
    order = np.argsort(np.asarray(x), kind="stable")
    x, y, texts, keys = (np.asarray(each)[order] for each in (x, y, rows.text, rows.question_id))
    figures.name_points(axes, x, y, texts, keys)


def on_calibration_plot(rows: pd.DataFrame) -> pd.Series:
    return (rows.se_log_rr <= LARGEST_ERROR) & (rows.log_rr.abs() <= np.log(figures.WIDEST_RATIO))


def calibration_plot(
    negatives: pd.DataFrame, bounds: pd.DataFrame, questions: pd.DataFrame
) -> Figure:
    """`negatives` also has `left_out`; `questions` has `overridden` and a `label`."""
    figure = figures.canvas(figures.HALF, 3.7, top=0.5, right=0.15)
    [axes] = figures.panels(figure)
    columns = ["log_rr", "se_log_rr", "text", "question_id"]
    points = pd.concat([rows[columns] for rows in (negatives, questions) if len(rows)])
    _name(axes, points.log_rr, points.se_log_rr, points)
    top = min(1.15 * points.se_log_rr.to_numpy().max(initial=0.2), LARGEST_ERROR)
    curve = bounds[bounds.se_log_rr <= top / 2]
    low, high = figures.log_range([*points.log_rr, *curve.lower, *curve.upper])
    key: list[tuple[Artist, str]] = [(mark(BLUE, "o"), "Negative control")]

    for left_out, rows in negatives.groupby("left_out"):
        colour, face = (GREY, "none") if left_out else (BLUE, BLUE)
        style: dict[str, Any] = {
            "ms": 5,
            "alpha": 0.7,
            "rasterized": len(rows) > figures.MANY_POINTS,
        }
        axes.plot(rows.log_rr, rows.se_log_rr, "o", color=colour, mfc=face, zorder=3, **style)
        if left_out:
            key.append((mark(GREY, "o", hollow=True), "Negative control, left out"))
    for overridden, rows in questions.groupby("overridden"):
        colour, marker = (VERMILION, "X") if overridden else (INK, "D")
        axes.plot(rows.log_rr, rows.se_log_rr, marker, color=colour, mec="white", ms=7, zorder=4)
        key.append((mark(colour, marker), "Question" + ", does not pass" * bool(overridden)))
    for row in questions[questions.label != ""].itertuples():
        place = (row.log_rr, row.se_log_rr)
        axes.annotate(row.label, place, (6, 2), textcoords="offset points", weight="bold", size=9)

    axes.plot([-Z_95 * top, 0, Z_95 * top], [top, 0, top], "--", color=GREY, linewidth=1.1)
    key.append((mark(GREY, line="--"), "Uncalibrated p = 0.05"))
    if len(bounds):
        lower, upper = (
            bounds[side].to_numpy().clip(low - 1, high + 1) for side in ("lower", "upper")
        )
        axes.fill_betweenx(bounds.se_log_rr, lower, upper, fc=BAND, ec=BAND_EDGE, zorder=0)
        key.append((Patch(facecolor=BAND, edgecolor=BAND_EDGE), "Calibrated p above 0.05"))
        for side in ("lower", "upper"):
            ends = bounds[[f"{side}_lb", f"{side}_ub"]].to_numpy().clip(low - 1, high + 1).T
            axes.fill_betweenx(bounds.se_log_rr, *ends, zorder=0.5, **_CREDIBLE)
        key.append((Patch(**_CREDIBLE), "95% band of its edge"))
    axes.axvline(0, color=INK, linewidth=0.9, zorder=1)
    axes.set(xlim=(low, high), ylim=(0, top), xlabel="Uncalibrated ratio", ylabel="Standard error")
    axes.locator_params(axis="y", nbins=5)
    figures.ratio_ticks(axes.xaxis, low, high, most=8)
    figures.legend(figure, key, columns=-(-len(key) // 2))
    return figure


_SHARES = [0, 0.5, 1]


def level_plot(levels: pd.DataFrame) -> Figure:
    """`levels` are rows of `calibration_level`."""
    figure = figures.canvas(figures.HALF, 2.6, left=0.72, top=0.4, right=0.25)
    tests, intervals = figures.panels(figure, 1, 2, wspace=0.58)
    key: list[tuple[Artist, str]] = [(mark(INK, line=":"), "As promised")]
    for calibrated, rows in levels.groupby("calibrated"):
        colour, line = (BLUE, "-") if calibrated else (GREY, "--")
        negatives, everyone = rows[rows.true_rr == 1], rows[rows.true_rr.isna()]
        tests.plot(negatives.alpha, negatives.significant, line, color=colour)
        intervals.plot(1 - everyone.alpha, everyone.coverage, line, color=colour)
        key.append((mark(colour, line=line), "Calibrated" if calibrated else "Uncalibrated"))
    tests.set(xlabel="Significance level", ylabel="Type 1 error")
    intervals.set(xlabel="Confidence level", ylabel="Coverage")
    for axes in (tests, intervals):
        axes.plot([0, 1], [0, 1], ":", color=INK, linewidth=1)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_ticks(_SHARES, [f"{share:.0%}" for share in _SHARES])
        axes.set(xlim=(0, 1), ylim=(-0.01, 1.01))
    figures.legend(figure, key)
    return figure


def error_model_plot(controls: pd.DataFrame, model: pd.DataFrame) -> Figure:
    """`model` has the mean and SD of the bias along `true_log_rr`."""
    figure = figures.canvas(figures.HALF, 3.3, top=0.5)
    [axes] = figures.panels(figure)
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
    if len(controls) <= figures.MANY_POINTS:
        _name(axes, x, error.clip(low, high), controls)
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
    figures.legend(figure, key, columns=2)
    return figure


def control_forest(controls: pd.DataFrame, mean: float | None, sd: float | None) -> Figure:
    """Negative controls with a `name`, `outlier` and `used_for_calibration`, and the null."""
    names = [figures.wrapped(name, 30) or [""] for name in controls["name"]]
    heights = np.array([0.02 + figures.LINE * len(lines) for lines in names])
    left = max(0.2 + 0.064 * max(len(line) for lines in names for line in lines), 1.0)
    figure = figures.canvas(figures.HALF, 1 + heights.sum(), left=left, top=0.35)
    [axes] = figures.panels(figure)
    lower, upper = (figures.logs(controls[f"ci_95_{end}"]) for end in ("lb", "ub"))
    centre, y = controls.log_rr.to_numpy(), heights.cumsum() - heights / 2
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
    for place, lines in zip(y, names, strict=True):
        figures.write_lines(axes, -0.02, place, [(line, {"size": SMALL}) for line in lines])
    figures.name_points(axes, centre, y, controls.text, controls.question_id)
    if mean is not None and sd is not None:
        axes.axvspan(mean - Z_95 * sd, mean + Z_95 * sd, fc=BAND, ec=BAND_EDGE, zorder=0)
        key.append((Patch(facecolor=BAND, edgecolor=BAND_EDGE), "95% of bias"))
    axes.axvline(0, color=INK, linewidth=0.9, zorder=1)
    axes.set(xlim=(low, high), ylim=(heights.sum() + 0.05, -0.05), yticks=[])
    axes.set_xlabel("Uncalibrated ratio, 95% interval")
    axes.spines["left"].set_visible(False)
    figures.ratio_ticks(axes.xaxis, low, high, most=6)
    figures.legend(figure, key)
    return figure
