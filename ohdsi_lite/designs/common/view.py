"""The report's part for the self-controlled cohort, case-control and case-crossover designs."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from ohdsi_lite.designs.common import case_methods_text as case_designs
from ohdsi_lite.designs.common import self_controlled_methods_text as self_controlled
from ohdsi_lite.designs.common.range_gauge import RangeGauge
from ohdsi_lite.designs.view import COMMON_GAUGES, DesignView, Gauge
from ohdsi_lite.report import figures
from ohdsi_lite.report.figures import BLUE, GREY, VERMILION, Plot, mark
from ohdsi_lite.report.lookup import Lookup

_DAYS_IN_1000_YEARS = 365_250
# A step with less of the largest step's person-time is mostly noise, and would set the scale.
_LEAST_TIME = 0.05


class Timing:
    """When events and exposure fall relative to each other, in one analysis of one target."""

    def __init__(self, rows: Lookup, analysis: str, exposure_id: str) -> None:
        self._rows, self._keys = rows, {"analysis": analysis, "exposure_id": exposure_id}

    def _table(self, name: str, question_id: str) -> pd.DataFrame:
        return self._rows(name, **self._keys, question_id=question_id)

    def attrition(self, question_id: str) -> list[Any]:
        return list(self._table("attrition", question_id).sort_values("step").itertuples())

    def rate_plot(self, question_id: str, overridden: bool) -> Plot | None:
        columns = ["first_day", "last_day", "events", "days"]
        before, after = (
            self._table(f"rate_{side}_exposure", question_id)[columns].astype(float)
            for side in ("before", "after")
        )
        return Plot(_rate_plot, before, after, overridden) if before.days.any() else None

    def exposure_plot(self, question_id: str, overridden: bool) -> Plot | None:
        columns = ["day", "observed", "exposed"]
        controls, cases = (
            self._table(f"{group}_exposure", question_id)[columns].astype(float)
            for group in ("control", "case")
        )
        anyone = controls.observed.any() or cases.observed.any()
        return Plot(_exposure_plot, controls, cases, overridden) if anyone else None


def _rate_plot(before: pd.DataFrame, after: pd.DataFrame, overridden: bool) -> Figure:
    figure = figures.canvas(figures.WIDE, 2.9)
    axes, key = figure.add_subplot(), []
    for steps, name, colour in ((before, "Before exposure", BLUE), (after, "At risk", VERMILION)):
        if steps.days.any():
            steps = steps.sort_values("first_day")
            shown = (steps.days >= _LEAST_TIME * steps.days.max()) & (steps.events >= 0)
            rate = _DAYS_IN_1000_YEARS * steps.events / steps.days.where(shown)
            edges = np.append(steps.first_day, steps.last_day.max() + 1)
            axes.stairs(rate, edges, fill=True, color=colour, alpha=0.7)
            key.append((mark(colour, "s"), name))
    axes.axvline(0, color=GREY, linewidth=1)
    axes.set(xlim=(before.first_day.min(), -before.first_day.min()), xticks=range(-360, 361, 90))
    axes.set(xlabel="Days from the start of exposure", ylabel="Events per 1,000 person-years")
    return _finish(figure, key, overridden)


def _exposure_plot(controls: pd.DataFrame, cases: pd.DataFrame, overridden: bool) -> Figure:
    figure = figures.canvas(figures.WIDE, 2.9)
    axes, key = figure.add_subplot(), []
    groups = ((cases, "Cases", VERMILION, "-"), (controls, "Matched controls", BLUE, "--"))
    for days, name, colour, line in groups:
        days = days[(days.observed > 0) & (days.exposed >= 0)].sort_values("day")
        if len(days):
            axes.plot(days.day, 100 * days.exposed / days.observed, line, color=colour)
            key.append((mark(colour, line=line), name))
    axes.set(xlim=(-360, 0), xticks=range(-360, 1, 30))
    axes.set(xlabel="Days from the case's outcome", ylabel="Exposed (%)")
    return _finish(figure, key, overridden)


def _finish(figure: Figure, key: list[Any], overridden: bool) -> Figure:
    axes = figure.axes[0]
    if overridden:
        axes.text(
            0.02, 0.94, "Does not pass its diagnostics", weight="bold", transform=axes.transAxes
        )
    axes.set_ylim(0, 1.15 * axes.get_ylim()[1])
    axes.locator_params(axis="y", nbins=4)
    axes.grid(axis="y")
    if key:
        figures.legend(figure, key)
    return figure


SELF_CONTROLLED_COHORT = DesignView(
    partial="designs/self_controlled_cohort.html",
    people="the same users twice",
    events="in the time at risk / in the unexposed time",
    methods=self_controlled.cohort,
    checks=self_controlled.cohort_checks,
    details=Timing,
    measure=lambda settings: "rate ratio",
    gauges={
        "pre_exposure": RangeGauge(
            "rate ratio before exposure",
            "A high ratio means that the event prompts the exposure, and a low one that it delays "
            "or prevents it. Leave those days out with gap_days in unexposed_time.",
        ),
        "time_trend": RangeGauge(
            "rate ratio in non-users",
            "The exposed window always comes later, so any trend with age, season or calendar "
            "time passes for an effect. Shorter windows lessen it.",
        ),
        "end_of_observation": RangeGauge(
            "rate ratio in the last days",
            "A high ratio means that the event ends observation, as a fatal one does. Users lived "
            "to be exposed, so such events are missing from their unexposed time.",
        ),
        "rare_outcome": Gauge(
            "share of people with it",
            "People who have had a first event cannot have another, so the rate of a common "
            "outcome seems to fall in the later window.",
            passes="at most",
            is_share=True,
        ),
    }
    | COMMON_GAUGES,
)

CASE_CONTROL = DesignView(
    partial="designs/case_control.html",
    people="cases / controls",
    events="exposed / unexposed cases",
    methods=case_designs.case_control,
    checks=case_designs.case_control_checks,
    details=Timing,
    measure=lambda settings: "odds ratio",
    gauges={
        "case_balance": RangeGauge(
            "odds ratio of past use",
            "Past users share the reasons for treatment but not its effect. A ratio away from 1 "
            "points to confounding by indication, or to an effect that outlasts the time at risk.",
        )
    }
    | COMMON_GAUGES,
)

CASE_CROSSOVER = DesignView(
    partial="designs/case_crossover.html",
    people="cases / controls (the cases again, without a time control)",
    events="cases exposed only on the day of the outcome / only on the control day",
    methods=case_designs.case_crossover,
    checks=case_designs.case_crossover_checks,
    details=Timing,
    measure=lambda settings: "odds ratio",
    gauges={
        "exposure_trend": RangeGauge(
            "odds ratio from the trend",
            "The control day always comes earlier, so growing use passes for harm. Setting "
            "time_control divides the trend out, but only if the controls share it with the cases.",
        )
    }
    | COMMON_GAUGES,
)
