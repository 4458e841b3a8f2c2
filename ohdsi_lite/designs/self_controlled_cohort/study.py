"""Comparing users' rate of the outcome in their two windows."""

import numpy as np

from ohdsi_lite.controls.positive import TimeAtRisk
from ohdsi_lite.core import Check, Diagnostic, Estimate, Exposure, Flags
from ohdsi_lite.designs.common.cases import by_exposure
from ohdsi_lite.designs.common.checks import (
    count_people,
    describe_restrictions,
    power_check,
)
from ohdsi_lite.designs.common.observed_time import Eras, ExposedTime, WholeWindows, needs_of_eras
from ohdsi_lite.designs.common.pool import shared_pool
from ohdsi_lite.designs.common.windows import Checks
from ohdsi_lite.designs.contract import DiagnosticResults, Effect
from ohdsi_lite.designs.inputs import Needs, StudyData
from ohdsi_lite.designs.self_controlled_cohort.settings import SelfControlledCohortSettings
from ohdsi_lite.designs.self_controlled_cohort.windows import EraWindows
from ohdsi_lite.io.digest import seed_from
from ohdsi_lite.stats.events import Events, Spans, length
from ohdsi_lite.stats.ratios import (
    Informative,
    Rate,
    among_the_event_free,
    pooling_holds,
    rate_ratio,
)
from ohdsi_lite.stats.risk_sets import RiskSets, sum_by
from ohdsi_lite.store.tables import Record

BIN_DAYS = 30
BINS = 12


class SelfControlledCohort:
    def __init__(
        self, data: StudyData, settings: SelfControlledCohortSettings, exposure: Exposure
    ) -> None:
        self.limits, self.settings = data.limits, settings
        eras = Eras(data, settings.time_at_risk, exposure)
        pool = shared_pool(settings, exposure, by_sex=True).value(data)
        self.windows = windows = EraWindows(
            eras, pool, settings, describe_restrictions(settings, exposure)
        )
        self.exposed, self.unexposed = eras.spans(*windows.exposed), eras.spans(*windows.unexposed)
        # For each person, the unexposed and the exposed days.
        self.days = np.column_stack(
            [
                sum_by(side.person, length(side.start, side.end), data.person_ids.size)
                for side in (self.unexposed, self.exposed)
            ]
        )
        self.users_days = self.days[self.days.any(axis=1)]
        self.people = count_people(eras.person[windows.used])
        self.checks = Checks(
            windows,
            pool,
            settings,
            seed_from(data.seed, exposure.target.identity),
            settings.unexposed_time.gap_days,
        )
        self._exposed_time = ExposedTime(eras.person, *windows.exposed)

    @classmethod
    def needs(
        cls, data: StudyData, settings: SelfControlledCohortSettings, exposure: Exposure
    ) -> Needs:
        pool = shared_pool(settings, exposure, by_sex=True)
        return needs_of_eras(data, exposure, pool=pool)

    def diagnose(self, *, detailed: bool) -> DiagnosticResults:
        return DiagnosticResults()

    def sample(self, outcome: Events) -> "CohortSample":
        if self.settings.first_outcome_only:
            outcome = outcome.firsts()
        return CohortSample(self, outcome)

    def time_at_risk(self, outcome: Events) -> TimeAtRisk:
        first_only = self.settings.first_outcome_only
        windows = self._exposed_time.time_at_risk(outcome, first_outcome_only=first_only)
        return WholeWindows(**vars(windows))


class CohortSample:
    def __init__(self, study: SelfControlledCohort, events: Events) -> None:
        self._study, self._events = study, events
        self._exposed, self._unexposed = self._rate(study.exposed), self._rate(study.unexposed)
        self._rarity = []
        if study.settings.first_outcome_only:
            self._rarity = [study.checks.rare_outcome(events, int(self._unexposed.events))]
        # Those left after a common outcome are healthier, which no count of days can mend.
        if any(check.status is not Check.FAIL for check in self._rarity):
            self._exposed, self._unexposed = among_the_event_free(
                (self._exposed, self._unexposed),
                (self._days_after(study.exposed), self._days_after(study.unexposed)),
            )

    def diagnose(self, *, detailed: bool) -> DiagnosticResults:
        study, checks, events = self._study, self._study.checks, self._events
        diagnostics = [
            checks.pre_exposure(events),
            checks.time_trend(events),
            checks.end_of_observation(events),
        ]
        return DiagnosticResults(
            diagnostics=[*diagnostics, *self._rarity, self._power()],
            counts=dict.fromkeys(["target_subjects", "comparator_subjects"], study.people),
            tables={"attrition": study.windows.attrition} if detailed else {},
            not_estimable=study.windows.not_estimable,
        )

    def estimate(self, *, detailed: bool) -> Effect:
        estimate, informative = self._ratio()
        counts = by_exposure("informative", informative) | {
            f"{side}_{name}": int(number)
            for side, rate in (("target", self._exposed), ("comparator", self._unexposed))
            for name, number in (("outcomes", rate.events), ("days", rate.time))
        }
        # Beside the power, even the rate before exposure would hint at the effect.
        bins = {"rate_before_exposure": range(-BINS, 0), "rate_after_exposure": range(BINS)}
        return Effect(estimate, counts, {k: self._rates(v) for k, v in bins.items() if detailed})

    def _ratio(self) -> tuple[Estimate, Flags]:
        """With whether each informative event is exposed."""
        study, person, day = self._study, self._events.person, self._events.day
        exposed = study.exposed.covers(person, day)
        counted = exposed | study.unexposed.covers(person, day)
        exposed, days = exposed[counted], study.days[person[counted]]
        pooled = rate_ratio(self._exposed, self._unexposed)
        if pooled.profile is None:
            return pooled, exposed[:0]
        if pooling_holds(exposed, days, study.users_days):
            return pooled, exposed
        within = RiskSets(np.column_stack([~exposed, exposed]).astype(np.float64), days)
        exposed = exposed[within.informative]
        events = Informative.among(days[:, 1] / days.sum(axis=1))
        return events.widened(within.estimate(), int(exposed.sum())), exposed

    def _rate(self, spans: Spans) -> Rate:
        found = spans.covers(self._events.person, self._events.day)
        return Rate(int(found.sum()), int(length(spans.start, spans.end).sum()))

    def _days_after(self, spans: Spans) -> int:
        """In the spans that start after their person's only event."""
        person, day = self._events.person, self._events.day
        if not person.size:
            return 0
        case = np.searchsorted(person, spans.person).clip(max=person.size - 1)
        after = (person[case] == spans.person) & (day[case] < spans.start)
        return int(length(spans.start[after], spans.end[after]).sum())

    def _power(self) -> Diagnostic:
        exposed, unexposed = self._exposed, self._unexposed
        share = exposed.time / max(exposed.time + unexposed.time, 1)
        events = Informative.among(np.full(int(exposed.events + unexposed.events), share))
        return power_check(events, self._study.limits, exact_test=True)

    def _rates(self, bins: range) -> list[Record]:
        """Events by days from the start of exposure: unexposed days before it, at risk after."""
        windows, rows = self._study.windows, []
        start = windows.eras.start
        low, high = windows.exposed if bins.start == 0 else (windows.clear_from, start - 1)
        for first in range(bins.start * BIN_DAYS, bins.stop * BIN_DAYS, BIN_DAYS):
            last = first + BIN_DAYS - 1
            bounds = windows.of_used(np.maximum(start + first, low), np.minimum(start + last, high))
            rate = self._rate(windows.eras.spans(*bounds))
            rows.append(
                {"first_day": first, "last_day": last, "events": rate.events, "days": rate.time}
            )
        return rows
