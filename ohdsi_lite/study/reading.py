"""Reading a study file, gathering every fault on the way."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ohdsi_lite.cdm.cohort_files import with_files_read
from ohdsi_lite.cdm.definitions import CohortDefinition
from ohdsi_lite.controls.concept_list import read_concept_ids
from ohdsi_lite.controls.settings import ControlSettings
from ohdsi_lite.designs import DESIGNS
from ohdsi_lite.designs.settings import AnalysisSettings
from ohdsi_lite.errors import InputError
from ohdsi_lite.files import read_toml
from ohdsi_lite.study.faults import suggest, validated
from ohdsi_lite.study.model import MAX_ANALYSES, QuestionSettings, Study


class Concepts(NamedTuple):
    """All in a study that must be checked against a CDM."""

    cohorts: dict[str, CohortDefinition]
    outcomes: list[str]
    controls: list[int]
    excluded: list[int]


@dataclass
class Draft:
    """The parts of a study file that are sound, so that the CDM can still find faults in them."""

    faults: list[str] = field(default_factory=list)
    cohorts: dict[str, CohortDefinition] = field(default_factory=dict)
    controls: ControlSettings = field(default_factory=ControlSettings)
    analyses: dict[str, AnalysisSettings] = field(default_factory=dict)
    study: Study | None = None

    def concepts(self) -> Concepts:
        questions = self.study.questions if self.study else []
        used = {name for question in questions for name in question.cohort_names()}
        cohorts = {n: cohort for n, cohort in self.cohorts.items() if n in used or not questions}
        return Concepts(
            cohorts,
            sorted({name for q in questions for name in q.outcomes if name in cohorts}),
            self.controls.negative_outcomes,
            sorted({c for analysis in self.analyses.values() for c in analysis.covariates.exclude}),
        )

    def finish(self) -> Study:
        if self.faults or self.study is None:
            raise InputError(self.faults)
        return self.study


def read_study(path: Path) -> Draft:
    try:
        return parse_study(read_toml(path), path.parent)
    except InputError as error:
        return Draft(error.faults)


def parse_study(raw: dict[str, Any], folder: Path) -> Draft:
    draft = Draft()
    cohorts = _tables(raw, "cohorts")
    for name, table in cohorts.items():
        _parse_cohort(name, table, folder, draft)
    _parse_controls(raw.get("controls", {}), folder, draft)
    analyses = _tables(raw, "analyses")
    for name in analyses if len(analyses) <= MAX_ANALYSES else ():
        _parse_analysis(name, analyses, draft)

    # Their faults are known, so stand-ins let the rest be checked without repeating them.
    sound: dict[str, Any] = {"controls": draft.controls}
    if cohorts:
        any_cohort = CohortDefinition(concepts=[1])
        sound["cohorts"] = {name: draft.cohorts.get(name, any_cohort) for name in cohorts}
    if analyses:
        stand_in = AnalysisSettings(design="")
        sound["analyses"] = {name: draft.analyses.get(name, stand_in) for name in analyses}
    draft.study = validated(Study, raw | sound, "", draft.faults)
    _check_questions(raw, draft)
    return draft


def _tables(raw: dict[str, Any], key: str) -> dict[str, Any]:
    return raw[key] if isinstance(raw.get(key), dict) else {}


def _parse_cohort(name: str, table: Any, folder: Path, draft: Draft) -> None:
    try:
        table = with_files_read(table, folder)
    except InputError as error:
        draft.faults += [f"cohorts.{name}: {fault}" for fault in error.faults]
        return
    if cohort := validated(CohortDefinition, table, f"cohorts.{name}", draft.faults):
        draft.cohorts[name] = cohort


def _parse_controls(table: Any, folder: Path, draft: Draft) -> None:
    if isinstance(table, dict) and isinstance(name := table.get("negative_outcomes"), str):
        try:
            concepts = read_concept_ids(folder / name.replace("\\", "/"))
        except InputError as error:
            draft.faults += [f"controls.negative_outcomes: {fault}" for fault in error.faults]
            concepts = []
        table = table | {"negative_outcomes": concepts}
    draft.controls = validated(ControlSettings, table, "controls", draft.faults) or draft.controls


def _parse_analysis(name: str, analyses: dict[str, Any], draft: Draft) -> None:
    try:
        table = _with_inherited(name, analyses, ())
    except InputError as error:
        draft.faults += error.faults
        return
    faults: list[str] = []
    settings = validated(DESIGNS[table["design"]].settings, table, "", faults)
    if settings:
        draft.analyses[name] = settings
    # An inherited fault is reported once, where it is written.
    own = analyses[name]
    for fault in faults:
        key = fault.partition(":")[0].partition(".")[0]
        if key in own or key not in table or "design" in own:
            draft.faults.append(f"analyses.{name}{'.' * bool(key)}{fault}")
        elif not any(known.endswith(fault) for known in draft.faults):
            draft.faults.append(f"analyses.{name}.{fault}")


def _with_inherited(name: str, analyses: dict[str, Any], heirs: tuple[str, ...]) -> dict[str, Any]:
    if not isinstance(analyses[name], dict):
        raise InputError(f"analyses.{name}: write a table, headed [analyses.NAME].")
    own = dict(analyses[name])
    parent, inherited = own.pop("same_as", None), {}
    if parent is not None:
        if not isinstance(parent, str) or parent not in analyses:
            advice = suggest(str(parent), [other for other in analyses if other != name])
            raise InputError(f"analyses.{name}.same_as: there is no analysis {parent!r}. {advice}")
        if parent in (*heirs, name):
            raise InputError(f"analyses.{name}.same_as: it goes round in a circle. Remove one.")
        inherited = _with_inherited(parent, analyses, (*heirs, name))
    design = own.get("design", inherited.get("design"))
    if not isinstance(design, str) or design not in DESIGNS:
        problem = "missing." if design is None else f"there is no design {design!r}."
        raise InputError(f"analyses.{name}.design: {problem} {suggest(str(design), DESIGNS)}")
    known = DESIGNS[design].settings.model_fields
    return _merged({key: value for key, value in inherited.items() if key in known}, own)


def _merged(inherited: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Tables merge key by key, unless they name different methods."""
    if "method" in own and own["method"] != inherited.get("method"):
        return own
    both_tables = {
        key: _merged(inherited[key], value)
        for key, value in own.items()
        if isinstance(value, dict) and isinstance(inherited.get(key), dict)
    }
    return inherited | own | both_tables


def _check_questions(raw: dict[str, Any], draft: Draft) -> None:
    cohorts, listed = _tables(raw, "cohorts"), raw.get("questions")
    comparative = [n for n, a in draft.analyses.items() if DESIGNS[a.design].needs_comparator]
    for number, table in enumerate(listed if isinstance(listed, list) else [], 1):
        question = validated(QuestionSettings, table, "", [])
        if question is None:
            continue
        where, names = f"questions[{number}]", question.cohort_names()
        draft.faults += [
            f"{where}: there is no cohort {name!r}. {suggest(name, cohorts)}"
            for name in names
            if name not in cohorts
        ]
        draft.faults += [
            f"{where}: {name} is named twice. Each role needs its own cohort."
            for name in dict.fromkeys(names)
            if names.count(name) > 1
        ]
        if question.comparator is None and comparative:
            draft.faults.append(f"{where}.comparator: missing, and {comparative[0]} needs one.")
