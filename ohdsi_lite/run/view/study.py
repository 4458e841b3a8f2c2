"""A study's results, arranged as its report tells them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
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
from ohdsi_lite.run.view.conclusion import Answer, chance_findings
from ohdsi_lite.run.view.findings import Findings, checks, fullest
from ohdsi_lite.run.view.subgroups import SubgroupsView, forest_row
from ohdsi_lite.study.methods_text import blinding, study_methods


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
    absolute: pd.DataFrame  # its rows of `absolute_effect`

    @property
    def badge(self) -> str | None:
        return self.answer.forced if self.answer.overridden else None


@dataclass(frozen=True)
class AnalysisEvidence:
    """One analysis of one comparison."""

    anchor: str
    analysis: Any
    design: Design
    details: object
    bias: Bias
    shared_diagnostics: list[Diagnostic]
    entries: list[Entry]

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

    def __init__(self, rows: Lookup, designs: Mapping[str, Design] = DESIGNS) -> None:
        self.rows, self._designs = rows, designs
        self.about = next(rows("study").itertuples())
        self.protocol = json.loads(self.about.protocol)
        self.unblindings = list(rows("unblinding").itertuples())
        said = Findings(rows)
        self.findings = [each for each in said.findings if each.scope.of_everyone]
        self.subgroups = SubgroupsView(said.findings, rows)
        asked = said.asked[said.asked.subgroup.isna()]
        self.chance_findings = chance_findings(said.opened)
        self._answers = {
            (answer.analysis, each.scope.number): (answer, each.scope.label)
            for each in self.findings
            for answer in each.answers
        }
        self.numbers = {id_: n for n, id_ in enumerate(asked.question_id.unique(), 1)}
        self.evidence: list[AnalysisEvidence] = []
        for analysis in rows("analysis").itertuples():
            own = asked[asked.analysis == analysis.analysis]
            for _, questions in own.groupby(["exposure_id", "control_set"], sort=False):
                self.evidence.append(self._evidence(analysis, questions))
        used = {(each.analysis.analysis, each.bias.model.control_set) for each in self.evidence}
        within = rows("estimate").dropna(subset="subgroup")
        used |= set(zip(within.analysis, within.control_set, strict=True))
        sets = rows("calibration")[["analysis", "control_set"]].itertuples(index=False, name=None)
        # A study with both kinds of control is calibrated on one, and shows the other too.
        self.other_controls = [Bias(rows, *key) for key in sets if key not in used]
        self.entries = [entry for evidence in self.evidence for entry in evidence.entries]
        self.questions = [QuestionView(number, []) for number in self.numbers.values()]
        for entry in self.entries:
            self.questions[entry.question_number - 1].entries.append(entry)
        self.incidence = IncidenceView.of(rows)
        self.incidence_methods = incidence_methods(self.protocol)
        self.predictions = [
            (each, ValidationView(found) if (found := each.validation) else None)
            for each in stored_predictions(rows)
        ]

    @property
    def methods(self) -> list[str]:
        if not self.questions:
            return []
        *most, last = study_methods(self.protocol)
        return [*most, f"{last} {blinding(self.protocol, self.unblindings)}"]

    def design_of(self, analysis: str) -> Design:
        return self._designs[self.protocol["analyses"][analysis]["design"]]

    def _evidence(self, analysis: Any, questions: pd.DataFrame) -> AnalysisEvidence:
        name, first, design = analysis.analysis, questions.iloc[0], self._designs[analysis.design]
        anchor = f"analysis-{len(self.evidence) + 1}"
        bias = Bias(self.rows, name, first.control_set)
        shared = checks(self.rows, first, SHARED)
        entries = []
        for row in questions.itertuples():
            number = self.numbers[row.question_id]
            answer, label = self._answers[name, number]
            # Systematic error is stored with each question, but is the same for all of them.
            own = [each for each in answer.diagnostics[len(shared) :] if each.name != "ease"]
            effects = self.rows("absolute_effect", analysis=name, question_id=row.question_id)
            place = f"{anchor}-q{number}"
            entries.append(Entry(answer, row, design, number, place, own, label, effects))
        ease = [each for each in entries[0].answer.diagnostics if each.name == "ease"]
        details = design.view_of(self.rows, name, first.exposure_id)
        return AnalysisEvidence(anchor, analysis, design, details, bias, shared + ease, entries)
