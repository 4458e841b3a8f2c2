"""Comparing cases with their controls."""

import numpy as np

from ohdsi_lite.core import Diagnostic, Exposure, Flags
from ohdsi_lite.designs.case_control.settings import CaseControlSettings
from ohdsi_lite.designs.common.cases import CaseStudy, MatchedCases, by_exposure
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
        self.settings, self._drawn = settings, data.drawn
        self._is_sampled = data.sample is not None and data.sample.one_in > 1
        self._in_use = self.eras.spans(self.eras.start, self.eras.last_day + LINGERING_DAYS)

    def sample(self, outcome: Events) -> "CaseControlSample":
        return CaseControlSample(self, outcome)

    def comparable(self, matched: MatchedCases) -> MatchedCases:
        """Of a sample, all exposed days and the unexposed days of those who were drawn.

        Among these the rates are the whole population's, and the controls that are left are still
        a random draw. So the likelihood needs no weights.
        """
        if not self._is_sampled:
            return matched
        cases, controls = (
            self._drawn[each.person] | self.exposed(each)
            for each in (matched.cases, matched.controls)
        )
        return matched.where(cases, controls, "Exposed, or in the sample")

    def past_and_never_users(self, people: PersonDays) -> tuple[Flags, Flags]:
        """Never is up to the day. Of a sample, those must have been drawn."""
        rows = self.users_among(people)
        era = self._in_use.latest(people.person[rows], people.day[rows])
        rows, era = rows[era != NONE], era[era != NONE]
        past, never = np.zeros(people.day.size, bool), self._drawn[people.person]
        past[rows], never[rows] = people.day[rows] > self._in_use.end[era], False
        return past, never


class CaseControlSample:
    def __init__(self, study: CaseControl, outcome: Events) -> None:
        # Use before the day is judged and plotted in all, since `comparable` selects by exposure.
        self._study, self._all = study, study.matched_cases(outcome)
        self.matched = study.comparable(self._all).with_a_control()
        self._controls = self.matched.count_controls()
        self._exposed_controls = self.matched.count_controls(study.exposed(self.matched.controls))
        self._exposed = study.exposed(self.matched.cases)
        self._chance = (self._exposed_controls + self._exposed) / (self._controls + 1)
        self._informative = Informative.among(self._chance)

    def diagnose(self, *, detailed: bool) -> DiagnosticResults:
        checks = [self._case_balance(), power_check(self._informative, self._study.limits)]
        return self._study.diagnosis(self.matched, self._all.controls, checks, detailed=detailed)

    def estimate(self, *, detailed: bool) -> Effect:
        matched, exposed = self.matched, self._exposed
        discordant = exposed[(self._chance > 0) & (self._chance < 1)]
        estimate = matched_odds_ratio(exposed, self._exposed_controls, self._controls)
        tables = {}
        if detailed:
            shown = self._study.curves(self._all.with_a_control())
            tables = shown | {"attrition": matched.attrition(with_controls=True)}
        return Effect(
            self._informative.widened(estimate, int(discordant.sum())),
            matched.people(matched.controls)
            | by_exposure("outcomes", exposed)
            | by_exposure("informative", discordant),
            tables,
        )

    def _case_balance(self) -> Diagnostic:
        """People who have stopped share the users' indication, but not the effect of exposure."""
        matched = self._all
        case_past, case_never = self._study.past_and_never_users(matched.cases)
        past, never = map(
            matched.count_controls, self._study.past_and_never_users(matched.controls)
        )
        sets = case_past | case_never
        ratio = matched_odds_ratio(case_past[sets], past[sets], (never + past)[sets])
        return ratio_check(
            "case_balance",
            ratio,
            self._study.settings.max_case_balance_ratio,
            "The odds ratio of the outcome in past users against people who never used",
        )
