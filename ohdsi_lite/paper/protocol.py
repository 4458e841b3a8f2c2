"""A study's protocol, from its file alone. It says nothing of any site's people."""

import json
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from ohdsi_lite.designs import DESIGNS
from ohdsi_lite.designs.timeline import Timeline
from ohdsi_lite.incidence.view import incidence_methods
from ohdsi_lite.io.writing import keep_apart
from ohdsi_lite.paper.target_trial import TrialComponent, target_trial
from ohdsi_lite.paper.timeline_plot import stretch_words, timeline_plot
from ohdsi_lite.report.figures import Plot
from ohdsi_lite.report.formats import counted, listing
from ohdsi_lite.report.labels import cohort_labels, in_words
from ohdsi_lite.report.page import Page
from ohdsi_lite.run.plain_words import CheckedStudy, check_study
from ohdsi_lite.study.methods_text import control_methods, decision_rules, with_labels
from ohdsi_lite.study.reading import GivenStudy
from ohdsi_lite.surveillance.settings import surveillance_methods

_MOST_NAMED = 6


def write_protocol(study: GivenStudy | CheckedStudy, file: str | PathLike[str]) -> Path:
    """Write a study's protocol as one HTML file, before any run and without a CDM.

    Args:
        study: As for `check_study`, or what that gave. If it had a CDM, concepts are named.
        file: The page to write.

    Returns:
        Its path.

    Example:
        >>> write_protocol("study.toml", "protocol.html")
    """
    keep_apart([study], [file])
    checked = study if isinstance(study, CheckedStudy) else check_study(study)
    return Page("protocol.html", plan=ProtocolView(checked)).write(file, shared=True)


@dataclass(frozen=True)
class PlannedAnalysis:
    name: str
    label: str | None
    primary: bool
    questions: list[int]  # by number
    components: list[TrialComponent]
    timeline: Timeline
    # The first of its design, whose components are not repeated.
    trial_like: "PlannedAnalysis | None"
    shares_windows: list[str]

    @property
    def changes(self) -> list[TrialComponent]:
        usual = self.trial_like.components if self.trial_like else []
        return [each for each in self.components if each not in usual]

    @property
    def windows(self) -> str:
        return " ".join(f"{each.name}: {stretch_words(each)}." for each in self.timeline.stretches)

    @property
    def plot(self) -> Plot:
        return Plot(timeline_plot, self.timeline)


class ProtocolView:
    def __init__(self, checked: CheckedStudy) -> None:
        self.study, self.words = checked.study, checked.as_record()
        self.settings = json.loads(self.study.to_json())
        self.settings.pop("specification", None)
        self.warnings, self._concepts = checked.file_warnings, checked.concept_names
        self._labels = cohort_labels(self.settings)
        self.questions = [with_labels(each, self._labels) for each in self.words["questions"]]
        self.controls, self.rules = control_methods(self.settings), decision_rules(self.settings)
        self.surveillance = surveillance_methods(self.settings)
        self.incidence = incidence_methods(self.settings)
        self.analyses = self._analyses()

    def named(self, control: int | str) -> str:
        """A negative outcome or a drug."""
        if isinstance(control, str):
            return self._labels.get(control, control)
        return f"{name} ({control})" if (name := self._concepts.get(control)) else str(control)

    def in_words(self, sentence: str) -> str:
        return in_words(sentence, self._labels)

    def all_named(self, controls: list[int | str]) -> str:
        return ", ".join(map(self.named, controls))

    @property
    def own_controls(self) -> dict[str, list[int]]:
        """Each list that questions have in place of the study's, with their numbers."""
        lists: dict[str, list[int]] = {}
        for number, asked in enumerate(self.questions, 1):
            if asked["negative_outcomes"] is not None:
                lists.setdefault(self.all_named(asked["negative_outcomes"]), []).append(number)
        return lists

    def _analyses(self) -> list[PlannedAnalysis]:
        every = self.settings["analyses"]
        timelines = {name: DESIGNS[each["design"]].timeline(each) for name, each in every.items()}
        planned: dict[str, PlannedAnalysis] = {}
        firsts: dict[str, PlannedAnalysis] = {}
        for name, settings in every.items():
            asked = {n: q for n, q in enumerate(self.questions, 1) if name in q["analyses"]}
            target, comparator = (
                _one_of([each[role] for each in asked.values()], f"the question's {role}")
                for role in ("target", "comparator")
            )
            studied = (
                self._labels.get(outcome, outcome)
                for question in (self.study.questions[number - 1] for number in asked)
                for outcome in question.outcomes
                if question.studies(outcome, name)
            )
            alike = [other for other, each in timelines.items() if each == timelines[name]]
            planned[name] = PlannedAnalysis(
                name,
                settings.get("label"),
                settings["primary"],
                list(asked),
                target_trial(self.settings, name, (target, comparator), _outcomes([*studied])),
                timelines[name],
                firsts.get(settings["design"]),
                alike,
            )
            firsts.setdefault(settings["design"], planned[name])
        return list(planned.values())


def _one_of(names: list[str | None], otherwise: str) -> str:
    return (names[0] or otherwise) if len(set(names)) == 1 else otherwise


def _outcomes(names: list[str]) -> str:
    distinct = list(dict.fromkeys(names))
    if not distinct:
        return "the controls' outcomes"
    if len(distinct) > _MOST_NAMED:
        return f"each of the questions' {counted(len(distinct), 'outcome')}"
    return listing(distinct)
