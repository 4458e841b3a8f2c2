"""Reading a study file, package or dict, gathering every fault on the way.

`read_study` gives a `Draft`. If that has no fault, it holds the `Study`, which a `Plan` spells out.
"""

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import date
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

from pydantic import BaseModel

from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition, with_files_read
from ohdsi_lite.cdm.cohorts.linking import linked
from ohdsi_lite.cdm.covariates.settings import ValueCovariate
from ohdsi_lite.controls.lists import (
    read_concepts,
    read_exposure_controls,
    read_outcome_controls,
    read_outcome_set,
    read_reference_set,
    refuse_concept_set,
)
from ohdsi_lite.controls.settings import ControlSettings, ExposureControl
from ohdsi_lite.designs import DESIGNS
from ohdsi_lite.designs.settings import AnalysisSettings, DiagnosticThresholds
from ohdsi_lite.errors import InputError
from ohdsi_lite.incidence.settings import incidence_faults
from ohdsi_lite.io.documents import read_toml
from ohdsi_lite.io.settings import suggest, validated
from ohdsi_lite.prediction.model import RiskModel
from ohdsi_lite.prediction.on_cdm.settings import PredictionSettings, prediction_faults
from ohdsi_lite.study.model import MAX_ANALYSES, MAX_COHORTS, Benchmark, Study, read_own_estimates
from ohdsi_lite.study.on_tables import for_tables, is_for_tables, source_faults, with_cohorts
from ohdsi_lite.study.package import NO_FOLDER, is_package, read_package
from ohdsi_lite.study.questions import MAX_QUESTIONS, QuestionSettings, expanded, merged
from ohdsi_lite.study.references import blinding_faults, reference_faults
from ohdsi_lite.study.strategus.files import compact, is_specification, read_specification
from ohdsi_lite.study.strategus.specification import (
    FOR_COMBINE,
    Translated,
    translate,
    translate_text,
)
from ohdsi_lite.study.strategus.synthesis import SYNTHESIS
from ohdsi_lite.study.subgroups import subgroup_faults

GivenStudy: TypeAlias = Mapping[str, Any] | str | os.PathLike[str]
_NOT_INHERITED = ("primary", "label", "id")


@dataclass(frozen=True)
class CheckInputs:
    """All that the checks against a CDM read, and so their key in the cache."""

    cohorts: dict[str, CohortDefinition]
    targets: list[str]
    comparators: list[str]
    outcomes: list[str]
    outcome_controls: list[int]
    exposure_controls: list[ExposureControl]
    excluded: list[int]
    benchmark: Benchmark | None
    packaged: bool
    named_controls: list[str]
    numbered: list[str]
    # By their place in the study file.
    values: dict[str, ValueCovariate]


@dataclass
class Draft:
    """The parts of a study file that are sound, so that the CDM can still find faults in them."""

    faults: list[str] = field(default_factory=list)
    cohorts: dict[str, CohortDefinition] = field(default_factory=dict)
    controls: ControlSettings = field(default_factory=ControlSettings)
    analyses: dict[str, AnalysisSettings] = field(default_factory=dict)
    study: Study | None = None
    # From a package, which the site may not edit.
    packaged: bool = False
    # Where the study was given as a Strategus specification, or packed from one.
    translated: Translated | None = None

    def check_inputs(self) -> CheckInputs:
        study = self.study
        questions = study.questions if study else []
        used = set(study.cohorts_built() if study else self.cohorts)
        excluded = [
            *(analysis.covariates.exclude for analysis in self.analyses.values()),
            *(question.exclude_covariates or [] for question in questions),
        ]
        cohorts = {name: cohort for name, cohort in self.cohorts.items() if name in used}
        benchmark = study.benchmark if study else None
        return CheckInputs(
            cohorts,
            sorted({question.target for question in questions}.intersection(cohorts)),
            sorted(cohorts.keys() & {question.comparator or "" for question in questions}),
            sorted({name for q in questions for name in q.outcomes}.intersection(cohorts)),
            self._control_concepts(),
            self.controls.negative_exposures,
            sorted({concept for concepts in excluded for concept in concepts}),
            benchmark and benchmark.model_copy(update={"own_methods": {}}),
            self.packaged,
            sorted(cohorts.keys() & (study.named_controls() if study else ())),
            [name for name, cohort in cohorts.items() if cohort.cohort_id is not None],
            self._values(),
        )

    def _values(self) -> dict[str, ValueCovariate]:
        """Those that analyses share are checked once."""
        firsts: dict[str, tuple[str, ValueCovariate]] = {}
        for analysis, settings in self.analyses.items():
            for name, each in settings.covariates.values.items():
                where = f"analyses.{analysis}.covariates.values.{name}"
                firsts.setdefault(each.model_dump_json(), (where, each))
        return dict(firsts.values())

    def definitions(self) -> list[CohortDefinition]:
        """All that may read more of the CDM than its usual columns."""
        asked = self.check_inputs()
        controls = asked.outcome_controls if self.controls.outcome_set else []
        return [*asked.cohorts.values(), *map(self.controls.outcome, controls)]

    def _control_concepts(self) -> list[int]:
        listed = self.study.negative_outcomes() if self.study else self.controls.negative_outcomes
        return [each for each in listed if isinstance(each, int)]

    def finish(self) -> Study:
        if self.faults or self.study is None:
            raise InputError(self.faults)
        return self.study


def read_study(study: GivenStudy, edit: Callable[[dict[str, Any]], dict[str, Any]] = dict) -> Draft:
    """`edit` puts a caller's choices over the study's own."""
    if isinstance(study, Mapping):  # Its paths are relative to the working folder.
        try:
            copy = json.loads(json.dumps(study, default=_as_in_a_file))
        except (TypeError, ValueError) as error:
            advice = "Use numbers, text, lists and dicts."
            return Draft([f"The study cannot be read: {error}. {advice}"])
        if "moduleSpecifications" in copy:
            return _from_specification(copy, Path(), edit)
        return parse_study(edit(_own(copy)), Path())
    path = Path(study)
    try:
        if is_specification(path):
            return _from_specification(read_specification(path), path, edit)
        packaged = is_package(path)
        raw = _unpacked(path) if packaged else _own(read_toml(path))
        draft = parse_study(edit(raw), path.parent)
    except InputError as error:
        return Draft(error.faults)
    draft.packaged = packaged
    return draft


def _own(raw: dict[str, Any]) -> dict[str, Any]:
    """A study that can be edited must not pass for the specification that it came from."""
    return {key: value for key, value in raw.items() if key != "specification"}


def _from_specification(
    specification: dict[str, Any], path: Path, edit: Callable[[dict[str, Any]], dict[str, Any]]
) -> Draft:
    translated = translate(specification)
    draft = parse_translation(edit(translated.titled(path)), translated)
    if draft.study:
        draft.study = draft.study.model_copy(update={"specification": compact(specification)})
    # A site that was sent a specification may no more edit it than a package.
    draft.packaged = True
    return draft


def parse_translation(raw: dict[str, Any], translated: Translated) -> Draft:
    if translated.is_empty:
        nothing = "The specification defines no cohort, so there is nothing to run."
        faults = [FOR_COMBINE if SYNTHESIS in translated.not_run else nothing]
        return Draft(translated.faults or faults, translated=translated)
    draft = parse_study(raw, NO_FOLDER)
    # What a faulty module leaves of the study would only show the same faults again.
    later = [f for f in draft.faults if not translated.faults or f.startswith("cohorts.")]
    draft.faults = translated.faults + [f"As a study file, {fault}" for fault in later]
    draft.translated = translated
    return draft


def _as_in_a_file(value: Any) -> Any:
    """What a notebook is likely to hold, such as a column of concept ids."""
    match value:
        case Mapping():
            return dict(value)
        case os.PathLike():
            return os.fspath(value)
        case date():
            return f"{value:%Y-%m-%d}"
        case BaseModel():
            return value.model_dump(mode="json", exclude_none=True)
        case _ if hasattr(value, "tolist"):
            return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")


def _unpacked(path: Path) -> dict[str, Any]:
    try:
        raw, protocol_hash = read_package(path)
        if parse_study(raw, NO_FOLDER).finish().protocol_hash != protocol_hash:
            raise InputError(
                "Its study does not have the protocol hash that it was packed with. "
                "Use the release of ohdsi-lite that packed it, or ask for a new package."
            )
    except InputError as error:
        raise InputError(f"{path}: {fault}" for fault in error.faults) from None
    return raw


def parse_study(raw: dict[str, Any], folder: Path) -> Draft:
    draft = Draft()
    if plain := is_for_tables(raw):
        raw = with_cohorts(raw, folder, draft.faults)
    cohorts = _tables(raw, "cohorts")
    for name, table in islice(cohorts.items(), MAX_COHORTS):
        _parse_cohort(name, table, folder, draft)
    draft.cohorts = linked(draft.cohorts, cohorts.keys(), draft.faults)
    _parse_controls(raw.get("controls", {}), folder, draft)
    analyses = _tables(raw, "analyses")
    whole = {
        name: _with_covariates_read(table, f"analyses.{name}.covariates", folder, draft)
        for name, table in islice(analyses.items(), MAX_ANALYSES + 1)
    }
    draft.analyses = parse_analyses(whole, draft.faults)
    limits = (
        validated(DiagnosticThresholds, raw.get("diagnostics", {}), "", [])
        or DiagnosticThresholds()
    )
    draft.analyses = {name: _with_limits(each, limits) for name, each in draft.analyses.items()}
    draft.analyses = for_tables(draft.analyses) if plain else draft.analyses
    questions = _parse_questions(raw.get("questions"), folder, draft)

    # Their faults are known, so stand-ins let the rest be checked without repeating them.
    sound: dict[str, Any] = {"controls": draft.controls}
    if isinstance(raw.get("questions"), list):
        sound["questions"] = [question for _, question in questions]
    if "benchmark" in raw:
        sound["benchmark"] = _parse_benchmark(raw["benchmark"], folder, draft)
    if cohorts:
        any_cohort = CohortDefinition(concepts=[1])
        sound["cohorts"] = {name: draft.cohorts.get(name, any_cohort) for name in cohorts}
    if analyses:
        stand_in = AnalysisSettings(design="")
        sound["analyses"] = {name: draft.analyses.get(name, stand_in) for name in analyses}
    if predictions := _tables(raw, "predictions"):
        parsed = {
            name: _parse_prediction(f"predictions.{name}", table, folder, list(cohorts), draft)
            for name, table in islice(predictions.items(), MAX_ANALYSES + 1)
        }
        sound["predictions"] = {name: each for name, each in parsed.items() if each}
    draft.study = validated(Study, raw | sound, "", draft.faults)
    draft.faults += reference_faults(
        raw, questions, draft.cohorts, draft.controls, draft.analyses, sound.get("benchmark")
    )
    if draft.study:
        draft.faults += blinding_faults(draft.study)
        draft.faults += source_faults(draft.study, draft.analyses)
        draft.faults += _subgroup_faults(draft.study)
        if draft.study.surveillance and not draft.study.analyses:
            draft.faults.append("surveillance: the study has no analysis to repeat. Remove it.")
        draft.faults += [
            f"negative_outcomes: there is no cohort {name!r}. {suggest(name, cohorts)} "
            "A concept id has no quotes."
            for name in draft.study.named_controls()
            if name not in cohorts
        ]
        draft.faults += incidence_faults(draft.study.incidence, list(cohorts), draft.cohorts)
    if draft.study and draft.study.specification:
        try:
            draft.translated = translate_text(draft.study.specification)
        except ValueError as error:
            draft.faults.append(f"specification: {error}. Ask for a new package.")
    return draft


def _subgroup_faults(study: Study) -> list[str]:
    if study.subgroups and (study.benchmark or not study.analyses):
        return ["subgroups: they are for a study's questions, and this has none. Remove them."]
    outcomes = {name for each in study.questions for name in each.outcomes if study.blind}
    blinded = outcomes | study.blinded_cohorts() if study.subgroups else ()
    return list(subgroup_faults(study.subgroups, study.analyses, study.cohorts, blinded))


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


def _with_covariates_read(table: Any, where: str, folder: Path, draft: Draft) -> Any:
    if not (isinstance(table, dict) and "covariates" in table):
        return table
    readers = dict.fromkeys(("exclude", "only"), read_concepts)
    read = _with_lists_read(table["covariates"], readers, where, folder, draft)
    return table | {"covariates": read}


def _with_limits(settings: AnalysisSettings, study: DiagnosticThresholds) -> AnalysisSettings:
    """An analysis that sets some limits takes the others from the study."""
    if (own := settings.diagnostics) is None:
        return settings
    written = {key: getattr(own, key) for key in own.model_fields_set}
    return settings.model_copy(update={"diagnostics": study.model_copy(update=written)})


def _parse_questions(listed: Any, folder: Path, draft: Draft) -> list[tuple[str, QuestionSettings]]:
    """The sound ones, each with the place of its table."""
    readers = {
        "negative_outcomes": _plain_controls,
        "exclude_covariates": read_concepts,
        "include_covariates": read_concepts,
    }
    found: list[tuple[str, QuestionSettings]] = []
    for number, table in enumerate(listed if isinstance(listed, list) else [], 1):
        where = f"questions[{number}]"
        table = _with_lists_read(table, readers, where, folder, draft)
        found += [(where, question) for question in expanded(table, where, draft.faults)]
        if max(len(found), number) > MAX_QUESTIONS:
            draft.faults.append(f"questions: is over the limit of {MAX_QUESTIONS:,}. Shorten it.")
            return []
    return found


def _plain_controls(path: Path) -> list[int]:
    refuse_concept_set(path)
    return read_outcome_controls(path)


def _parse_prediction(
    where: str, table: Any, folder: Path, cohorts: list[str], draft: Draft
) -> PredictionSettings | None:
    known = len(draft.faults)
    table = _with_lists_read(table, {"model": RiskModel.load}, where, folder, draft)
    unread, faults = len(draft.faults) > known, list[str]()
    asked = validated(PredictionSettings, table, where, faults)
    draft.faults += [f for f in faults if not (unread and f.startswith(f"{where}.model:"))]
    if asked:
        draft.faults += prediction_faults(where, asked, cohorts, draft.cohorts)
    return asked


def _parse_controls(table: Any, folder: Path, draft: Draft) -> None:
    readers = {
        "negative_outcomes": read_outcome_controls,
        "negative_exposures": read_exposure_controls,
    }
    file = table.get("negative_outcomes") if isinstance(table, dict) else None
    table = _with_lists_read(table, readers, "controls", folder, draft)
    if isinstance(file, str) and table["negative_outcomes"]:
        lines = {"outcome_set": file}
        table |= _with_lists_read(
            lines, {"outcome_set": read_outcome_set}, "controls", folder, draft
        )
    draft.controls = validated(ControlSettings, table, "controls", draft.faults) or draft.controls


def _parse_benchmark(table: Any, folder: Path, draft: Draft) -> Benchmark | None:
    known = len(draft.faults)
    table = _with_lists_read(
        table, {"reference_set": read_reference_set}, "benchmark", folder, draft
    )
    if isinstance(table, dict) and (own := _tables(table, "own_methods")):
        readers = dict.fromkeys(own, read_own_estimates)
        table["own_methods"] = _with_lists_read(
            own, readers, "benchmark.own_methods", folder, draft
        )
    unread = len(draft.faults) > known
    return None if unread else validated(Benchmark, table, "benchmark", draft.faults)


def _with_lists_read(
    table: Any, readers: Mapping[str, Callable[[Path], Any]], where: str, folder: Path, draft: Draft
) -> Any:
    """The table with the content of each file in place of its name."""
    if not isinstance(table, dict):
        return table
    table = dict(table)
    for key, read in readers.items():
        if isinstance(name := table.get(key), str):
            try:
                table[key] = read(folder / name.replace("\\", "/"))
            except InputError as error:
                draft.faults += [f"{where}.{key}: {fault}" for fault in error.faults]
                table[key] = []
    return table


def parse_analyses(tables: dict[str, Any], faults: list[str]) -> dict[str, AnalysisSettings]:
    """The sound analyses. The faults of the others are added to `faults`."""
    sound = {}
    for name in tables if len(tables) <= MAX_ANALYSES else ():
        try:
            table = _with_inherited(name, tables, ())
        except InputError as error:
            faults += error.faults
            continue
        found: list[str] = []
        if settings := validated(DESIGNS[table["design"]].settings, table, "", found):
            sound[name] = settings
        for fault in found:
            key = fault.partition(":")[0].partition(".")[0]
            inherited = key in table and key not in tables[name]
            if not (inherited and any(known.endswith(fault) for known in faults)):
                faults.append(f"analyses.{name}{'.' * bool(key)}{fault}")
    return sound


def keep_analyses(raw: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """The study file with only these analyses, or designs, each standing alone."""
    tables = raw["analyses"] if isinstance(raw.get("analyses"), dict) else {}
    if len(tables) > MAX_ANALYSES:
        return raw
    whole = {name: _with_inherited(name, tables, ()) for name in tables}
    known = [*whole, *dict.fromkeys(table["design"] for table in whole.values())]
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"--analysis: there is no {n!r}. {suggest(n, known)}" for n in unknown)
    kept = {name: t for name, t in whole.items() if name in names or t["design"] in names}
    return raw | {"analyses": kept}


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
    shared = {
        key: value for key, value in inherited.items() if key in known and key not in _NOT_INHERITED
    }
    return merged(shared, own) | {"design": design}
