"""Comparing cases with their controls."""

import numpy as np

from ohdsi_lite.core import Diagnostic, Exposure, Integers
from ohdsi_lite.designs.case_control.settings import CaseControlSettings
from ohdsi_lite.designs.common.cases import CaseStudy, by_exposure
from ohdsi_lite.designs.common.checks import power_check, ratio_check
from ohdsi_lite.designs.common.pool import PersonDays
from ohdsi_lite.designs.contract import DiagnosticResults, Effect
from ohdsi_lite.designs.inputs import StudyData
from ohdsi_lite.stats.events import NONE, Events
from ohdsi_lite.stats.ratios import Informative, matched_odds_ratio

# An effect may outlast the time at risk a little, so use counts as past only after this long.
LINGERING_DAYS = 30


class CaseControl(CaseStudy):
    def __init__(self, data: StudyData, settings: CaseControlSettings, exposure: Exposure) -> None:
        super().__init__(data, settings, exposure)
        self.settings = settings
        self._in_use = self.eras.spans(self.eras.start, self.eras.last_day + LINGERING_DAYS)

    def sample(self, outcome: Events) -> "CaseControlSample":
        return CaseControlSample(self, outcome)

    def past_and_ever_users(self, people: PersonDays) -> tuple[Integers, Integers]:
        """The rows of each. Ever is up to the day."""
        rows = self.users_among(people)
        era = self._in_use.latest(people.person[rows], people.day[rows])
        rows, era = rows[era != NONE], era[era != NONE]
        return rows[people.day[rows] > self._in_use.end[era]], rows


class CaseControlSample:
    def __init__(self, study: CaseControl, outcome: Events) -> None:
        self._study, self.matched = study, study.matched_cases(outcome)
        self._controls = self.matched.count_controls()
        self._exposed_controls = self.matched.count_controls(study.exposed(self.matched.controls))
        self._exposed = study.exposed(self.matched.cases)
        self._chance = (self._exposed_controls + self._exposed) / (self._controls + 1)
        self._informative = Informative.among(self._chance)

    def diagnose(self, *, detailed: bool) -> DiagnosticResults:
        checks = [self._case_balance(), power_check(self._informative, self._study.limits)]
        return self._study.diagnosis(self.matched, checks, detailed=detailed)

    def estimate(self, *, detailed: bool) -> Effect:
        matched, exposed = self.matched, self._exposed
        discordant = exposed[(self._chance > 0) & (self._chance < 1)]
        estimate = matched_odds_ratio(exposed, self._exposed_controls, self._controls)
        return Effect(
            self._informative.widened(estimate, int(discordant.sum())),
            matched.people(matched.controls)
            | by_exposure("outcomes", exposed)
            | by_exposure("informative", discordant),
            self._study.tables(matched, with_controls=True) if detailed else {},
        )

    def _case_balance(self) -> Diagnostic:
        """People who have stopped share the users' indication, but not the effect of exposure."""
        matched = self.matched
        case_past, case_ever = (
            np.bincount(rows, minlength=matched.cases.day.size) > 0
            for rows in self._study.past_and_ever_users(matched.cases)
        )
        past, ever = map(matched.count_controls, self._study.past_and_ever_users(matched.controls))
        sets = case_past | ~case_ever
        ratio = matched_odds_ratio(
            case_past[sets], past[sets], (self._controls - ever + past)[sets]
        )
        return ratio_check(
            "case_balance",
            ratio,
            self._study.settings.max_case_balance_ratio,
            "The odds ratio of the outcome in past users against people who never used",
        )
