"""Faults between the tables of a study file: names that point at nothing, and parts that clash."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.controls.settings import ControlSettings
from ohdsi_lite.designs import DESIGNS, estimand_of
from ohdsi_lite.designs.settings import AnalysisSettings
from ohdsi_lite.io.settings import suggest, validated
from ohdsi_lite.study.model import Benchmark, QuestionSettings, Study


def reference_faults(
    raw: dict[str, Any],
    definitions: Mapping[str, CohortDefinition],
    controls: ControlSettings,
    analyses: Mapping[str, AnalysisSettings],
    benchmark: Benchmark | None,
) -> Iterator[str]:
    cohorts = list(raw["cohorts"]) if isinstance(raw.get("cohorts"), dict) else []
    comparative = [name for name, a in analyses.items() if DESIGNS[a.design].needs_comparator]
    listed = raw.get("questions", [])
    predicts = bool(raw.get("predictions"))
    if raw.get("analyses", {}) == {} and (listed or "benchmark" in raw or not predicts):
        yield f"analyses: {'must not be empty' if 'analyses' in raw else 'missing. Add it'}."
    if "benchmark" in raw:
        if predicts:
            yield "predictions: a benchmark takes none. Give them a study file of their own."
        if listed or controls.negative_outcomes or controls.negative_exposures:
            yield "benchmark: its reference set replaces questions and controls. Remove those."
    elif listed == [] and (not predicts or raw.get("analyses") or controls != ControlSettings()):
        yield "questions: missing. Add a [[questions]] table with a target and outcomes."
    outcomes: list[str] = []
    nests = False
    for number, table in enumerate(listed if isinstance(listed, list) else [], 1):
        if question := validated(QuestionSettings, table, "", []):
            outcomes += question.outcomes
            nests |= bool(question.nesting)
            yield from _question_faults(f"questions[{number}]", question, cohorts, comparative)
            yield from _span_faults(question, definitions, analyses)
            yield from _opaque_arm_faults(question, definitions)
    for name in {control.outcome for control in controls.negative_exposures}.difference(outcomes):
        if name and outcomes:
            advice = suggest(name, outcomes)
            yield f"controls.negative_exposures: no question has the outcome {name!r}. {advice}"
    yield from _primary_faults(analyses, nests=nests)
    if benchmark:
        yield from _benchmark_faults(benchmark, cohorts, list(analyses), comparative)


def blinding_faults(study: Study) -> Iterator[str]:
    """A validation shows its cohort's events, and the power diagnostic those of both arms."""
    for name, asked in study.predictions.items() if study.blind else ():
        if any(
            asked.cohort in (question.target, question.comparator)
            and asked.outcome in question.outcomes
            for question in study.questions
        ):
            yield (
                f"predictions.{name}: it would show how often {asked.outcome} follows "
                f"{asked.cohort}, which a question keeps blinded. Give it a study file of its own."
            )


def _primary_faults(analyses: Mapping[str, AnalysisSettings], *, nests: bool) -> Iterator[str]:
    tables = {
        name: settings.model_dump(mode="json", exclude_none=True)
        for name, settings in analyses.items()
        if settings.primary
    }
    firsts: dict[object, str] = {}
    for name, table in tables.items():
        first = firsts.setdefault((estimand_of(name, tables), nests and table["nested"]), name)
        if first != name:
            yield (
                f"analyses.{name}.primary: {first} is primary too, for the same population, "
                "comparator and time at risk. Keep one."
            )


def _question_faults(
    where: str, question: QuestionSettings, cohorts: list[str], comparative: list[str]
) -> Iterator[str]:
    for name, times in Counter(question.cohort_names()).items():
        if name not in cohorts:
            yield f"{where}: there is no cohort {name!r}. {suggest(name, cohorts)}"
        if times > 1:
            yield f"{where}: {name} is named twice. Each role needs its own cohort."
    if question.comparator is None and comparative:
        yield f"{where}.comparator: missing, and the analysis {comparative[0]} needs one."


def _opaque_arm_faults(
    question: QuestionSettings, definitions: Mapping[str, CohortDefinition]
) -> Iterator[str]:
    """A model that adjusts for the study's own drug adjusts its effect away."""
    for name in (question.target, question.comparator):
        arm = definitions.get(name or "")
        if arm and arm.root.is_opaque and arm.root.defined_by is None:
            while arm.subset_of:
                name, arm = arm.subset_of, arm.inputs[arm.subset_of]
            yield (
                f"cohorts.{name}.defined_by: missing. A query or a table does not show which "
                "treatment it is of, and that must stay out of the covariates. List its concepts, "
                "as in defined_by = [1308216], or write [] if no record marks an entry."
            )


def _span_faults(
    question: QuestionSettings,
    definitions: Mapping[str, CohortDefinition],
    analyses: Mapping[str, AnalysisSettings],
) -> Iterator[str]:
    """Exposures and nesting cohorts are read as spans of time, where an outcome is only a day."""
    arms = [name for name in (question.target, question.comparator) if name in definitions]
    for name in filter(None, [*arms, question.nesting]):
        keys = definitions[name].root.entry_concepts() if name in definitions else {}
        if "drugs" in keys and len(keys) > 1:
            yield (
                f"cohorts.{name}: it mixes drug eras with single days, which only an outcome can. "
                "Keep the drugs alone, or list every concept under concepts."
            )
    single_days = [name for name in arms if name and not definitions[name].has_duration]
    for analysis, settings in analyses.items() if single_days else ():
        window = getattr(settings, "time_at_risk", None)
        if window and "end" not in window.model_fields_set:
            yield (
                f"analyses.{analysis}.time_at_risk: {single_days[0]} ends on the day that it "
                'starts, so say how long people are at risk: { end = "cohort_start + 365" }.'
            )


def _benchmark_faults(
    benchmark: Benchmark, cohorts: list[str], analyses: list[str], comparative: list[str]
) -> Iterator[str]:
    for key, name in benchmark.outcomes.items():
        if name not in cohorts:
            yield f"benchmark.outcomes.{key}: there is no cohort {name!r}. {suggest(name, cohorts)}"
    for name in benchmark.own_methods.keys() & analyses:
        yield f"benchmark.own_methods.{name}: an analysis has this name. Choose another."
    if (name := benchmark.export_like or "") and analyses and name not in analyses:
        yield f"benchmark.export_like: there is no analysis {name!r}. {suggest(name, analyses)}"
    if comparative and not any(pair.comparator for pair in benchmark.reference_set):
        yield (
            f"benchmark.reference_set: the analysis {comparative[0]} needs comparators. "
            "Add a comparator_id column, or leave the analysis out."
        )
