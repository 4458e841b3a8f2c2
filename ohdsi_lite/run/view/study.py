"""A study's results, arranged as its report tells them."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from ohdsi_lite.calibration.view import Bias
from ohdsi_lite.core import Diagnostic
from ohdsi_lite.designs import DESIGNS
from ohdsi_lite.designs.declaration import Design
from ohdsi_lite.incidence.view import IncidenceView, incidence_methods
from ohdsi_lite.prediction.on_cdm.view import stored_predictions
from ohdsi_lite.prediction.stats.performance import LABELS
from ohdsi_lite.prediction.validate.view import ValidationView
from ohdsi_lite.report.figures import Plot
from ohdsi_lite.report.forest import forest_plot
from ohdsi_lite.report.formats import exposure_of
from ohdsi_lite.report.lookup import SHARED, Lookup
from ohdsi_lite.run.view.comparisons import QuestionGroup, comparisons
from ohdsi_lite.run.view.conclusion import Answer, chance_findings
from ohdsi_lite.run.view.findings import Finding, Findings, checks, fullest
from ohdsi_lite.run.view.subgroups import SubgroupsView, forest_row
from ohdsi_lite.study.methods_text import blinding, study_methods
from ohdsi_lite.surveillance.view import SurveillanceView


@dataclass(frozen=True)
class Entry:
    """An answer, with its row of `estimate` and its place in the page."""

    answer: Answer
    row: Any
    design: Design
    question_number: int
    anchor: str
    own_diagnostics: list[Diagnostic]
    label: str  # of its estimand
    rows: Lookup

    @property
    def absolute(self) -> pd.DataFrame:
        row = self.row
        return self.rows("absolute_effect", analysis=row.analysis, question_id=row.question_id)

    @property
    def badge(self) -> str | None:
        return self.answer.forced if self.answer.overridden else None


@dataclass(frozen=True)
class AnalysisEvidence:
    """One analysis of one comparison."""

    anchor: str
    analysis: Any
    design: Design
    shared_diagnostics: list[Diagnostic]
    entries: list[Entry]

    @cached_property
    def details(self) -> object:
        first = self.entries[0]
        return self.design.view_of(first.rows, first.row.analysis, first.row.exposure_id)

    @cached_property
    def bias(self) -> Bias:
        first = self.entries[0]
        return Bias(first.rows, first.row.analysis, first.row.control_set)

    @property
    def subject(self) -> str:
        own = exposure_of(self.entries[0].row)
        controls = self.bias.subject
        return controls if f"{controls} (".startswith(f"{own} (") else f"{own}, with {controls}"


@dataclass(frozen=True)
class QuestionView:
    number: int
    entries: list[Entry]

    @property
    def row(self) -> Any:
        return fullest([entry.row for entry in self.entries])

    @property
    def by_design(self) -> list[list[Entry]]:
        """Designs count different things, and have different diagnostics."""
        groups: dict[int, list[Entry]] = {}
        for entry in self.entries:
            groups.setdefault(id(entry.design), []).append(entry)
        return list(groups.values())

    @property
    def measure(self) -> str:
        names = {entry.answer.measure for entry in self.entries}
        return names.pop() if len(names) == 1 else "ratio"

    @property
    def absolute(self) -> list[tuple[str, str | None, pd.DataFrame]]:
        return [(entry.row.analysis, entry.badge, entry.absolute) for entry in self.entries]

    @property
    def rates(self) -> list[tuple[str, str | None, Any]]:
        return [(e.row.analysis, e.badge, e.row) for e in self.entries if e.answer.estimated]

    def forest_plot(self) -> Plot | None:
        rows = tuple(forest_row(each.answer.analysis, each.answer) for each in self.entries)
        drawable = any(row.uncalibrated.known for row in rows)
        return Plot(forest_plot, rows, self.measure) if drawable else None


class StudyView:
    measure_labels = LABELS

    def __init__(
        self,
        rows: Lookup,
        designs: Mapping[str, Design] = DESIGNS,
        only: QuestionGroup | None = None,
    ) -> None:
        """With `only` one comparison, its questions keep the whole study's numbers and q-values."""
        self.only = only
        self.rows, self._designs = rows, designs
        self.about = next(rows("study").itertuples())
        self.protocol = json.loads(self.about.protocol)
        self.unblindings = list(rows("unblinding").itertuples())
        said = Findings(rows)
        findings = [each for each in said.findings if not only or each.scope.number in only.numbers]
        self.findings = [each for each in findings if each.scope.of_everyone]
        self.subgroups = SubgroupsView(findings, rows)
        asked = said.asked[said.asked.subgroup.isna()]
        self.chance_findings = chance_findings(said.opened)
        self._answers = {
            (answer.analysis, each.scope.number): (answer, each.scope.label)
            for each in self.findings
            for answer in each.answers
        }
        self.numbers = {id_: n for n, id_ in enumerate(asked.question_id.unique(), 1)}
        if only:
            self.numbers = {id_: n for id_, n in self.numbers.items() if n in only.numbers}
        groups: dict[tuple[str, str, str], list[Any]] = {}
        for row in asked[asked.question_id.isin(self.numbers)].itertuples():
            groups.setdefault((row.analysis, row.exposure_id, row.control_set), []).append(row)
        self.evidence: list[AnalysisEvidence] = []
        for analysis in rows("analysis").itertuples():
            for own in (own for key, own in groups.items() if key[0] == analysis.analysis):
                self.evidence.append(self._evidence(analysis, own))
        self.entries = [entry for evidence in self.evidence for entry in evidence.entries]
        questions = {number: QuestionView(number, []) for number in self.numbers.values()}
        for entry in self.entries:
            questions[entry.question_number].entries.append(entry)
        self.questions = list(questions.values())
        self.surveillance = None if only else SurveillanceView.of(rows)
        self.incidence = IncidenceView.of(rows)
        self.incidence_methods = incidence_methods(self.protocol)
        self.predictions = [
            (each, ValidationView(found) if (found := each.validation) else None)
            for each in stored_predictions(rows)
        ]

    @property
    def other_controls(self) -> list[Bias]:
        """A study with both kinds of control is calibrated on one, and shows the other too."""
        rows, keys = self.rows("estimate"), ["analysis", "control_set"]
        used = rows[rows.verdict.notna() | rows.subgroup.notna()]
        passed = set(used[keys].itertuples(index=False, name=None))
        if self.only:
            theirs = rows.exposure_id.isin(self.only.exposure_ids) | rows.outcome.isin(
                {question.row.outcome for question in self.questions}
            )
            passed |= set(rows.loc[~theirs, keys].itertuples(index=False, name=None))
        sets = self.rows("calibration")[keys].itertuples(index=False, name=None)
        return [Bias(self.rows, *key) for key in sets if key not in passed]

    def by_comparison(
        self,
    ) -> Iterator[tuple[QuestionGroup, list[Finding], list[AnalysisEvidence]]]:
        every = comparisons(self.rows("estimate"))
        place = {number: k for k, each in enumerate(every) for number in each.numbers}
        findings: list[list[Finding]] = [[] for _ in every]
        evidence: list[list[AnalysisEvidence]] = [[] for _ in every]
        for finding in self.findings:
            findings[place[finding.scope.number]].append(finding)
        for each in self.evidence:
            for k in {place[entry.question_number] for entry in each.entries}:
                evidence[k].append(each)
        return zip(every, findings, evidence, strict=True)

    @property
    def methods(self) -> list[str]:
        if not self.questions:
            return []
        *most, last = study_methods(self.protocol)
        return [*most, f"{last} {blinding(self.protocol, self.unblindings)}"]

    def design_of(self, analysis: str) -> Design:
        return self._designs[self.protocol["analyses"][analysis]["design"]]

    def _evidence(self, analysis: Any, questions: list[Any]) -> AnalysisEvidence:
        name, design = analysis.analysis, self._designs[analysis.design]
        anchor = f"analysis-{len(self.evidence) + 1}"
        shared = checks(self.rows, questions[0], SHARED)
        entries = []
        for row in questions:
            number = self.numbers[row.question_id]
            answer, label = self._answers[name, number]
            # Systematic error is stored with each question, but is the same for all of them.
            own = [each for each in answer.diagnostics[len(shared) :] if each.name != "ease"]
            place = f"{anchor}-q{number}"
            entries.append(Entry(answer, row, design, number, place, own, label, self.rows))
        ease = [each for each in entries[0].answer.diagnostics if each.name == "ease"]
        return AnalysisEvidence(anchor, analysis, design, shared + ease, entries)
