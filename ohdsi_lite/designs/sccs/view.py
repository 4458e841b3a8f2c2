"""The case series' part of the report: attrition, the end of observation, months and windows."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ohdsi_lite.designs.common import self_controlled_methods_text as self_controlled
from ohdsi_lite.designs.common.range_gauge import RangeGauge
from ohdsi_lite.designs.view import COMMON_GAUGES, DesignView, Gauge
from ohdsi_lite.report import figures
from ohdsi_lite.report.figures import BLUE, GREY, INK, VERMILION, Plot, mark
from ohdsi_lite.report.formats import RatioInterval
from ohdsi_lite.report.lookup import Lookup

_BAR = "#a9cfe5"


class CaseSeries:
    """One analysis of one target."""

    def __init__(self, rows: Lookup, analysis: str, exposure_id: str) -> None:
        self._rows, self._keys = rows, {"analysis": analysis, "exposure_id": exposure_id}

    def _table(self, name: str, question_id: str) -> pd.DataFrame:
        return self._rows(name, **self._keys, question_id=question_id)

    def attrition(self, question_id: str) -> list[Any]:
        return list(self._table("sccs_attrition", question_id).sort_values("step").itertuples())

    def windows(self, question_id: str) -> list[tuple[Any, RatioInterval]]:
        rows = self._table("sccs_window", question_id).sort_values("position").itertuples()
        return [(row, RatioInterval(row.rr, row.ci_95_lb, row.ci_95_ub)) for row in rows]

    def time_to_end_plot(self, question_id: str) -> Plot | None:
        columns = ["first_day", "last_day", "censored", "uncensored"]
        bins = self._table("sccs_time_to_end", question_id)[columns].astype(float)
        return Plot(_time_to_end_plot, bins) if len(bins) else None

    def time_trend_plot(self, question_id: str) -> Plot | None:
        columns = ["year", "month", "events", "expected_steady", "expected"]
        months = self._table("sccs_time_trend", question_id)[columns].astype(float)
        return Plot(_time_trend_plot, months) if len(months) else None


def _time_to_end_plot(bins: pd.DataFrame) -> Figure:
    figure = figures.canvas(figures.WIDE, 2.7, top=0.35)
    edges = np.append(bins.first_day, bins.last_day.max() + 1)
    panels = {
        "censored": ("Censored: observation ends early", VERMILION),
        "uncensored": ("Uncensored: observed to the end", BLUE),
    }
    both = figure.subplots(1, 2, sharey=True, gridspec_kw={"wspace": 0.08})
    for axes, (column, (title, colour)) in zip(both, panels.items(), strict=True):
        axes.stairs(bins[column].clip(lower=0), edges, fill=True, color=colour, alpha=0.75)
        axes.set_title(title, size=9.5)
        axes.set(xlim=(0, edges[-1]), xlabel="Days from the event to the end of observation")
        axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
        axes.grid(axis="y")
    both[0].set_ylabel("Cases")
    return figure


def _time_trend_plot(months: pd.DataFrame) -> Figure:
    figure = figures.canvas(figures.WIDE, 2.9)
    axes = figure.add_subplot()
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
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes.grid(axis="y")
    figures.legend(figure, key)
    return figure


SCCS = DesignView(
    partial="designs/sccs.html",
    people="cases with time at risk / with other time",
    events="in the time at risk / in the other time",
    methods=self_controlled.case_series,
    checks=self_controlled.case_series_checks,
    details=CaseSeries,
    measure=lambda settings: "rate ratio",
    gauges={
        "pre_exposure": RangeGauge(
            "rate ratio before exposure",
            "A high ratio means that the event prompts the exposure, and a low one that it delays "
            "or prevents it. The design assumes neither.",
            passes="interval reaches",
        ),
        "end_of_observation": RangeGauge(
            "rate ratio in the last days",
            "A high ratio means that the event ends observation, as a fatal one does. "
            "Setting event_dependent_observation corrects for that.",
            passes="interval reaches",
        ),
        "time_trend": Gauge(
            "observed against expected",
            "If the outcome and the exposure both change over time, one passes for the cause of "
            "the other. Splines for season and calendar time allow for smooth changes.",
        ),
        "rare_outcome": Gauge(
            "share of people with it",
            "The first events of a common outcome crowd into the start of observation.",
            passes="at most",
            is_share=True,
        ),
    }
    | COMMON_GAUGES,
)
