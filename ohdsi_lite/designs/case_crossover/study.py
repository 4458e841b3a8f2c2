"""Comparing two days of each case, and of the case's controls."""

from ohdsi_lite.core import Diagnostic, Exposure
from ohdsi_lite.designs.case_crossover.settings import CaseCrossoverSettings
from ohdsi_lite.designs.contract import Diagnosis, Effect
from ohdsi_lite.designs.data import StudyData
from ohdsi_lite.designs.matched.cases import CaseStudy
from ohdsi_lite.designs.matched.checks import count_people, power_check, ratio_check
from ohdsi_lite.designs.matched.pool import PersonDays
from ohdsi_lite.stats.events import Events
from ohdsi_lite.stats.ratios import Discordant
from ohdsi_lite.store.tables import Rows


class CaseCrossover(CaseStudy):
    def __init__(
        self, data: StudyData, settings: CaseCrossoverSettings, exposure: Exposure
    ) -> None:
        # An unobserved control day would pass for an unexposed one.
        washout = max(settings.washout_days, settings.control_days_before)
        super().__init__(data, settings.model_copy(update={"washout_days": washout}), exposure)
        self.settings = settings

    def sample(self, outcome: Events) -> "CaseCrossoverSample":
        return CaseCrossoverSample(self, outcome)

    def changes(self, people: PersonDays) -> Discordant:
        lag = self.settings.control_days_before
        return Discordant.of(self.exposed(people), self.exposed(people, lag))

    def earlier_changes(self, people: PersonDays) -> Discordant:
        """One step further back, in those unexposed on the index day: no effect reaches them."""
        lag = self.settings.control_days_before
        rows = people.where(~self.exposed(people) & (people.day - 2 * lag >= people.observed_from))
        return Discordant.of(self.exposed(rows, lag), self.exposed(rows, 2 * lag))


class CaseCrossoverSample:
    def __init__(self, study: CaseCrossover, outcome: Events) -> None:
        self._study, self._time_control = study, study.settings.time_control
        self.matched = study.matched_cases(outcome, keep_unmatched=not self._time_control)
        self._cases = study.changes(self.matched.cases)
        self._controls = study.changes(self.matched.controls)

    def diagnose(self, *, detailed: bool) -> Diagnosis:
        matched = self.matched
        compared = matched.controls if self._time_control else matched.cases
        tables: dict[str, Rows] = {}
        if detailed:
            tables["attrition"] = matched.attrition(with_controls=self._time_control)
            tables["control_exposure"] = self._study.exposure_curve(matched.controls)
        return Diagnosis(
            diagnostics=[self._exposure_trend(), self._power()],
            counts={
                "target_subjects": count_people(matched.cases.person),
                "comparator_subjects": count_people(compared.person),
            },
            tables=tables,
            obstacle=matched.obstacle,
        )

    def estimate(self, *, detailed: bool) -> Effect:
        cases = self._cases
        return Effect(
            cases.relative_to(self._controls) if self._time_control else cases.odds_ratio(),
            dict.fromkeys(["target_outcomes", "target_informative"], cases.later)
            | dict.fromkeys(["comparator_outcomes", "comparator_informative"], cases.earlier),
            {"case_exposure": self._study.exposure_curve(self.matched.cases)} if detailed else {},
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
            lacking = f"Too few changed exposure between {2 * lag:,} and {lag:,} days before."
        else:
            ratio = self._controls.odds_ratio()
            what = (
                "In matched controls, the odds ratio of exposure on the index day against "
                f"{lag:,} days before"
            )
            lacking = "No matched control was exposed on just one of the two days."
        limit = study.settings.max_exposure_trend_ratio
        return ratio_check("exposure_trend", ratio, limit, what, lacking)

    def _power(self) -> Diagnostic:
        """From the changes that no effect would give, going by cases unexposed on their day."""
        stopped, controls = self._cases.earlier, self._controls
        events, share = 2.0 * stopped, 0.5
        if self._time_control:
            events = 0.0
            if stopped and controls.earlier:
                share = controls.later / controls.total
                events = 1 / ((1 - share) / stopped + 1 / controls.total)
        given = f"{stopped:,} cases exposed on the control day only"
        return power_check(events, share, given, self._study.limits)
