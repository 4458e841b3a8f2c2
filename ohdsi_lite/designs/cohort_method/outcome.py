"""The comparison of one outcome between the adjusted arms."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Protocol

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from ohdsi_lite.core import Diagnostic, Flags, Integers
from ohdsi_lite.designs.cohort_method.adjusting import Adjusted
from ohdsi_lite.designs.cohort_method.population import Population
from ohdsi_lite.designs.cohort_method.settings import CohortMethodSettings
from ohdsi_lite.designs.contract import Diagnosis, Effect, power_diagnostic
from ohdsi_lite.designs.settings import Limits
from ohdsi_lite.stats.events import Events
from ohdsi_lite.stats.outcome_model import Outcomes, estimate_ratio, hazard_ratio_drift
from ohdsi_lite.stats.survival import Arm, risk_difference
from ohdsi_lite.store.tables import Record, Rows

CURVE_POINTS = 61
NO_PRIOR = "No prior outcome"
NO_PRIOR_AT_ENTRY = "No outcome by the first day of exposure (later ones are hidden while blinded)"


class Analysis(Protocol):
    """What the outcomes of a comparison share."""

    population: Population
    settings: CohortMethodSettings
    limits: Limits
    seed: int
    prior_follows_entry: bool

    def select_at_entry(self, outcome: Events) -> "Selection": ...

    def outcome_covariates(self, rows: Integers) -> csr_array: ...


@dataclass(frozen=True)
class Selection:
    """The population's way to the rows that are compared for one outcome."""

    outcome_free: Flags
    eligible: Integers
    # The rows left by each use of the propensity score that drops some.
    steps: Mapping[str, Integers]
    adjusted: Adjusted
    obstacle: str | None
    balance: Callable[[str], Diagnostic]
    subjects: Record


class OutcomeSample:
    def __init__(self, analysis: Analysis, selection: Selection, outcome: Events) -> None:
        self.analysis, self.selection, self._outcome = analysis, selection, outcome
        people, settings, adjusted = analysis.population, analysis.settings, selection.adjusted
        rows, family = adjusted.rows, settings.outcome_model
        person, start, end = people.person[rows], people.risk_start[rows], people.risk_end[rows]
        self.found = found = outcome.within(person, start, end)
        matched_sets = adjusted.sets if settings.adjustment.method == "match" else None
        self.outcomes = Outcomes(
            family,
            adjusted.treated,
            events=found.count if family == "poisson" else np.minimum(found.count, 1),
            days=found.survival_days if family == "cox" else end - start + 1,
            cluster=person if matched_sets is None else matched_sets,
            strata=adjusted.strata,
            weights=adjusted.weights,
        )

    def diagnose(self, *, detailed: bool) -> Diagnosis:
        analysis, shown, prior = self.analysis, self.selection, NO_PRIOR
        if detailed and analysis.prior_follows_entry:
            shown, prior = analysis.select_at_entry(self._outcome), NO_PRIOR_AT_ENTRY
        mdrr, events = self.outcomes.power().detectable_ratio(), self.outcomes.informative_events()
        power = power_diagnostic(mdrr, sum(events), analysis.limits)
        return Diagnosis(
            diagnostics=[self.selection.balance("balance"), power],
            counts=shown.subjects,
            tables={"attrition": self._attrition(shown, prior)} if detailed else {},
            obstacle=self.selection.obstacle,
        )

    def estimate(self, *, detailed: bool) -> Effect:
        analysis, outcomes, covariates = self.analysis, self.outcomes, None
        if analysis.settings.outcome_covariates:
            covariates = analysis.outcome_covariates(self.selection.adjusted.rows)
        counts = {
            f"{arm}_{measure}": int((values * rows).sum())
            for arm, rows in (("target", outcomes.treated), ("comparator", ~outcomes.treated))
            for measure, values in (("outcomes", outcomes.events), ("days", outcomes.days))
        }
        counts["target_informative"], counts["comparator_informative"] = (
            outcomes.informative_events()
        )
        estimate = estimate_ratio(outcomes, covariates, analysis.seed)
        tables: dict[str, Rows] = self._over_time() if detailed else {}
        if detailed and analysis.prior_follows_entry:
            tables["attrition"] = self._attrition(self.selection, NO_PRIOR)
        return Effect(estimate, self.selection.subjects | counts, tables)

    def _attrition(self, selection: Selection, prior: str) -> list[Record]:
        people, settings = self.analysis.population, self.analysis.settings
        left: dict[str, Flags | Integers] = {}
        if settings.remove_prior_outcomes:
            left[prior] = selection.outcome_free
        days = settings.time_at_risk.min_days
        left[f"At least {days:,} day{'s' * (days != 1)} at risk"] = selection.eligible
        left.update(selection.steps)
        steps = [*people.attrition, *(people.head_count(*step) for step in left.items())]
        return [step | {"step": number} for number, step in enumerate(steps, 1)]

    def _over_time(self) -> dict[str, Rows]:
        """Curves are on a grid of days, so that no step marks the day of one person's event."""
        adjusted, settings = self.selection.adjusted, self.analysis.settings
        weights = adjusted.balancing_weights(to_target=True)
        rows = np.arange(weights.size)
        if (sets := adjusted.sets) is not None:
            # A stratum that lacks an arm is left out, as it is from the outcome model.
            shared = np.intersect1d(sets[adjusted.treated], sets[~adjusted.treated])
            rows = rows[np.isin(sets, shared)]
        if not rows.size:
            return {}
        time, event = self.found.survival_days[rows], self.found.count[rows] > 0
        treated, weights, people = adjusted.treated[rows], weights[rows], self.analysis.population
        died = ~event & (people.death_day <= people.risk_end)[adjusted.rows[rows]]
        days = np.unique(np.linspace(0, np.percentile(time, 90), CURVE_POINTS).astype(np.int64))
        arms = {
            name: Arm(time[arm], event[arm], died[arm], weights[arm])
            for name, arm in (("target", treated), ("comparator", ~treated))
        }
        curves = [arm.curve(days).assign(arm=name) for name, arm in arms.items()]
        tables: dict[str, Rows] = {"kaplan_meier": pd.concat(curves, ignore_index=True)}
        target, comparator = arms.values()
        tables["risk_difference"] = [
            {"day": day}
            | {
                f"{'death_' * of_death}{key}": value
                for of_death in (False, True)
                for key, value in risk_difference(
                    target, comparator, day, of_death=of_death
                ).items()
            }
            for day in sorted(set(settings.risk_horizons))
        ]
        if settings.outcome_model == "cox" and (drift := hazard_ratio_drift(self.outcomes)):
            tables["proportional_hazards"] = [asdict(drift)]
        return tables
