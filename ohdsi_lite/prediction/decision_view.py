"""A decision curve in a report: its figures, and the table of thresholds that they light."""

from collections.abc import Mapping

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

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
from ohdsi_lite.prediction.usefulness import Stretch, Usefulness, threshold_text
from ohdsi_lite.report.figures import GREY, INK, Plot, legend, mark, name_points
from ohdsi_lite.report.formats import number

_SURE = "#f6e3a1"


class DecisionView:
    def __init__(self, models: Mapping[str, Usefulness], *chosen: float) -> None:
        """`chosen` are the user's own thresholds."""
        chosen = tuple(filter(pd.notna, chosen))
        self.chosen, self.names = chosen, tuple(models)
        self.tables = {name: each.table(*chosen) for name, each in models.items()}
        curves = pd.concat(
            each.curve.assign(
                model=name,
                told=each.told,
                listed=each.curve.threshold.isin(each.listed(*chosen).threshold),
            )
            for name, each in models.items()
        ).dropna(subset="net_benefit")
        curves = curves[curves.told | curves.listed]
        self.drawn = len(curves) > 0
        sure = tuple(tuple(each.sure) for each in models.values())
        self.net_benefit = Plot(net_benefit, curves, self.names, sure, chosen)
        self.avoided = Plot(treatments_avoided, curves, self.names, chosen)


def net_benefit(
    curves: pd.DataFrame,
    names: Names,
    sure: tuple[tuple[Stretch, ...], ...],
    chosen: tuple[float, ...],
) -> Figure:
    figure, axes = single(3.7, top=0.55)
    top = 1.1 * max(curves[["net_benefit", "ub", "treat_all"]].max(axis=None), 1e-6)
    for look, rows in by_model(curves, names):
        band(axes, rows.threshold, rows.net_benefit, rows.lb, rows.ub, look)
        said = (f"net benefit {figure_text(each, 'net_benefit')}" for each in rows.net_benefit)
        _name(axes, rows.assign(y=rows.net_benefit.clip(lower=-0.15 * top), said=list(said)), look)
    everyone = curves.drop_duplicates("threshold").sort_values("threshold")
    axes.plot(everyone.threshold, everyone.treat_all, color=INK, linewidth=1, linestyle="-.")
    keys = model_keys(names, ("Treat everyone", "-."), ("Treat nobody", ":"))
    if len(names) == 1 and sure[0]:  # Two models' stretches would hide each other.
        for low, high in sure[0]:
            axes.axvspan(low, high, color=_SURE, alpha=0.5, linewidth=1, zorder=0)
        keys.append((Patch(color=_SURE), "Shown to beat both"))
    axes.set(ylabel="Net benefit, in cases for each person", ylim=(-0.15 * top, top))
    _by_threshold(axes, chosen)
    legend(figure, keys + [(mark(GREY, line="-"), "Chosen threshold")] * bool(chosen), 3)
    return figure


def treatments_avoided(curves: pd.DataFrame, names: Names, chosen: tuple[float, ...]) -> Figure:
    figure, axes = single(3.0)
    for look, rows in by_model(curves, names):
        colour, line, _ = LOOKS[look]
        axes.plot(rows.threshold, rows.avoided_per_100, color=colour, linestyle=line)
        said = [f"{number(each, 1)} avoided in 100 people" for each in rows.avoided_per_100]
        _name(axes, rows.assign(y=rows.avoided_per_100.clip(lower=-10), said=said), look)
    axes.set(ylabel="Treatments avoided in 100 people", ylim=(-10, 100))
    _by_threshold(axes, chosen)
    legend(figure, model_keys(names), 2)
    return figure


def _name(axes: Axes, rows: pd.DataFrame, look: int) -> None:
    """The thresholds that the table lists."""
    rows, (colour, _, marker) = rows[rows.listed], LOOKS[look]
    at = [threshold_text(each) for each in rows.threshold]
    axes.plot(rows.threshold, rows.y, marker, color=colour, markersize=3.5)
    texts = map("{}, at a threshold of {}: {}".format, rows.model, at, rows.said)
    name_points(axes, rows.threshold, rows.y, texts, [f"{look}-{each}" for each in at])


def _by_threshold(axes: Axes, chosen: tuple[float, ...]) -> None:
    axes.axhline(0, **GUIDE)
    for threshold in chosen:
        axes.axvline(threshold, color=GREY, linewidth=0.8)
    axes.set(xlabel="Threshold of risk", xlim=(0, None))
    percents(axes.xaxis)
