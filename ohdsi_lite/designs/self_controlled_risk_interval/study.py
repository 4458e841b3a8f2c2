"""In which of a user's two windows their events fell."""

import numpy as np

from ohdsi_lite.controls.positive import TimeAtRisk
from ohdsi_lite.core import Exposure, Flags, Integers
from ohdsi_lite.designs.common.cases import by_exposure
from ohdsi_lite.designs.common.checks import count_people, describe_restrictions, power_check
from ohdsi_lite.designs.common.observed_time import Eras, ExposedTime, WholeWindows, needs_of_eras
from ohdsi_lite.designs.common.pool import PersonDays, Pool, shared_pool
from ohdsi_lite.designs.common.windows import Checks, TwoWindows
from ohdsi_lite.designs.contract import DiagnosticResults, Effect
from ohdsi_lite.designs.inputs import Needs, StudyData
from ohdsi_lite.designs.self_controlled_risk_interval.settings import (
    RiskIntervalSettings,
    precedes_exposure,
)
from ohdsi_lite.designs.settings import Moment
from ohdsi_lite.io.digest import seed_from
from ohdsi_lite.stats.events import FOREVER, Events, length
from ohdsi_lite.stats.ratios import Informative
from ohdsi_lite.stats.risk_sets import RiskSets, sum_by
from ohdsi_lite.store.tables import Record

# Each window is shown in so many parts.
PARTS = 4


class RiskIntervals(TwoWindows):
    """No control day is in another era, or in any era's time at risk, studied or not."""

    def __init__(
        self, eras: Eras, pool: Pool, settings: RiskIntervalSettings, restrictions: str
    ) -> None:
        super().__init__(eras, pool, settings, restrictions)
        first, last = settings.control_window.days(eras.start, eras.end)
        if not precedes_exposure(settings.control_window.end):
            following = np.where(np.roll(eras.is_first, -1), FOREVER, np.roll(eras.start, -1))
            first = np.maximum(first, np.maximum(eras.uncut_risk_end + 1, eras.start))
            last = np.minimum(last, following - 1)
        control = np.maximum(first, self.clear_from), np.minimum(last, self.last_seen)
        # By person, so that doses in quick succession share the control window of the last.
        at_risk, in_control = (
            sum_by(eras.person, length(*self.of_used(*bounds)))[eras.person] > 0
            for bounds in (self.at_risk(), control)
        )
        self.keep("With time in both windows", at_risk & in_control)
        self.exposed, self.unexposed = self.at_risk(), self.of_used(*control)

    def suit(self, era: Integers, matches: PersonDays) -> Flags:
        """Those who leave between the windows would hide a trend. No user who does is studied."""
        first, last = (side[era] for side in self.unexposed)
        return (first > last) | ((matches.observed_from <= first) & (last <= matches.observed_to))


class RiskInterval:
    def __init__(self, data: StudyData, settings: RiskIntervalSettings, exposure: Exposure) -> None:
        self.limits, self.settings = data.limits, settings
        eras = Eras(data, settings.time_at_risk, exposure)
        pool = shared_pool(settings, exposure, by_sex=True).value(data)
        self.windows = windows = RiskIntervals(
            eras, pool, settings, describe_restrictions(settings, exposure)
        )
        # These two have the control window first.
        self.spans = [eras.spans(*windows.unexposed), eras.spans(*windows.exposed)]
        self.days = np.column_stack(
            [sum_by(s.person, length(s.start, s.end), data.person_ids.size) for s in self.spans]
        )
        self.people = count_people(eras.person[windows.used])
        self.looks_back = precedes_exposure(settings.control_window.end)
        gap = -Moment.parse(settings.control_window.end).days - 1 if self.looks_back else 0
        seed = seed_from(data.seed, exposure.target.identity)
        self.checks = Checks(windows, pool, settings, seed, gap)
        self._exposed_time = ExposedTime(eras.person, *windows.exposed)

    @classmethod
    def needs(cls, data: StudyData, settings: RiskIntervalSettings, exposure: Exposure) -> Needs:
        return needs_of_eras(data, exposure, pool=shared_pool(settings, exposure, by_sex=True))

    def diagnose(self, *, detailed: bool) -> DiagnosticResults:
        return DiagnosticResults()

    def sample(self, outcome: Events) -> "IntervalSample":
        first_only = self.settings.first_outcome_only
        return IntervalSample(self, outcome.firsts() if first_only else outcome)

    def time_at_risk(self, outcome: Events) -> TimeAtRisk:
        first_only = self.settings.first_outcome_only
        windows = self._exposed_time.time_at_risk(outcome, first_outcome_only=first_only)
        return WholeWindows(**vars(windows))


class IntervalSample:
    def __init__(self, study: RiskInterval, events: Events) -> None:
        self._study, self._events = study, events
        sides = np.column_stack([s.covers(events.person, events.day) for s in study.spans])
        counted = sides.any(axis=1)
        self._sides, self._days = sides[counted], study.days[events.person[counted]]
        self._informative = Informative.among(self._days[:, 1] / self._days.sum(axis=1))

    def diagnose(self, *, detailed: bool) -> DiagnosticResults:
        study, checks, events = self._study, self._study.checks, self._events
        found = [checks.pre_exposure(events)] if study.looks_back else []
        found += [checks.time_trend(events), checks.end_of_observation(events)]
        if study.settings.first_outcome_only:
            found.append(checks.rare_outcome(events, int(self._sides[:, 0].sum())))
        return DiagnosticResults(
            diagnostics=[*found, power_check(self._informative, study.limits)],
            counts=dict.fromkeys(["target_subjects", "comparator_subjects"], study.people),
            tables={"attrition": study.windows.attrition} if detailed else {},
            not_estimable=study.windows.not_estimable,
        )

    def estimate(self, *, detailed: bool) -> Effect:
        exposed, days = self._sides[:, 1], self._study.days.sum(axis=0)
        estimate = RiskSets(self._sides.astype(np.float64), self._days).estimate()
        return Effect(
            self._informative.widened(estimate, int(exposed.sum())),
            by_exposure("outcomes", exposed)
            | by_exposure("informative", exposed)
            | {"target_days": int(days[1]), "comparator_days": int(days[0])},
            {"window_part": self._parts()} if detailed else {},
        )

    def _parts(self) -> list[Record]:
        """An effect that outlasts the time at risk shows as a fall within the control window."""
        person, day, rows = self._events.person, self._events.day, list[Record]()
        for at_risk, spans in enumerate(self._study.spans):
            days, row = length(spans.start, spans.end), spans.covering(person, day)
            since, row = day[row >= 0] - spans.start[row[row >= 0]], row[row >= 0]
            events = np.bincount(since * PARTS // days[row], minlength=PARTS)
            edges = [int((-(-days * part // PARTS)).sum()) for part in range(PARTS + 1)]
            rows += [
                {"at_risk": at_risk, "part": part, "events": int(count), "days": int(time)}
                for part, (count, time) in enumerate(zip(events, np.diff(edges), strict=True), 1)
            ]
        return rows
