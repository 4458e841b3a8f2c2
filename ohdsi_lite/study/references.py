"""Faults between the tables of a study file: names that point at nothing, and parts that clash."""

from collections.abc import Iterator, Mapping
from typing import Any

from ohdsi_lite.controls.settings import ControlSettings
from ohdsi_lite.designs import DESIGNS
from ohdsi_lite.designs.settings import AnalysisSettings
from ohdsi_lite.faults import suggest, validated
from ohdsi_lite.study.benchmark import Benchmark
from ohdsi_lite.study.model import QuestionSettings


def reference_faults(
    raw: dict[str, Any],
    controls: ControlSettings,
    analyses: Mapping[str, AnalysisSettings],
    benchmark: Benchmark | None,
) -> Iterator[str]:
    cohorts = list(raw["cohorts"]) if isinstance(raw.get("cohorts"), dict) else []
    comparative = [name for name, a in analyses.items() if DESIGNS[a.design].needs_comparator]
    listed = raw.get("questions", [])
    if "benchmark" in raw:
        if listed or controls.negative_outcomes or controls.negative_exposures:
            yield "benchmark: its reference set replaces questions and controls. Remove those."
    elif listed == []:
        yield "questions: missing. Add a [[questions]] table with a target and outcomes."
    outcomes: list[str] = []
    for number, table in enumerate(listed if isinstance(listed, list) else [], 1):
        if question := validated(QuestionSettings, table, "", []):
            outcomes += question.outcomes
            yield from _question_faults(f"questions[{number}]", question, cohorts, comparative)
    for name in {control.outcome for control in controls.negative_exposures}.difference(outcomes):
        if name and outcomes:
            advice = suggest(name, outcomes)
            yield f"controls.negative_exposures: no question has the outcome {name!r}. {advice}"
    if benchmark:
        yield from _benchmark_faults(benchmark, cohorts, list(analyses), comparative)


def _question_faults(
    where: str, question: QuestionSettings, cohorts: list[str], comparative: list[str]
) -> Iterator[str]:
    names = question.cohort_names()
    for name in dict.fromkeys(names):
        if name not in cohorts:
            yield f"{where}: there is no cohort {name!r}. {suggest(name, cohorts)}"
        if names.count(name) > 1:
            yield f"{where}: {name} is named twice. Each role needs its own cohort."
    if question.comparator is None and comparative:
        yield f"{where}.comparator: missing, and the analysis {comparative[0]} needs one."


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
