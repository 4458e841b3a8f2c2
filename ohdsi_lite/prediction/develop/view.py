"""The report on a model's development, with a panel for each predictor or term."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ohdsi_lite.prediction.develop.develop import Development, development_verdict
from ohdsi_lite.prediction.validate.view import GUIDE, ValidationView, band
from ohdsi_lite.report.figures import INK, WIDE, Plot, canvas, label
from ohdsi_lite.report.page import Page

ACROSS, PANEL_INCHES = 3, 2.4


def development_page(development: Development) -> Page:
    return Page(
        "prediction/development.html",
        development=development,
        view=ValidationView(development.apparent),
        verdict=development_verdict(development),
        shapes=Plot(shapes, development.shapes),
        drift=Plot(drift, development.drift),
    )


def shapes(curves: pd.DataFrame) -> Figure:
    figure = _canvas(curves.predictor.nunique())
    for axes, rows in _panels(figure, curves, "predictor"):
        band(axes, rows.value, rows.estimate, rows.lb, rows.ub)
    return figure


def drift(curves: pd.DataFrame) -> Figure:
    figure = _canvas(curves.term.nunique())
    for axes, rows in _panels(figure, curves, "term"):
        band(axes, rows.time, rows.estimate, rows.lb, rows.ub)
        axes.axhline(rows.constant.iloc[0], color=INK, linewidth=1, linestyle="--")
        axes.set(xlabel="Time", xlim=(0, None))
    return figure


def _canvas(panels: int) -> Figure:
    return canvas(WIDE, PANEL_INCHES * -(-panels // ACROSS), left=0.85, top=0.3, bottom=0.5)


def _panels(figure: Figure, curves: pd.DataFrame, by: str) -> Iterator[tuple[Axes, pd.DataFrame]]:
    groups = curves.groupby(by, sort=False)
    grid = figure.add_gridspec(-(-len(groups) // ACROSS), ACROSS, wspace=0.3, hspace=0.5)
    for place, (name, rows) in enumerate(groups):
        axes = figure.add_subplot(grid[place])
        axes.set_title(label(name), fontsize=10)
        axes.set_ylabel("" if place % ACROSS else "Log hazard ratio")
        axes.axhline(0, **GUIDE)
        yield axes, rows
