"""The case series' part of the report: attrition, the end of observation, months and windows."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.dates import AutoDateFormatter, AutoDateLocator
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ohdsi_lite.designs.common.view import AnalysisView
from ohdsi_lite.report import figures
from ohdsi_lite.report.figures import BLUE, GREY, INK, VERMILION, Plot, mark
from ohdsi_lite.report.formats import RatioInterval

_BAR = "#a9cfe5"


class SeriesView(AnalysisView):
    def windows(self, question_id: str) -> list[tuple[Any, RatioInterval]]:
        rows = self.table("sccs_window", question_id).sort_values("position").itertuples()
        return [(row, RatioInterval(row.rr, row.ci_95_lb, row.ci_95_ub)) for row in rows]

    def time_to_end_plot(self, question_id: str) -> Plot | None:
        columns = ["first_day", "last_day", "censored", "uncensored"]
        bins = self.table("sccs_time_to_end", question_id)[columns].astype(float)
        return Plot(_time_to_end_plot, bins) if len(bins) else None

    def time_trend_plot(self, question_id: str) -> Plot | None:
        columns = ["year", "month", "events", "expected_steady", "expected"]
        months = self.table("sccs_time_trend", question_id)[columns].astype(float)
        return Plot(_time_trend_plot, months) if len(months) else None


def _time_to_end_plot(bins: pd.DataFrame) -> Figure:
    figure = figures.canvas(figures.HALF, 3.7, top=0.3)
    edges = np.append(bins.first_day, bins.last_day.max() + 1)
    panels = {
        "censored": ("Censored: observation ends early", VERMILION),
        "uncensored": ("Uncensored: observed to the end", BLUE),
    }
    both, top = figures.panels(figure, 2, hspace=0.5), max(bins[list(panels)].max(axis=None), 1)
    for axes, (column, (title, colour)) in zip(both, panels.items(), strict=True):
        axes.stairs(bins[column].clip(lower=0), edges, fill=True, color=colour, alpha=0.75)
        axes.set_title(title, size=9.5)
        axes.set(xlim=(0, edges[-1]), ylim=(0, 1.05 * top), ylabel="Cases")
        axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
        axes.locator_params(axis="x", nbins=6)
        axes.grid(axis="y")
    both[1].set_xlabel("Days from the event to the end of observation")
    return figure


def _time_trend_plot(months: pd.DataFrame) -> Figure:
    figure = figures.canvas(figures.HALF, 2.9, bottom=0.4, right=0.3)
    [axes] = figures.panels(figure)
    number = (12 * (months.year - 1970) + months.month - 1).astype(int)
    every = months.set_index(number).reindex(range(number.min(), number.max() + 1), fill_value=0)
    edges = np.arange(number.min(), number.max() + 2).astype("datetime64[M]")
    middles = edges[:-1] + np.timedelta64(15, "D")
    axes.stairs(every.events.clip(lower=0), edges, fill=True, color=_BAR)
    axes.plot(middles, every.expected_steady, "--", color=GREY, linewidth=1.2)
    key = [(mark(_BAR, "s"), "Observed"), (mark(GREY, line="--"), "Expected at a steady rate")]
    if not np.allclose(every.expected, every.expected_steady):
        axes.plot(middles, every.expected, color=INK, linewidth=1.2)
        key.append((mark(INK, line="-"), "Expected with the splines"))
    axes.set(xlim=(edges[0], edges[-1]), ylabel="Events a month")
    axes.xaxis.set_major_locator(dates := AutoDateLocator(minticks=2, maxticks=5))
    axes.xaxis.set_major_formatter(AutoDateFormatter(dates))
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes.grid(axis="y")
    figures.legend(figure, key)
    return figure
