"""One analysis of one target, and the case series of each outcome."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from ohdsi_lite.controls.positive import TimeAtRisk
from ohdsi_lite.core import Diagnostic, Estimate, Exposure, Flags, Floats
from ohdsi_lite.designs.common.checks import exact_ends, numbered, power_check, rarity_check
from ohdsi_lite.designs.common.observed_time import ExposedTime, needs_of_eras
from ohdsi_lite.designs.contract import DiagnosticResults, Effect, power_diagnostic
from ohdsi_lite.designs.inputs import Needs, StudyData
from ohdsi_lite.designs.sccs import diagnostics
from ohdsi_lite.designs.sccs.intervals import (
    Intervals,
    Pieces,
    Term,
    TermRole,
    last_days,
    window_terms,
)
from ohdsi_lite.designs.sccs.other_drugs import OtherDrugs
from ohdsi_lite.designs.sccs.population import SeriesPopulation
from ohdsi_lite.designs.sccs.settings import SccsSettings
from ohdsi_lite.designs.settings import DiagnosticThresholds
from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.stats.events import Events, count_people
from ohdsi_lite.stats.factor_lasso import ShrunkenTerms
from ohdsi_lite.stats.factor_poisson import Factor, FactorFit
from ohdsi_lite.stats.observation_end import EndModel, fit_end_model
from ohdsi_lite.stats.ratios import Informative
from ohdsi_lite.stats.risk_sets import sum_by
from ohdsi_lite.store.tables import Record, Rows


class Series:
    def __init__(self, data: StudyData, settings: SccsSettings, exposure: Exposure) -> None:
        self._settings, self._limits = settings, data.limits
        self._population = SeriesPopulation(data, settings, exposure)
        entries = data.entries(exposure.target)
        self._terms = window_terms(self._population.spans, entries, settings)
        windows = self._terms[0].pieces.extents(len(entries))
        self._exposed = ExposedTime(entries.person.to_numpy(), *windows)
        self._others = OtherDrugs(data, exposure) if settings.other_exposures else None

    @classmethod
    def needs(cls, data: StudyData, settings: SccsSettings, exposure: Exposure) -> Needs:
        return needs_of_eras(data, exposure, other_drugs=settings.other_exposures)

    def diagnose(self, *, detailed: bool) -> DiagnosticResults:
        # Who is a case depends on the outcome, and so does every diagnostic.
        return DiagnosticResults()

    def sample(self, outcome: Events) -> "CaseSample":
        return CaseSample(
            self._population, self._terms, self._others, outcome, self._settings, self._limits
        )

    def time_at_risk(self, outcome: Events) -> TimeAtRisk:
        first_only = self._settings.first_outcome_only
        return self._exposed.time_at_risk(outcome, first_outcome_only=first_only)


NO_CASES = "There is no event in the time under study; see the attrition."
NO_CONTRAST = "No case has both time at risk and other time."
NO_SPLINES = " The splines are left out of the model: there are too few events to fit them."
# With fewer, splines follow single events, and the interval is too short or cannot be found.
EVENTS_A_SPLINE_TERM = 5
# From so many cases without exposure, it is quicker to sum them than to cut them into intervals.
SUMMED_FROM = 300


class CaseSample:
    def __init__(
        self,
        population: SeriesPopulation,
        terms: Sequence[Term],
        others: OtherDrugs | None,
        outcome: Events,
        settings: SccsSettings,
        limits: DiagnosticThresholds,
    ) -> None:
        self._population, self._others, self._outcome = population, others, outcome
        self._settings, self._limits = settings, limits
        exposed = np.zeros(len(population.spans), bool)
        for term in terms:
            if term.role is not TermRole.END:
                exposed[term.pieces.span] = True
        self._all = self._cases = population.cases(outcome, exposed)
        # One case always keeps its intervals, so that no model is without rows.
        self._summed = ~exposed[self._all.span] & (np.arange(self._all.span.size) > 0)
        if settings.sums_unexposed and np.count_nonzero(self._summed) >= SUMMED_FROM:
            self._cases = self._all.summing(self._summed, last_days(settings))
        else:
            self._summed[:] = False
        self._terms = [replace(t, pieces=t.pieces.within(self._cases.span)) for t in terms]
        self._modelled = [term for term in self._terms if term.modelled]

    def diagnose(self, *, detailed: bool) -> DiagnosticResults:
        """Cases are events, so they are counted with the effect, unless there can be none."""
        if not (self._cases.span.size and (self._sides[0] & self._sides[1]).any()):
            return DiagnosticResults(
                [power_diagnostic(math.inf, 0, self._limits)],
                self._subjects(),
                {"sccs_attrition": self._attrition()} if detailed else {},
                NO_CONTRAST if self._cases.span.size else NO_CASES,
            )
        checks = [
            *self._window_checks(),
            self._time_trend(),
            *self._rarity(),
            power_check(self._informative, self._limits),
        ]
        tables = {"sccs_time_to_end": self._time_to_end(thin=True)} if detailed else {}
        return DiagnosticResults(checks, tables=tables)

    def estimate(self, *, detailed: bool) -> Effect:
        rows, terms, at_risk = self._intervals, self._modelled, self._at_risk
        measures = {
            "outcomes": rows.events,
            "informative": rows.events * (self._sides[0] & self._sides[1])[rows.case],
            "days": rows.days,
        }
        counts = self._subjects() | {
            f"{arm}_{measure}": int(values[inside].sum())
            for arm, inside in (("target", at_risk), ("comparator", ~at_risk))
            for measure, values in measures.items()
        }
        if summed := self._cases.summed:
            counts["comparator_outcomes"] += int(summed.events.sum())
            counts["comparator_days"] += int(summed.days.sum())
        tables: dict[str, Rows] = {}
        if detailed:
            tables["sccs_attrition"] = self._attrition()
            tables["sccs_time_to_end"] = self._time_to_end(thin=False)
            tables["sccs_time_trend"] = self._time[1].table()
        try:
            fit = self._fit([term.pieces for term in terms])
            estimate = fit.estimate(0, with_profile=True)
            estimate = self._informative.widened(estimate, counts["target_informative"])
            if detailed:
                others = (fit.estimate(n, with_profile=False) for n in range(1, len(terms)))
                pairs = enumerate(zip(terms, [estimate, *others], strict=True), 1)
                tables["sccs_window"] = [self._window_row(n, *pair) for n, pair in pairs]
        except NotEstimableError as why:
            estimate = Estimate(reason=str(why))
        return Effect(estimate, counts, tables)

    @cached_property
    def _at_risk(self) -> Flags:
        return self._intervals.inside(self._terms[0].pieces)

    @cached_property
    def _sides(self) -> list[Flags]:
        """Which cases have time at risk, and which have other time."""
        if not self._cases.span.size:
            return [np.zeros(0, bool)] * 2
        return [sum_by(self._intervals.case, s * 1) > 0 for s in (self._at_risk, ~self._at_risk)]

    def _subjects(self) -> dict[str, int]:
        exposed, unexposed = self._people(self._sides[0]), self._people(self._sides[1], summed=True)
        return {"target_subjects": exposed, "comparator_subjects": unexposed}

    def _attrition(self) -> list[Record]:
        return numbered(self._population.attrition(self._outcome, self._all))

    def _time_to_end(self, *, thin: bool) -> Rows:
        censored = self._population.ends(self._all).censored
        return diagnostics.time_to_end(self._all, censored, thin=thin)

    @cached_property
    def _informative(self) -> Informative:
        """Under the model without an effect. Windows and splines take some of the information."""
        rows, (splines, monthly) = self._intervals, self._time
        windows = rows.window_factor([term.pieces for term in self._modelled])
        model = rows.model([windows, *splines])
        case = self._cases.event_case
        case = case[(self._sides[0] & self._sides[1])[case]]

        def chances(coefficients: Floats) -> Floats:
            expected = model.expected(coefficients)
            share = sum_by(rows.case, expected * self._at_risk) / sum_by(rows.case, expected)
            return share[case].clip(1e-9, 1 - 1e-9)

        # What the other terms take is a matter of timing, which a steady rate shows without noise.
        level = np.zeros(model.term_count)
        steady = chances(level)
        added = model.variance(0, level) - 1 / float(steady @ (1 - steady))
        null = np.append(level[: len(self._modelled)], monthly.coefficients)
        return Informative(chances(null), max(added, 0.0))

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
        wanted = self._settings.splines if self._time[0] else []
        return rows.time_factors(wanted, self._settings.spline_knots)

    @cached_property
    def _intervals(self) -> Intervals:
        return self._split([term.pieces for term in self._terms])

    @cached_property
    def _time(self) -> tuple[list[Factor], diagnostics.MonthlyEvents]:
        """The splines, if there are events enough to fit them, and the months' events."""
        settings, rows = self._settings, self._intervals
        splines = rows.time_factors(settings.splines, settings.spline_knots)
        terms = sum(factor.terms.shape[1] for factor in splines)
        if 0 < EVENTS_A_SPLINE_TERM * terms <= self._all.event_day.size:
            with suppress(NotEstimableError):
                return splines, diagnostics.MonthlyEvents(rows, self._terms, splines)
        if not settings.splines:
            risk = [term.pieces for term in self._terms if term.role is TermRole.RISK]
            rows = Intervals(self._cases, risk, self._end_model, monthly=True)
        return [], diagnostics.MonthlyEvents(rows, self._terms, [])

    def _fit(self, windows: Sequence[Pieces]) -> FactorFit:
        rows, adjusting = self._intervals, self._time[0]
        if self._others:
            spans = self._population.spans.iloc[self._cases.span]
            drugs = self._others.choose(spans, windows, self._split, self._splines)
            rows = self._split([*windows, *drugs.eras])
            adjusting = [*self._splines(rows), *drugs.factors(rows)]
        factors = [rows.window_factor(windows), *adjusting]
        if adjusting and self._settings.spline_penalty == "lasso":
            variance = self._settings.spline_variance
            terms = ShrunkenTerms(rows.case, rows.events, rows.size, factors)
            seed = self._population.seed
            factors = terms.at(math.sqrt(2 / variance) if variance else terms.choose_penalty(seed))
        return FactorFit(rows.model(factors))

    def _window_checks(self) -> list[Diagnostic]:
        limits = {
            TermRole.PRE_EXPOSURE: self._settings.max_pre_exposure_ratio,
            TermRole.END: self._settings.max_end_of_observation_ratio,
        }
        try:
            found = diagnostics.probe_estimates(self._intervals, self._terms, self._time[0])
        except NotEstimableError as why:
            return [Diagnostic.not_evaluated(r.value, top, str(why)) for r, top in limits.items()]
        return [
            diagnostics.window_diagnostic(
                role.value, {term.label: e for term, e in found if term.role is role}, limit
            )
            for role, limit in limits.items()
        ]

    def _time_trend(self) -> Diagnostic:
        splines, monthly = self._time
        remark = NO_SPLINES if self._settings.splines and not splines else ""
        return monthly.diagnostic(self._settings.max_time_trend_ratio, remark)

    def _rarity(self) -> list[Diagnostic]:
        """Applies to first events, which is also all that there is of an outcome such as death."""
        recurs = (np.diff(self._outcome.person) == 0).any()
        if recurs and not self._settings.first_outcome_only:
            return []
        count, people = self._population.people_with(self._outcome), self._population.people
        limit = self._settings.max_outcome_prevalence
        return [rarity_check(count, people, limit, "of people have the outcome")]

    def _people(self, chosen: Flags, *, summed: bool = False) -> int:
        """Of the chosen cases, and with `summed` of those too."""
        counted = self._summed & summed
        counted[~self._summed] = chosen
        return count_people(self._population.of("person", self._all.span[counted]))

    def _window_row(self, position: int, term: Term, estimate: Estimate) -> Record:
        rows, inside = self._intervals, self._intervals.inside(term.pieces)
        lower, upper = exact_ends(estimate)
        events, days = int(rows.events[inside].sum()), int(rows.days[inside].sum())
        if (summed := self._cases.summed) and term.pieces.closing:
            events += int(summed.events[summed.months :].sum())
            days += int(summed.days[summed.months :].sum())
        return {
            "position": position,
            "label": term.label,
            "role": term.role.value,
            "subjects": self._people(sum_by(rows.case, inside * 1) > 0, summed=term.pieces.closing),
            "events": events,
            "days": days,
            "rr": math.exp(estimate.log_rr),
            "ci_95_lb": math.exp(lower),
            "ci_95_ub": math.exp(upper),
            "reason": estimate.reason,
        }
