"""Rates with their intervals: in total and by sex, by age, and by year."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ohdsi_lite.core import Floats
from ohdsi_lite.report import figures
from ohdsi_lite.report.figures import BLUE, INK, VERMILION, mark

# The last three colours are Okabe and Ito's too.
_STYLES = list(zip((BLUE, VERMILION, INK, "#009e73", "#cc79a7", "#e69f00"), "os^Dvp", strict=True))
_LEGEND_COLUMNS = 2


def rates_plot(points: pd.DataFrame) -> Figure:
    """A point is of one series, and of at most one of age, sex and year."""
    overall = points[points.age_group_id.isna() & points.start_year.isna()]
    panels = {
        "": (overall, overall.gender_id.fillna(-1), overall.gender_name.fillna("All").str.title()),
        "Age": (ages := points[points.age_group_id.notna()], ages.age_group_id, ages.age),
        "Year": (years := points[points.start_year.notna()], years.start_year, None),
    }
    panels = {title: panel for title, panel in panels.items() if len(panel[0])}
    names = points.groupby("series").name.first()
    top = 0.25 + 0.2 * -(-len(names) // _LEGEND_COLUMNS)
    width = figures.WIDE if len(panels) > 1 else figures.HALF
    figure = figures.canvas(width, 2.9 + top, top=top, bottom=0.8)
    ratios = [2 if title else 1 for title in panels]
    grid = figure.subplots(1, len(panels), sharey=True, squeeze=False, width_ratios=ratios)[0]
    for axes, (title, (rows, levels, labels)) in zip(grid, panels.items(), strict=True):
        place = levels.to_numpy(float)
        if labels is None:
            axes.locator_params(axis="x", nbins=5, integer=True, min_n_ticks=1)
            axes.ticklabel_format(axis="x", useOffset=False)
        else:
            _, first, place = np.unique(place, return_index=True, return_inverse=True)
            step = -(-first.size // 12)
            turned = {"rotation": 45, "ha": "right"} if first.size > 4 else {}
            axes.set_xticks(range(0, first.size, step), labels.iloc[first[::step]], **turned)
        _draw(axes, rows, place, len(names))
        axes.set(xlabel=title, xlim=(place.min() - 0.6, place.max() + 0.6))
        axes.grid(axis="y")
    # A stratum of a few days can have any rate, and must not flatten the others.
    rate, upper = points.incidence_rate_p100py, points.rate_ub
    precise = upper[
        (upper < 2 * rate) | (points.index.isin(overall.index) & points.gender_id.isna())
    ]
    grid[0].set(ylim=(0, 1.1 * precise.max()), ylabel="Cases in 100 person-years")
    key = [(mark(*_STYLES[series]), name) for series, name in names.items()]
    figures.legend(figure, key, _LEGEND_COLUMNS)
    return figure


def _draw(axes: Axes, rows: pd.DataFrame, place: Floats, series: int) -> None:
    shifted = place + (rows.series.to_numpy() - (series - 1) / 2) * 0.6 / series
    size = 4.5 if len(rows) < 60 else 2.5
    for number, (colour, marker) in enumerate(_STYLES[:series]):
        own = (rows.series == number).to_numpy()
        x, chosen = shifted[own], rows[own]
        axes.vlines(x, chosen.rate_lb, chosen.rate_ub, color=colour, linewidth=1, alpha=0.6)
        axes.plot(x, chosen.incidence_rate_p100py, marker, color=colour, markersize=size)
        figures.name_points(axes, x, chosen.incidence_rate_p100py, chosen.text, chosen.key)
