"""A statistic against its boundaries, and the controls' signals, look by look."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ohdsi_lite.report import figures
from ohdsi_lite.report.figures import BLUE, GREY, INK, VERMILION, mark
from ohdsi_lite.report.formats import percent

_POSITIVE = list(zip((BLUE, "#009e73", "#cc79a7", "#e69f00", INK), "s^DvP", strict=True))


def boundary_plot(looks: pd.DataFrame, planned: int, calibrated: bool) -> Figure:
    figure = figures.canvas(figures.HALF, 3.2, top=0.55)
    [axes] = figures.panels(figure)
    axes.plot(looks.look, looks.llr, "o-", color=INK, markersize=4)
    figures.name_points(axes, looks.look, looks.llr, looks.text, [f"{n:g}" for n in looks.look])
    key = [(mark(INK, "o", "-"), "Statistic")]
    kinds = [("", GREY, ":", "Critical value"), ("cal_", BLUE, "--", "Calibrated critical value")]
    for prefix, colour, line, name in kinds[: 1 + calibrated]:
        values = looks[prefix + "critical_value"].replace(np.inf, np.nan)
        axes.plot(looks.look, values, color=colour, linestyle=line, marker="_", markersize=9)
        key.append((mark(colour, line=line), name))
    first = looks[looks["cal_signal" if calibrated else "signal"] == 1].head(1)
    if len(first):
        axes.plot(first.look, first.llr, "D", color=VERMILION, markersize=8)
        key.append((mark(VERMILION, "D"), "Signal"))
    _by_look(axes, planned)
    axes.set_ylabel("Log likelihood ratio")
    axes.set_ylim(bottom=-0.03 * axes.get_ylim()[1])
    figures.legend(figure, key, 2)
    return figure


def controls_plot(points: pd.DataFrame, planned: int, alpha: float) -> Figure:
    figure = figures.canvas(figures.HALF, 3.4, top=0.8)
    kinds = list(points.groupby("calibrated"))
    grid = figures.panels(figure, 1, len(kinds), wspace=0.25)
    sizes = sorted(set(points.true_rr) - {1})
    styles = {1.0: (VERMILION, "o")} | {rr: _POSITIVE[n % 5] for n, rr in enumerate(sizes)}
    for axes, (calibrated, own) in zip(grid, kinds, strict=True):
        stage = "Calibrated" if calibrated else "Uncalibrated"
        axes.axhline(100 * alpha, color=GREY, linestyle=":")
        for true_rr, rows in own.groupby("true_rr"):
            colour, marker = styles[true_rr]
            axes.plot(rows.look, 100 * rows.share, color=colour, marker=marker, markersize=4)
            who = "Negative controls" if true_rr == 1 else f"Positive controls of ratio {true_rr:g}"
            texts = (
                f"{who}, {stage.lower()}: {percent(share)} signalled by look {look}"
                for look, share in zip(rows.look, rows.share, strict=True)
            )
            figures.name_points(axes, rows.look, 100 * rows.share, texts)
        axes.set_ylim(-3, 103)
        axes.set_title(stage, fontsize=10)
        _by_look(axes, planned)
    grid[0].set_ylabel("Controls that have signalled (%)")
    key = [(mark(*styles[rr], "-"), "Negative" if rr == 1 else f"Ratio {rr:g}") for rr in styles]
    figures.legend(figure, [*key, (mark(GREY, line=":"), "Alpha")], 3)
    return figure


def _by_look(axes: Axes, planned: int) -> None:
    axes.set(xlabel="Look", xlim=(0.5, planned + 0.5))
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    axes.grid(axis="y")
