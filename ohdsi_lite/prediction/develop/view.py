"""The report on a model's development, with a panel for each predictor or term."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ohdsi_lite.prediction.develop.develop import Development, development_verdict
from ohdsi_lite.prediction.drawing import GUIDE, band
from ohdsi_lite.prediction.time_units import time_axis
from ohdsi_lite.prediction.validate.view import ValidationView
from ohdsi_lite.report import figures
from ohdsi_lite.report.figures import HALF, INK, LINE, Plot
from ohdsi_lite.report.page import Page

ACROSS, PANEL_INCHES, TITLE_LETTERS = 2, 2.0, 22


def development_page(development: Development) -> Page:
    return Page(
        "prediction/development.html",
        development=development,
        view=ValidationView(development.apparent),
        verdict=development_verdict(development),
        shapes=Plot(shapes, development.shapes),
        drift=Plot(drift, development.drift, development.model.time_unit),
    )


def shapes(curves: pd.DataFrame) -> Figure:
    figure, drawn = _panels(curves, "predictor")
    for axes, rows in drawn:
        band(axes, rows.value, rows.estimate, rows.lb, rows.ub)
        axes.set_xlabel("Its value")
    return figure


def drift(curves: pd.DataFrame, unit: str | None) -> Figure:
    figure, drawn = _panels(curves, "term")
    for axes, rows in drawn:
        band(axes, rows.time, rows.estimate, rows.lb, rows.ub)
        axes.axhline(rows.constant.iloc[0], color=INK, linewidth=1, linestyle="--")
        axes.set(xlabel=time_axis(unit), xlim=(0, None))
    return figure


def _panels(curves: pd.DataFrame, by: str) -> tuple[Figure, list[tuple[Axes, pd.DataFrame]]]:
    groups = list(curves.groupby(by, sort=False))
    titles = [figures.wrapped(name, TITLE_LETTERS) for name, _ in groups]
    down, more = -(-len(groups) // ACROSS), LINE * (max(map(len, titles)) - 1)
    figure = figures.canvas(HALF, (PANEL_INCHES + more) * down, left=0.8, top=0.3 + more, right=0.1)
    every = figures.panels(figure, down, ACROSS, wspace=0.4, hspace=0.75 + more)
    for axes in every[len(groups) :]:
        axes.remove()
    for place, (axes, title) in enumerate(zip(every, titles, strict=False)):
        axes.set_title("\n".join(title), fontsize=10)
        axes.set_ylabel("" if place % ACROSS else "Log hazard ratio")
        axes.axhline(0, **GUIDE)
    return figure, [(axes, rows) for axes, (_, rows) in zip(every, groups, strict=False)]
