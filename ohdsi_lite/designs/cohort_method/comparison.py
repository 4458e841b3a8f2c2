"""One analysis of a target against a comparator: all that its outcomes share."""

from functools import lru_cache
from typing import Literal

import numpy as np
import pandas as pd
from scipy.sparse import csr_array, diags_array

from ohdsi_lite.controls.positive import TimeAtRisk
from ohdsi_lite.core import Diagnostic, Exposure, Flags, Integers
from ohdsi_lite.designs.cohort_method.adjusting import Adjusted, Adjuster
from ohdsi_lite.designs.cohort_method.balance import (
    Likeness,
    balance_diagnostic,
    generalizability_diagnostic,
)
from ohdsi_lite.designs.cohort_method.outcome import OutcomeSample, Selection
from ohdsi_lite.designs.cohort_method.population import build_population
from ohdsi_lite.designs.cohort_method.propensity import Overlap, fit_propensity
from ohdsi_lite.designs.cohort_method.settings import CohortMethodSettings
from ohdsi_lite.designs.contract import Diagnosis
from ohdsi_lite.designs.inputs import Baseline, StudyData
from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.io.digest import seed_from
from ohdsi_lite.stats.events import Events
from ohdsi_lite.store.tables import Rows, Tables

_INJECTED_FORMS: dict[str, Literal["survival", "count", "odds"]] = {
    "cox": "survival",
    "poisson": "count",
    "logistic": "odds",
}


class Comparison:
    def __init__(self, data: StudyData, settings: CohortMethodSettings, exposure: Exposure) -> None:
        self.data, self.settings, self.limits = data, settings, data.limits
        self.seed = seed_from(data.seed, [arm.identity for arm in exposure.arms])
        self.population = people = build_population(data, settings, exposure)
        self.at_risk = people.days_at_risk >= settings.time_at_risk.min_days
        self.modelled = np.flatnonzero(self.at_risk)
        self._windows = (
            people.person[self.modelled],
            people.risk_start[self.modelled],
            people.risk_end[self.modelled],
        )
        self._before = people.time_before(settings)
        # Under a lag, or with repeated entries, a prior outcome can be an effect of the exposure.
        self.prior_follows_entry = settings.remove_prior_outcomes and bool(
            (self._before[2] > people.first_index_day).any()
        )
        self.baseline = Baseline(
            data, people.person, people.index_day, self.modelled, settings.covariates, exposure
        )
        self.score = np.full(people.person.size, np.nan)
        self.propensity: Tables | None = None
        treated = people.treated[self.modelled]
        self.no_propensity = _empty_arm(treated) or self._fit_score(treated)
        share = np.count_nonzero(treated) / max(treated.size, 1)
        self._adjuster = Adjuster(settings, people.treated, self.score, share)
        if self.modelled.size:
            self.baseline.covariates()  # before threads want it
        # A positive control has its parent's people, and so its matched sets and balance.
        self._select = lru_cache(maxsize=8)(self._select_packed)

    def _fit_score(self, treated: Flags) -> str | None:
        def fit() -> Tables:
            self.baseline.covariates()
            with self.data.progress.stage("Fitting the propensity model"):
                return fit_propensity(self.baseline, treated, self.seed)

        try:
            inputs = (self.baseline.key, treated, self.seed)
            self.propensity = self.data.cache.step("propensity models", inputs, fit)
        except NotEstimableError as reason:
            return str(reason)
        self.score[self.modelled] = self.propensity["rows"].score
        return None

    def diagnose(self, *, detailed: bool) -> Diagnosis:
        limits, shared = self.limits, self.select(np.ones_like(self.at_risk))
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
        diagnostics, limit = (
            [equipoise, shared.balance("shared_balance")],
            limits.max_generalizability_sdm,
        )
        most_changed = None
        if shared.obstacle is None and (detailed or limit):
            likeness = self._likeness(shared.adjusted)
            most_changed = likeness.generalizability(of_target=self.settings.speaks_for_target)
            if detailed:
                tables["covariate_balance"] = likeness.balance_table()
                tables["generalizability"] = most_changed
                tables["follow_up"] = self._follow_up(shared.adjusted)
                tables["weight_summary"] = _weight_summary(shared.adjusted)
        if limit:
            diagnostics.append(generalizability_diagnostic(most_changed, limit))
        return Diagnosis(diagnostics, tables=tables)

    def sample(self, outcome: Events) -> OutcomeSample:
        selection = self.select(self._outcome_free(outcome))
        return OutcomeSample(self, selection, outcome)

    def outcome_covariates(self, rows: Integers) -> csr_array:
        """The covariates of some rows, tidied and scaled as for the propensity model."""

        def by_row() -> csr_array:
            tidied, matrix = self.baseline.tidied(), self.baseline.covariates().matrix
            scale = diags_array(1 / tidied.scale, dtype=np.float32)
            return (matrix[:, tidied.columns] @ scale).tocsr()

        return self.data.remember("covariates by row", self.baseline.key, by_row)[rows]

    def time_at_risk(self, outcome: Events) -> TimeAtRisk:
        people, rows, outcome_free = self.population, self.modelled, self._outcome_free(outcome)
        compared = np.zeros_like(self.at_risk)
        compared[self.select(outcome_free).adjusted.rows] = True
        return TimeAtRisk(
            *self._windows,
            included=outcome_free[rows],
            exposed=(people.treated & compared)[rows],
            form=_INJECTED_FORMS[self.settings.outcome_model],
            covariates_key=self.baseline.key,
            covariates=self.baseline.design,
        )

    def _outcome_free(self, outcome: Events) -> Flags:
        if not self.settings.remove_prior_outcomes:
            return np.ones_like(self.at_risk)
        return outcome.within(*self._before).count == 0

    def select_at_entry(self, outcome: Events) -> Selection:
        """Who would be compared if no event after a person's first day 0 had been seen."""
        person, first, last = self._before
        last = np.minimum(last, self.population.first_index_day)
        return self.select(outcome.within(person, first, last).count == 0)

    def select(self, outcome_free: Flags) -> Selection:
        return self._select(np.packbits(outcome_free).tobytes())

    def _select_packed(self, packed: bytes) -> Selection:
        """As in HADES, people are trimmed, and matched or stratified, again for each outcome."""
        bits = np.unpackbits(np.frombuffer(packed, np.uint8), count=self.at_risk.size)
        outcome_free, treated = bits.astype(bool), self.population.treated
        eligible: Integers = np.flatnonzero(outcome_free & self.at_risk)
        rows = eligible
        steps: dict[str, Integers] = {}
        obstacle = _empty_arm(treated[rows])
        if obstacle and not _empty_arm(treated[outcome_free]):
            obstacle += (
                " They have too few days at risk. If eras last a day, end time_at_risk after a "
                "fixed number of days."
            )
        if self.settings.uses_score:
            obstacle = obstacle or self.no_propensity
        if self.settings.trimming and not obstacle:
            rows = steps["After trimming"] = self._adjuster.trim(rows)
            obstacle = _empty_arm(treated[rows])
        adjusted = Adjusted(rows, treated[rows]) if obstacle else self._adjuster.adjust(rows)
        if self.settings.adjustment.method == "match" and not obstacle:
            steps["Matched"] = adjusted.rows
            obstacle = None if adjusted.rows.size else "Nobody has a match within the caliper."

        @lru_cache
        def judge_balance(name: str) -> Diagnostic:
            if obstacle:
                return Diagnostic.not_evaluated(name, self.limits.max_sdm, obstacle)
            likeness = self._likeness(adjusted)
            names = likeness.covariates.reference.covariate_name
            return balance_diagnostic(name, likeness.balance(), names, self.limits)

        left = self.population.head_count("", adjusted.rows)
        subjects = {key: left[key] for key in ("target_subjects", "comparator_subjects")}
        return Selection(outcome_free, eligible, steps, adjusted, obstacle, judge_balance, subjects)

    def _likeness(self, adjusted: Adjusted) -> Likeness:
        return Likeness(self.baseline.covariates(), self.population.treated, adjusted)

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


def _weight_summary(adjusted: Adjusted) -> Rows:
    if adjusted.weights is None:
        return []
    sizes = adjusted.effective_sizes()
    shares = np.divide(sizes, [adjusted.treated.sum(), (~adjusted.treated).sum()]).round(9)
    return [{"target_effective_share": shares[0], "comparator_effective_share": shares[1]}]


def _empty_arm(treated: Flags) -> str | None:
    arms = [arm for arm, rows in (("target", treated), ("comparator", ~treated)) if not rows.any()]
    return f"Nobody is left in the {' or the '.join(arms)}; see the attrition." if arms else None
