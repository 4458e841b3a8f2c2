"""Cases, their matched controls, and who was exposed when."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ohdsi_lite.controls.positive import TimeAtRisk
from ohdsi_lite.core import Diagnostic, Exposure, Flags, Integers
from ohdsi_lite.designs.common.checks import (
    attrition_step,
    count_people,
    describe_restrictions,
    numbered,
    thinned,
)
from ohdsi_lite.designs.common.observed_time import Eras, ExposedTime, needs_of_eras, studied_spans
from ohdsi_lite.designs.common.pool import PersonDays, Pool, shared_pool
from ohdsi_lite.designs.common.settings import MatchingSettings
from ohdsi_lite.designs.contract import DiagnosticResults
from ohdsi_lite.designs.inputs import Needs, StudyData
from ohdsi_lite.io.digest import seed_from
from ohdsi_lite.stats.events import FOREVER, Events, Spans
from ohdsi_lite.store.tables import Record, Rows

CURVE_DAYS = range(-360, 1, 15)


@dataclass(frozen=True)
class MatchedCases:
    cases: PersonDays
    controls: PersonDays
    # For each control, the number of its case.
    case_of: Integers
    # The description of each step towards the cases, and the people that it left.
    steps: list[tuple[str, Integers]]

    @property
    def not_estimable(self) -> str | None:
        return None if self.cases.day.size else "No case is left; see the attrition."

    def count_controls(self, rows: Flags | Integers | slice = slice(None)) -> Integers:
        return np.bincount(self.case_of[rows], minlength=self.cases.day.size)

    def where(self, cases: Flags, controls: Flags, description: str) -> "MatchedCases":
        """Those of the cases, with those of their controls."""
        controls = controls & cases[self.case_of]
        case_of = (cases.cumsum() - 1)[self.case_of[controls]]
        steps = [*self.steps, (description, self.cases.person[cases])]
        return MatchedCases(self.cases.where(cases), self.controls.where(controls), case_of, steps)

    def with_a_control(self) -> "MatchedCases":
        matched = self.count_controls() > 0
        return self.where(matched, np.ones(self.case_of.size, bool), "With a matched control")

    def people(self, compared: PersonDays) -> dict[str, int]:
        return {
            "target_subjects": count_people(self.cases.person),
            "comparator_subjects": count_people(compared.person),
        }

    def attrition(self, *, with_controls: bool) -> list[Record]:
        steps = [attrition_step(*step) for step in self.steps]
        if with_controls:
            controls = attrition_step("", self.controls.person)
            steps[-1] |= {
                f"comparator_{n}": controls[f"target_{n}"] for n in ("subjects", "entries")
            }
        return numbered(steps)


class CaseStudy:
    """One analysis of one exposure: all that its outcomes share."""

    def __init__(self, data: StudyData, settings: MatchingSettings, exposure: Exposure) -> None:
        self.limits, self._settings = data.limits, settings
        self._people, self._among = data.person_ids.size, data.among
        self._restrictions = describe_restrictions(settings, exposure)
        cohorts = filter(None, [exposure.target, exposure.nesting])
        self._seed = seed_from(data.seed, [cohort.identity for cohort in cohorts])
        self.eras = eras = Eras(data, settings.time_at_risk, exposure)
        self._is_user = np.bincount(eras.person, minlength=self._people) > 0
        risk_end = eras.risk_end_before_next(np.ones_like(eras.is_first))
        self._at_risk = eras.spans(eras.risk_start, risk_end)
        if settings.first_exposure_only:
            self._pool = self._until_second_era(data, exposure)
            self._restrictions += ", before any second exposure"
        else:
            self._pool = shared_pool(settings, exposure, by_sex=settings.match_on_sex).value(data)
        studied = self._pool.spans.trim(eras.person, eras.risk_start, risk_end)
        self._exposed_time = ExposedTime(eras.person, *studied)

    @classmethod
    def needs(cls, data: StudyData, settings: Any, exposure: Exposure) -> Needs:
        pool = shared_pool(settings, exposure, by_sex=settings.match_on_sex)
        shared = None if settings.first_exposure_only else pool
        return needs_of_eras(data, exposure, pool=shared, draws_by_id=True)

    def _until_second_era(self, data: StudyData, exposure: Exposure) -> Pool:
        """Later eras are not unexposed time, so people leave the study when they restart."""
        eras, restart = self.eras, np.full(self._people, FOREVER)
        np.minimum.at(restart, eras.person[~eras.is_first], eras.start[~eras.is_first])
        spans = studied_spans(data, self._settings, exposure)
        spans["end_day"] = np.minimum(spans.end_day, restart[spans.person] - 1)
        return Pool(data, spans, by_sex=self._settings.match_on_sex)

    def diagnose(self, *, detailed: bool) -> DiagnosticResults:
        return DiagnosticResults()

    def time_at_risk(self, outcome: Events) -> TimeAtRisk:
        first_only = self._settings.first_outcome_only
        return self._exposed_time.time_at_risk(outcome, first_outcome_only=first_only)

    def exposed(self, people: PersonDays, days_before: int = 0) -> Flags:
        rows, exposed = self.users_among(people), np.zeros(people.day.size, bool)
        exposed[rows] = self._at_risk.covers(people.person[rows], people.day[rows] - days_before)
        return exposed

    def users_among(self, people: PersonDays) -> Integers:
        """The rows of those who have an era. In a whole population they are few."""
        return np.flatnonzero(self._is_user[people.person])

    def exposure_curve(self, people: PersonDays) -> list[Record]:
        """How many were observed, and how many exposed, on days before the index day."""
        users, since = people.where(self.users_among(people)), people.observed_from - people.day
        users_since = users.observed_from - users.day
        return [
            {
                "day": day,
                "observed": int(np.count_nonzero(since <= day)),
                "exposed": int(self.exposed(users.where(users_since <= day), -day).sum()),
            }
            for day in CURVE_DAYS
        ]

    def diagnosis(
        self, matched: MatchedCases, shown: PersonDays, checks: list[Diagnostic], *, detailed: bool
    ) -> DiagnosticResults:
        """Cases are events, so they are counted with the effect, unless there can be none.

        `shown` are the controls whose exposure is plotted.
        """
        if matched.not_estimable:
            tables = {"attrition": matched.attrition(with_controls=False)} if detailed else {}
            return DiagnosticResults(
                checks, matched.people(matched.controls), tables, matched.not_estimable
            )
        if not detailed:
            return DiagnosticResults(checks)
        some = shown.where(thinned(shown.day.size))
        return DiagnosticResults(checks, tables={"control_exposure": self.exposure_curve(some)})

    def curves(self, matched: MatchedCases) -> dict[str, Rows]:
        return {
            "control_exposure": self.exposure_curve(matched.controls),
            "case_exposure": self.exposure_curve(matched.cases),
        }

    def matched_cases(self, outcome: Events) -> MatchedCases:
        settings, person, day = self._settings, outcome.person, outcome.day
        steps = [(f"With the outcome{self._among}", person)]
        barred_until = day
        if settings.first_outcome_only:
            first = np.diff(person, prepend=-1) != 0
            person, day = person[first], day[first]
            barred_until = np.full(day.size, FOREVER)
            steps.append(("First outcome only", person))
        cases = self._pool.days_under_study(person, day)
        steps.append((self._restrictions, cases.person))
        case_of, controls = self._pool.match(
            cases,
            self._seed,
            controls=settings.controls_per_case,
            caliper_years=settings.age_caliper_years,
            barred=Spans(person, day, barred_until, self._people),
        )
        return MatchedCases(cases, controls, case_of, steps)


def by_exposure(measure: str, exposed: Flags) -> dict[str, int]:
    return {f"target_{measure}": int(exposed.sum()), f"comparator_{measure}": int((~exposed).sum())}
