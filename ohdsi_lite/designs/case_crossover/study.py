"""Comparing two days of each case, and of the case's controls."""

import numpy as np

from ohdsi_lite.core import Diagnostic, Exposure
from ohdsi_lite.designs.case_crossover.settings import CaseCrossoverSettings
from ohdsi_lite.designs.common.cases import CaseStudy
from ohdsi_lite.designs.common.checks import power_check, ratio_check
from ohdsi_lite.designs.common.pool import PersonDays
from ohdsi_lite.designs.contract import DiagnosticResults, Effect
from ohdsi_lite.designs.inputs import Needs, StudyData
from ohdsi_lite.stats.events import Events
from ohdsi_lite.stats.ratios import Discordant, Informative


def _with_control_day(settings: CaseCrossoverSettings) -> CaseCrossoverSettings:
    """An unobserved control day would pass for an unexposed one."""
    washout = max(settings.washout_days, settings.control_days_before)
    return settings.model_copy(update={"washout_days": washout})


class CaseCrossover(CaseStudy):
    def __init__(
        self, data: StudyData, settings: CaseCrossoverSettings, exposure: Exposure
    ) -> None:
        super().__init__(data, _with_control_day(settings), exposure)
        self.settings = settings

    @classmethod
    def needs(cls, data: StudyData, settings: CaseCrossoverSettings, exposure: Exposure) -> Needs:
        return super().needs(data, _with_control_day(settings), exposure)

    def sample(self, outcome: Events) -> "CaseCrossoverSample":
        return CaseCrossoverSample(self, outcome)

    def changes(self, people: PersonDays) -> Discordant:
        lag = self.settings.control_days_before
        users = people.where(self.users_among(people))
        return Discordant.of(self.exposed(users), self.exposed(users, lag))

    def earlier_changes(self, people: PersonDays) -> Discordant:
        """One step further back, in those unexposed on the index day: no effect reaches them."""
        lag = self.settings.control_days_before
        people = people.where(self.users_among(people))
        rows = people.where(~self.exposed(people) & (people.day - 2 * lag >= people.observed_from))
        return Discordant.of(self.exposed(rows, lag), self.exposed(rows, 2 * lag))


class CaseCrossoverSample:
    def __init__(self, study: CaseCrossover, outcome: Events) -> None:
        self._study, self._time_control = study, study.settings.time_control
        matched = study.matched_cases(outcome)
        self.matched = matched.with_a_control() if self._time_control else matched
        self._cases = study.changes(self.matched.cases)
        self._controls = study.changes(self.matched.controls)

    def diagnose(self, *, detailed: bool) -> DiagnosticResults:
        checks = [self._exposure_trend(), power_check(self._informative(), self._study.limits)]
        return self._study.diagnosis(self.matched, self.matched.controls, checks, detailed=detailed)

    def estimate(self, *, detailed: bool) -> Effect:
        matched, cases, controls = self.matched, self._cases, self._controls
        estimate, compared, sides = cases.odds_ratio(), matched.cases, (cases.later, cases.earlier)
        if self._time_control:
            estimate, compared = cases.relative_to(controls), matched.controls
            # Each side of a ratio of odds ratios is as thin as the smaller of its two counts.
            sides = min(cases.later, controls.earlier), min(cases.earlier, controls.later)
        tables = {}
        if detailed:
            attrition = matched.attrition(with_controls=self._time_control)
            tables = self._study.curves(matched) | {"attrition": attrition}
        return Effect(
            self._informative().widened(estimate, cases.later),
            matched.people(compared)
            | {"target_outcomes": cases.later, "comparator_outcomes": cases.earlier}
            | {"target_informative": sides[0], "comparator_informative": sides[1]},
            tables,
        )

    def _exposure_trend(self) -> Diagnostic:
        """A case-crossover needs no trend; a case-time-control, the same in cases and controls."""
        study, matched = self._study, self.matched
        lag = study.settings.control_days_before
        if self._time_control:
            cases, controls = map(study.earlier_changes, (matched.cases, matched.controls))
            ratio = cases.relative_to(controls)
            what = (
                f"Among those unexposed on the index day, the trend in exposure from {2 * lag:,} "
                f"to {lag:,} days before it, in cases over that in controls,"
            )
        else:
            ratio = self._controls.odds_ratio()
            what = (
                "In matched controls, the odds ratio of exposure on the index day against "
                f"{lag:,} days before"
            )
        limit = study.settings.max_exposure_trend_ratio
        return ratio_check("exposure_trend", ratio, limit, what)

    def _informative(self) -> Informative:
        """The cases exposed on just one of their days, whichever that is."""
        cases, controls = self._cases.total, self._controls
        if not self._time_control:
            return Informative(np.full(cases, 0.5))
        chance = (controls.later + 0.5) / (controls.total + 1)
        information = controls.total * chance * (1 - chance)
        return Informative(np.full(cases, chance), 1 / max(information, 1e-9))
