"""A study's results, arranged as its report tells them."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ohdsi_lite.calibration.view import Bias, bias_sentence
from ohdsi_lite.core import UNNAMED_SITE, Check, Diagnostic
from ohdsi_lite.designs import DESIGNS, measure_of
from ohdsi_lite.designs.declaration import Design
from ohdsi_lite.incidence.view import IncidenceView, incidence_methods
from ohdsi_lite.prediction.on_cdm.view import stored_predictions
from ohdsi_lite.prediction.stats.performance import LABELS
from ohdsi_lite.prediction.validate.view import ValidationView
from ohdsi_lite.report.download import for_download
from ohdsi_lite.report.figures import Plot
from ohdsi_lite.report.forest import forest_plot
from ohdsi_lite.report.formats import arms_of, counted, exposure_of
from ohdsi_lite.report.gallery import check_anchor
from ohdsi_lite.report.lookup import SHARED, Lookup
from ohdsi_lite.run.view.across import answers_forests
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
    analysis_anchor: str
    own_diagnostics: list[Diagnostic]
    label: str  # of its estimand
    rows: Lookup

    @property
    def anchor(self) -> str:
        return f"{self.analysis_anchor}-q{self.question_number}"

    def place_of(self, diagnostic: str) -> str:
        is_own = any(each.name == diagnostic for each in self.own_diagnostics)
        return check_anchor(self.anchor if is_own else self.analysis_anchor, diagnostic)

    @cached_property
    def links(self) -> dict[str, str]:
        """By its label, where each diagnostic that does not pass is shown."""
        return {label: self.place_of(each.name) for label, each in self.answer.unmet}

    @property
    def first_unmet(self) -> str:
        return next(iter(self.links.values()), self.anchor)

    @property
    def about(self) -> dict[str, str | None]:
        """For its row of a download. Not every design has a comparator, or counts two arms."""
        return {
            "Comparator": self.row.comparator,
            "Measure": self.answer.measure,
            "People are": self.design.people,
            "Events are": self.design.events,
        }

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
    def bias_sentence(self) -> str:
        first = self.entries[0]
        keys = {"analysis": first.row.analysis, "control_set": first.row.control_set}
        return bias_sentence(first.rows.tuples("calibration", **keys)[0])

    @property
    def about(self) -> dict[str, str]:
        return {"Analysis": self.analysis.analysis} | arms_of(self.entries[0].row)

    @cached_property
    def failures(self) -> list[tuple[str, str]]:
        """The anchor and words of each diagnostic that keeps any of its questions blinded."""
        places: dict[str, dict[str, Entry]] = {}
        for entry in self.entries:
            for label, each in entry.answer.unmet:
                if each.status != Check.INCONCLUSIVE:
                    places.setdefault(label, {}).setdefault(entry.links[label], entry)
        failures = []
        for label, own in places.items():
            (place, first), *others = own.items()
            which = counted(len(own), "question") if others else f"Q{first.question_number}"
            failures.append((place, label + f" ({which})" * place.startswith(f"{first.anchor}-")))
        return failures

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
        self._asked = said.asked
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
        self._entries = {(e.answer.analysis, e.question_number): e for e in self.entries}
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
    def data_name(self) -> str:
        """A masked report has only the site's name for its data, and a site need not have one."""
        return "One site" if self._is_unnamed else str(self.about.cdm_name)

    @property
    def data_in_words(self) -> str:
        if self._is_unnamed:
            return "one site's database"
        return f"the database {'of ' * (self.about.cdm_name == self.about.site)}“{self.data_name}”"

    @property
    def _is_unnamed(self) -> bool:
        return bool(self.about.cdm_name == self.about.site == UNNAMED_SITE)

    def entry(self, analysis: str, number: int) -> Entry:
        return self._entries[analysis, number]

    def entries_of(self, finding: Finding) -> list[Entry]:
        return [self.entry(each.analysis, finding.scope.number) for each in finding.answers]

    def links(self, finding: Finding, sentence: str) -> dict[str, str]:
        """For the phrases of an answer's sentence that give a reason, where its evidence is."""
        entries = sorted(self.entries_of(finding), key=lambda e: not e.answer.cleared)
        entries.sort(key=lambda entry: not entry.answer.primary)
        named = [entry for entry in entries if f"“{entry.answer.analysis}”" in sentence]
        is_caution = sentence in finding.conclusion.cautions
        about = named if is_caution and named else entries
        first = about[0]
        links = dict.fromkeys(("its diagnostics", "their diagnostics"), first.first_unmet)
        links["the controls"] = f"{first.analysis_anchor}-bias"
        for entry in reversed(about):
            links |= entry.links
        of_controls = is_caution and ("control" in sentence or "calibrat" in sentence)
        for entry in named:
            checks = [place for label, place in entry.links.items() if label in sentence]
            if not checks or len(named) > 1:
                other = f"{entry.analysis_anchor}-bias" if of_controls else entry.anchor
                links[f"“{entry.answer.analysis}”"] = [*checks, other][0]
        return links

    def forests(self) -> list[Plot]:
        return answers_forests(self.findings)

    def download(self, *, controls: bool) -> pd.DataFrame:
        rows = self.rows("estimate") if controls else self._asked
        if controls:
            q_values = np.full(len(rows), np.nan)
            q_values[rows.verdict.notna().to_numpy()] = self._asked.cal_q
            rows = rows.assign(cal_q=q_values)
        if self.only:
            rows = rows[rows.exposure_id.isin(self.only.exposure_ids)]
        analyses = self.protocol["analyses"]
        measures = {name: measure_of(name, analyses) for name in analyses}
        designs = {name: each["design"] for name, each in analyses.items()}
        return for_download(
            rows.assign(measure=rows.analysis.map(measures), design=rows.analysis.map(designs))
        )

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
            entries.append(Entry(answer, row, design, number, anchor, own, label, self.rows))
        ease = [each for each in entries[0].answer.diagnostics if each.name == "ease"]
        return AnalysisEvidence(anchor, analysis, design, shared + ease, entries)
