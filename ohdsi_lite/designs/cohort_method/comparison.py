"""One analysis of a target against a comparator: all that its outcomes share."""

from functools import lru_cache

import numpy as np
import pandas as pd

from ohdsi_lite.controls.positive import TimeAtRisk
from ohdsi_lite.core import Diagnostic, Exposure, Flags, Floats
from ohdsi_lite.designs.cohort_method.adjusting import (
    Adjusted,
    adjust,
    balance_diagnostic,
    balance_table,
)
from ohdsi_lite.designs.cohort_method.outcome import OutcomeSample, Selection
from ohdsi_lite.designs.cohort_method.population import build_population
from ohdsi_lite.designs.cohort_method.propensity import Overlap, fit_propensity
from ohdsi_lite.designs.cohort_method.settings import CohortMethodSettings
from ohdsi_lite.designs.contract import Diagnosis
from ohdsi_lite.designs.data import Baseline, StudyData
from ohdsi_lite.digest import seed_from
from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.stats.balance import Balance, balance
from ohdsi_lite.stats.events import Events
from ohdsi_lite.store.tables import Rows, Tables


class Comparison:
    def __init__(self, data: StudyData, settings: CohortMethodSettings, exposure: Exposure) -> None:
        self.data, self.settings = data, settings
        self.population = people = build_population(data, settings, exposure)
        self.at_risk = people.days_at_risk >= settings.time_at_risk.min_days
        self.modelled = np.flatnonzero(self.at_risk)
        self.baseline = Baseline(
            data, people.person, people.index_day, self.modelled, settings.covariates, exposure
        )
        self.score = np.full(people.person.size, np.nan)
        self.propensity: Tables | None = None
        self.no_propensity = _empty_arm(people.treated[self.modelled]) or self._fit_score(exposure)
        if self.modelled.size:
            self.baseline.covariates()  # before threads want it
        # A positive control has its parent's people, and so its matched sets and balance.
        self._select = lru_cache(maxsize=8)(self._select_packed)

    def _fit_score(self, exposure: Exposure) -> str | None:
        treated = self.population.treated[self.modelled]
        seed = seed_from(self.data.seed, [arm.identity for arm in exposure.arms])

        def fit() -> Tables:
            self.baseline.covariates()
            with self.data.progress.stage("Fitting the propensity model"):
                return fit_propensity(self.baseline, treated, seed)

        try:
            inputs = (self.baseline.key, treated, seed)
            self.propensity = self.data.cache.step("propensity models", inputs, fit)
        except NotEstimableError as reason:
            return str(reason)
        self.score[self.modelled] = self.propensity["rows"].score
        return None

    def diagnose(self, *, detailed: bool) -> Diagnosis:
        limits, shared = self.data.limits, self.select(np.ones_like(self.at_risk))
        tables: dict[str, Rows] = {"notice": [{"message": m} for m in self._notices(shared)]}
        if self.propensity is None:
            why = str(self.no_propensity)
            equipoise = Diagnostic.not_evaluated("equipoise", limits.min_equipoise, why)
        else:
            overlap = Overlap(self.score[self.modelled], self.population.treated[self.modelled])
            equipoise = overlap.diagnostic(limits)
            tables["propensity_summary"] = self.propensity["summary"].assign(**overlap.summary())
            if detailed:
                tables["propensity_model"] = self.propensity["model"]
                tables["preference_score"] = overlap.densities()
                tables["propensity_score"] = self._scores(shared.adjusted)
        if detailed and shared.obstacle is None:
            tables["covariate_balance"] = self._balance_table(shared.adjusted)
            tables["follow_up"] = self._follow_up(shared.adjusted)
        return Diagnosis([equipoise, shared.balance("shared_balance")], tables=tables)

    def sample(self, outcome: Events) -> OutcomeSample:
        selection = self.select(self._outcome_free(outcome))
        return OutcomeSample(self.population, selection, outcome, self.settings, self.data.limits)

    def time_at_risk(self, outcome: Events) -> TimeAtRisk:
        people, rows = self.population, self.modelled
        return TimeAtRisk(
            person=people.person[rows],
            start_day=people.risk_start[rows],
            end_day=people.risk_end[rows],
            included=self._outcome_free(outcome)[rows],
            exposed=people.treated[rows],
            form="count" if self.settings.outcome_model == "poisson" else "survival",
            covariates_key=self.baseline.key,
            covariates=self.baseline.design,
        )

    def _outcome_free(self, outcome: Events) -> Flags:
        if not self.settings.remove_prior_outcomes:
            return np.ones_like(self.at_risk)
        return ~self.population.has_prior(outcome, self.settings.prior_outcome_days)

    def select(self, outcome_free: Flags) -> Selection:
        return self._select(np.packbits(outcome_free).tobytes())

    def _select_packed(self, packed: bytes) -> Selection:
        """As in HADES, people are matched or stratified again for each outcome."""
        bits = np.unpackbits(np.frombuffer(packed, np.uint8), count=self.at_risk.size)
        outcome_free = bits.astype(bool)
        rows = np.flatnonzero(outcome_free & self.at_risk)
        treated, adjustment = self.population.treated[rows], self.settings.adjustment
        obstacle = _empty_arm(treated)
        if adjustment.method != "none":
            obstacle = obstacle or self.no_propensity
        if obstacle:
            adjusted = Adjusted(rows, treated)
        else:
            adjusted = adjust(rows, treated, self.score[rows], adjustment)
            if not adjusted.rows.size:
                obstacle = "Nobody has a match within the caliper."

        @lru_cache
        def judge_balance(name: str) -> Diagnostic:
            if obstacle:
                return Diagnostic.not_evaluated(name, self.data.limits.max_sdm, obstacle)
            names = self.baseline.covariates().reference.covariate_name
            return balance_diagnostic(name, self._balance(adjusted), names, self.data.limits)

        return Selection(outcome_free, rows, adjusted, obstacle, judge_balance)

    def _balance(self, adjusted: Adjusted) -> Balance:
        weights: Floats = np.zeros(self.at_risk.size)
        weights[adjusted.rows] = adjusted.weights()
        return balance(self.baseline.covariates().matrix, self.population.treated, weights)

    def _balance_table(self, adjusted: Adjusted) -> pd.DataFrame:
        everyone = Adjusted(np.arange(self.at_risk.size), self.population.treated)
        reference = self.baseline.covariates().reference
        return balance_table(reference, self._balance(everyone), self._balance(adjusted))

    def _follow_up(self, adjusted: Adjusted) -> Rows:
        days = self.population.days_at_risk[adjusted.rows]
        return [
            {"arm": arm} | {f"p{p}": np.percentile(days[rows], p) for p in (10, 25, 50, 75, 90)}
            for arm, rows in (("target", adjusted.treated), ("comparator", ~adjusted.treated))
        ]

    def _scores(self, adjusted: Adjusted) -> pd.DataFrame:
        people = self.population
        table = pd.DataFrame(
            {
                "subject_id": self.data.person_ids[people.person],
                "index_date": people.index_day.astype("datetime64[D]"),
                "treated": people.treated,
                "score": self.score,
            }
        )
        if adjusted.sets is not None:
            table["stratum"] = pd.Series(adjusted.sets, index=adjusted.rows)
        return table[self.at_risk]

    def _notices(self, shared: Selection) -> list[str]:
        adjustment, sets = self.settings.adjustment, shared.adjusted.sets
        notices = [problem] if (problem := shared.obstacle or self.no_propensity) else []
        if adjustment.method == "stratify" and sets is not None:
            found = np.unique(sets).size
            if found < adjustment.strata:
                notices.append(f"Tied scores leave {found} of the {adjustment.strata} strata.")
        return notices


def _empty_arm(treated: Flags) -> str | None:
    arms = [arm for arm, rows in (("target", treated), ("comparator", ~treated)) if not rows.any()]
    return f"Nobody is left in the {' or the '.join(arms)}; see the attrition." if arms else None
