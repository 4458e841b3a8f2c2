"""The comparison of one outcome between the adjusted arms."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ohdsi_lite.core import Diagnostic, Flags, Integers
from ohdsi_lite.designs.cohort_method.adjusting import Adjusted
from ohdsi_lite.designs.cohort_method.population import Population
from ohdsi_lite.designs.cohort_method.settings import CohortMethodSettings
from ohdsi_lite.designs.contract import Diagnosis, Effect, power_diagnostic
from ohdsi_lite.designs.settings import Limits
from ohdsi_lite.stats.events import Events
from ohdsi_lite.stats.power import minimum_detectable_ratio
from ohdsi_lite.stats.risk_sets import cox_sets, grouped_sets
from ohdsi_lite.stats.survival import kaplan_meier
from ohdsi_lite.store.tables import Record

CURVE_POINTS = 61


@dataclass(frozen=True)
class Selection:
    """The population's way to the rows that are compared for one outcome."""

    outcome_free: Flags
    eligible: Integers
    adjusted: Adjusted
    obstacle: str | None
    balance: Callable[[str], Diagnostic]


class OutcomeSample:
    def __init__(
        self,
        population: Population,
        selection: Selection,
        outcome: Events,
        settings: CohortMethodSettings,
        limits: Limits,
    ) -> None:
        self.population, self.selection = population, selection
        self.settings, self.limits = settings, limits
        rows = selection.adjusted.rows
        start, end = population.risk_start[rows], population.risk_end[rows]
        self.found = outcome.within(population.person[rows], start, end)
        if settings.outcome_model == "poisson":
            self.events, self.days = self.found.count, end - start + 1
        else:
            self.events, self.days = np.minimum(self.found.count, 1), self.found.survival_days

    def diagnose(self, *, detailed: bool) -> Diagnosis:
        adjusted, events = self.selection.adjusted, int(self.events.sum())
        share = np.count_nonzero(adjusted.treated) / max(adjusted.rows.size, 1)
        power = power_diagnostic(minimum_detectable_ratio(events, share), events, self.limits)
        last = self.population.head_count("", adjusted.rows)
        return Diagnosis(
            diagnostics=[self.selection.balance("balance"), power],
            counts={key: last[key] for key in ("target_subjects", "comparator_subjects")},
            tables={"attrition": self._attrition()} if detailed else {},
            obstacle=self.selection.obstacle,
        )

    def estimate(self, *, detailed: bool) -> Effect:
        adjusted = self.selection.adjusted
        treated, strata = adjusted.treated, adjusted.strata
        if self.settings.outcome_model == "cox":
            sets = cox_sets(self.days, self.events > 0, treated, strata)
        else:
            strata = np.zeros(treated.size, np.int64) if strata is None else strata
            sets = grouped_sets(strata, treated, self.events, self.days.astype(np.float64))
        counts = {
            f"{arm}_{measure}": int(values[rows].sum())
            for arm, rows in (("target", treated), ("comparator", ~treated))
            for measure, values in (("outcomes", self.events), ("days", self.days))
        }
        return Effect(sets.estimate(), counts, {"kaplan_meier": self._curves()} if detailed else {})

    def _attrition(self) -> list[Record]:
        people, selection, settings = self.population, self.selection, self.settings
        steps = list(people.attrition)
        if settings.remove_prior_outcomes:
            steps.append(people.head_count("No prior outcome", selection.outcome_free))
        days = settings.time_at_risk.min_days
        enough = f"At least {days:,} day{'s' * (days != 1)} at risk"
        steps.append(people.head_count(enough, selection.eligible))
        if settings.adjustment.method == "match" and selection.adjusted.sets is not None:
            steps.append(people.head_count("Matched", selection.adjusted.rows))
        return [step | {"step": number} for number, step in enumerate(steps, 1)]

    def _curves(self) -> pd.DataFrame:
        """On a grid of days, so that no step marks the day of one person's event."""
        adjusted = self.selection.adjusted
        time, event = self.found.survival_days, self.found.count > 0
        weights = adjusted.weights(to_target=True)
        days = np.unique(np.linspace(0, np.percentile(time, 90), CURVE_POINTS).astype(np.int64))
        arms = {"target": adjusted.treated, "comparator": ~adjusted.treated & (weights > 0)}
        curves = [
            kaplan_meier(time[rows], event[rows], weights[rows], days).assign(arm=arm)
            for arm, rows in arms.items()
            if rows.any()
        ]
        return pd.concat(curves, ignore_index=True)
