"""The case series of one outcome."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from ohdsi_lite.core import Check, Diagnostic, Estimate, Flags
from ohdsi_lite.designs.contract import Diagnosis, Effect, power_diagnostic
from ohdsi_lite.designs.sccs import diagnostics
from ohdsi_lite.designs.sccs.intervals import Intervals
from ohdsi_lite.designs.sccs.other_drugs import OtherDrugs
from ohdsi_lite.designs.sccs.population import Population
from ohdsi_lite.designs.sccs.settings import SccsSettings
from ohdsi_lite.designs.sccs.windows import Pieces, Role, Term
from ohdsi_lite.designs.settings import Limits
from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.stats.case_series import case_series_mdrr
from ohdsi_lite.stats.events import Events
from ohdsi_lite.stats.factor_poisson import Factor, FactorPoisson, Fit
from ohdsi_lite.stats.observation_end import EndModel, fit_end_model
from ohdsi_lite.stats.risk_sets import sum_by
from ohdsi_lite.store.tables import Record, Rows

NO_CASES = "There is no event in the time under study; see the attrition."
NO_CONTRAST = "No case has both time at risk and other time."
WHOSE_EVENTS = "Only cases with both time at risk and other time count."


class CaseSample:
    def __init__(
        self,
        population: Population,
        terms: Sequence[Term],
        others: OtherDrugs | None,
        outcome: Events,
        settings: SccsSettings,
        limits: Limits,
    ) -> None:
        self._population, self._others, self._outcome = population, others, outcome
        self._settings, self._limits = settings, limits
        self._cases = population.cases(outcome)
        self._terms = [replace(t, pieces=t.pieces.within(self._cases.span)) for t in terms]

    def diagnose(self, *, detailed: bool) -> Diagnosis:
        tables: dict[str, Rows] = {}
        if detailed:
            steps = enumerate(self._population.attrition(self._outcome), 1)
            tables["sccs_attrition"] = [step | {"step": number} for number, step in steps]
        if not self._cases.span.size:
            counts = {"target_subjects": 0, "comparator_subjects": 0}
            return Diagnosis(
                [power_diagnostic(math.inf, 0, self._limits)], counts, tables, NO_CASES
            )

        rows, case = self._intervals, self._intervals.case
        at_risk = rows.inside(self._terms[0].pieces)
        days_at_risk, days = sum_by(case, rows.days * at_risk), sum_by(case, rows.days)
        exposed, unexposed = days_at_risk > 0, days_at_risk < days
        both = exposed & unexposed
        events = int(np.count_nonzero(both[self._cases.event_case]))
        mdrr = case_series_mdrr(events, days_at_risk[both].sum() / max(days[both].sum(), 1))
        power = power_diagnostic(mdrr, events, self._limits)
        checks = [*self._window_checks(), self._time_trend(), *self._rarity()]
        if detailed:
            censored = self._population.ends(self._cases).censored
            tables["sccs_time_to_end"] = diagnostics.time_to_end(self._cases, censored)
            if checks[2].status is not Check.NOT_EVALUATED:
                tables["sccs_time_trend"] = self._monthly.table()
        return Diagnosis(
            [*checks, replace(power, detail=f"{power.detail} {WHOSE_EVENTS}")],
            {
                "target_subjects": self._people(exposed),
                "comparator_subjects": self._people(unexposed),
            },
            tables,
            None if both.any() else NO_CONTRAST,
        )

    def estimate(self, *, detailed: bool) -> Effect:
        rows, terms = self._intervals, [term for term in self._terms if term.modelled]
        fit = self._fit([term.pieces for term in terms])
        estimate = fit.estimate(0, with_profile=True)
        at_risk = rows.inside(terms[0].pieces)
        exposed, unexposed = (sum_by(rows.case, side * 1) > 0 for side in (at_risk, ~at_risk))
        measures = {
            "outcomes": rows.events,
            "informative": rows.events * (exposed & unexposed)[rows.case],
            "days": rows.days,
        }
        counts = {
            f"{arm}_{measure}": int(values[inside].sum())
            for arm, inside in (("target", at_risk), ("comparator", ~at_risk))
            for measure, values in measures.items()
        }
        if not detailed:
            return Effect(estimate, counts)
        estimates = [estimate, *(fit.estimate(n, with_profile=False) for n in range(1, len(terms)))]
        windows = [
            self._window_row(n, *each)
            for n, each in enumerate(zip(terms, estimates, strict=True), 1)
        ]
        return Effect(estimate, counts, {"sccs_window": windows})

    @cached_property
    def _end_model(self) -> EndModel | None:
        if not self._settings.event_dependent_observation:
            return None
        cases = self._cases
        days_left = cases.end[cases.event_case] - cases.event_day
        return fit_end_model(self._population.ends(cases), cases.event_case, days_left)

    def _split(self, windows: Sequence[Pieces]) -> Intervals:
        monthly = bool(self._settings.splines)
        return Intervals(self._cases, windows, self._end_model, monthly=monthly)

    def _splines(self, rows: Intervals) -> list[Factor]:
        return rows.time_factors(self._settings.splines, self._settings.spline_knots)

    @cached_property
    def _intervals(self) -> Intervals:
        return self._split([term.pieces for term in self._terms])

    @cached_property
    def _time_factors(self) -> list[Factor]:
        return self._splines(self._intervals)

    @cached_property
    def _monthly(self) -> diagnostics.MonthlyEvents:
        if self._settings.splines:
            return diagnostics.MonthlyEvents(self._intervals, self._time_factors)
        rows = Intervals(self._cases, [], self._end_model, monthly=True)
        return diagnostics.MonthlyEvents(rows, [])

    def _fit(self, windows: Sequence[Pieces]) -> Fit:
        rows, adjusting = self._intervals, self._time_factors
        if self._others:
            spans = self._population.spans.iloc[self._cases.span]
            drugs = self._others.choose(spans, windows, self._split, self._splines)
            rows = self._split([*windows, *drugs.eras])
            adjusting = [*self._splines(rows), *drugs.factors(rows)]
        factors = [rows.window_factor(windows), *adjusting]
        return Fit(FactorPoisson(rows.case, rows.events, rows.size, factors))

    def _window_checks(self) -> list[Diagnostic]:
        limits = {
            Role.PRE_EXPOSURE: self._settings.max_pre_exposure_ratio,
            Role.END: self._settings.max_end_of_observation_ratio,
        }
        try:
            found = diagnostics.probe_estimates(self._intervals, self._terms, self._time_factors)
        except NotEstimableError as why:
            return [Diagnostic.not_evaluated(r.value, top, str(why)) for r, top in limits.items()]
        return [
            diagnostics.window_diagnostic(
                role.value, {term.label: e for term, e in found if term.role is role}, limit
            )
            for role, limit in limits.items()
        ]

    def _time_trend(self) -> Diagnostic:
        limit = self._settings.max_time_trend_ratio
        try:
            return self._monthly.diagnostic(limit)
        except NotEstimableError as why:
            return Diagnostic.not_evaluated("time_trend", limit, str(why))

    def _rarity(self) -> list[Diagnostic]:
        """Applies to first events, which is also all that there is of an outcome such as death."""
        recurs = (np.diff(self._outcome.person) == 0).any()
        if recurs and not self._settings.first_outcome_only:
            return []
        prevalence = self._population.prevalence(self._outcome)
        limit = self._settings.max_outcome_prevalence
        return [diagnostics.rare_outcome_diagnostic(prevalence, limit)]

    def _people(self, chosen: Flags) -> int:
        return np.unique(self._population.of("person", self._cases.span[chosen])).size

    def _window_row(self, position: int, term: Term, estimate: Estimate) -> Record:
        rows, inside = self._intervals, self._intervals.inside(term.pieces)
        return {
            "position": position,
            "label": term.label,
            "role": term.role.value,
            "subjects": self._people(sum_by(rows.case, inside * 1) > 0),
            "events": int(rows.events[inside].sum()),
            "days": int(rows.days[inside].sum()),
            "rr": math.exp(estimate.log_rr),
            "ci_95_lb": math.exp(estimate.log_lb),
            "ci_95_ub": math.exp(estimate.log_ub),
            "reason": estimate.reason,
        }
