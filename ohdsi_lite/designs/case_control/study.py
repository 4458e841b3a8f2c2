"""Comparing cases with their controls."""

import numpy as np

from ohdsi_lite.core import Diagnostic, Exposure, Flags
from ohdsi_lite.designs.case_control.settings import CaseControlSettings
from ohdsi_lite.designs.contract import Diagnosis, Effect
from ohdsi_lite.designs.data import StudyData
from ohdsi_lite.designs.matched.cases import CaseStudy, by_exposure
from ohdsi_lite.designs.matched.checks import count_people, power_check, ratio_check
from ohdsi_lite.designs.matched.pool import PersonDays
from ohdsi_lite.stats.events import Events
from ohdsi_lite.stats.ratios import matched_odds_ratio
from ohdsi_lite.stats.spans import NONE
from ohdsi_lite.store.tables import Rows

# An effect may outlast the time at risk a little, so use counts as past only after this long.
LINGERING_DAYS = 30


class CaseControl(CaseStudy):
    def __init__(self, data: StudyData, settings: CaseControlSettings, exposure: Exposure) -> None:
        super().__init__(data, settings, exposure)
        self.settings = settings
        self._in_use = self.eras.spans(self.eras.start, self.eras.last_day + LINGERING_DAYS)

    def sample(self, outcome: Events) -> "CaseControlSample":
        return CaseControlSample(self, outcome)

    def past_and_never_users(self, people: PersonDays) -> tuple[Flags, Flags]:
        era = self._in_use.latest(people.person, people.day)
        return people.day > np.append(self._in_use.end, np.iinfo(np.int64).max)[era], era == NONE


class CaseControlSample:
    def __init__(self, study: CaseControl, outcome: Events) -> None:
        self._study, self.matched = study, study.matched_cases(outcome)
        self._controls = self.matched.count_controls()
        self._exposed_controls = self.matched.count_controls(study.exposed(self.matched.controls))

    def diagnose(self, *, detailed: bool) -> Diagnosis:
        matched = self.matched
        tables: dict[str, Rows] = {}
        if detailed:
            tables["attrition"] = matched.attrition(with_controls=True)
            tables["control_exposure"] = self._study.exposure_curve(matched.controls)
        return Diagnosis(
            diagnostics=[self._case_balance(), self._power()],
            counts={
                "target_subjects": count_people(matched.cases.person),
                "comparator_subjects": count_people(matched.controls.person),
            },
            tables=tables,
            obstacle=matched.obstacle,
        )

    def estimate(self, *, detailed: bool) -> Effect:
        cases = self.matched.cases
        exposed = self._study.exposed(cases)
        discordant = self._exposed_controls != self._controls * exposed
        return Effect(
            matched_odds_ratio(exposed, self._exposed_controls, self._controls),
            by_exposure("outcomes", exposed) | by_exposure("informative", exposed[discordant]),
            {"case_exposure": self._study.exposure_curve(cases)} if detailed else {},
        )

    def _case_balance(self) -> Diagnostic:
        """People who have stopped share the users' indication, but not the effect of exposure."""
        matched = self.matched
        case_past, case_never = self._study.past_and_never_users(matched.cases)
        past, never = self._study.past_and_never_users(matched.controls)
        sets = case_past | case_never
        ratio = matched_odds_ratio(
            case_past[sets],
            matched.count_controls(past)[sets],
            matched.count_controls(past | never)[sets],
        )
        return ratio_check(
            "case_balance",
            ratio,
            self._study.settings.max_case_balance_ratio,
            "The odds ratio of the outcome in past users against people who never used",
            "No matched set holds both a past user and someone who never used.",
        )

    def _power(self) -> Diagnostic:
        controls = self._controls
        share = self._exposed_controls.sum() / max(controls.sum(), 1)
        given = f"{controls.size:,} cases, and {share:.1%} of their controls exposed"
        return power_check((controls / (controls + 1)).sum(), share, given, self._study.limits)
