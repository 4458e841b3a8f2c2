"""Faults between the tables of a study file: names that point at nothing, and parts that clash."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.controls.settings import ControlSettings
from ohdsi_lite.designs import DESIGNS, estimand_of
from ohdsi_lite.designs.settings import AnalysisSettings
from ohdsi_lite.io.settings import suggest
from ohdsi_lite.study.model import Benchmark, Study
from ohdsi_lite.study.questions import QuestionSettings, own_settings, with_own


def reference_faults(
    raw: dict[str, Any],
    questions: Sequence[tuple[str, QuestionSettings]],
    definitions: Mapping[str, CohortDefinition],
    controls: ControlSettings,
    analyses: Mapping[str, AnalysisSettings],
    benchmark: Benchmark | None,
) -> Iterator[str]:
    """`questions` are the sound ones, each with the place of its table."""
    cohorts, named = (
        dict.fromkeys(raw[key] if isinstance(raw.get(key), dict) else ())
        for key in ("cohorts", "analyses")
    )
    comparative = [name for name, a in analyses.items() if DESIGNS[a.design].needs_comparator]
    listed = raw.get("questions", [])
    yield from _missing_parts(raw, definitions, controls)
    faults: list[str] = []
    for where, question in questions:
        own = {name: each for name, each in analyses.items() if question.answered_by(name, each)}
        faults += _question_faults(where, question, cohorts)
        faults += _analysis_faults(where, question, analyses, named)
        faults += _outcome_faults(where, question, controls, own, named)
        faults += _span_faults(question, definitions, own)
        faults += _opaque_arm_faults(question, definitions)
    if not faults:
        faults += _clashes(questions, controls, analyses)
    if not faults and questions and len({where for where, _ in questions}) == len(listed):
        faults += _idle_analyses(questions, analyses)
    yield from dict.fromkeys(faults)  # the pairs of one table share theirs
    outcomes = dict.fromkeys(name for _, question in questions for name in question.outcomes)
    for name in {control.outcome for control in controls.negative_exposures}.difference(outcomes):
        if name and outcomes:
            advice = suggest(name, outcomes)
            yield f"controls.negative_exposures: no question has the outcome {name!r}. {advice}"
    yield from _covariate_cohort_faults(analyses, cohorts)
    yield from _primary_faults(analyses, [question for _, question in questions])
    if benchmark:
        yield from _benchmark_faults(benchmark, cohorts, list(analyses), comparative)


def _missing_parts(
    raw: dict[str, Any], definitions: Mapping[str, CohortDefinition], controls: ControlSettings
) -> Iterator[str]:
    listed = raw.get("questions", [])
    # These need no question.
    described = [key for key in ("predictions", "incidence") if raw.get(key)]
    if not (listed or raw.get("analyses") or described or "benchmark" in raw) and any(
        each.cohort_id is not None for each in definitions.values()
    ):
        return  # Cohorts with ids are built for their own sake.
    if raw.get("analyses", {}) == {} and (listed or "benchmark" in raw or not described):
        yield f"analyses: {'must not be empty' if 'analyses' in raw else 'missing. Add it'}."
    if "benchmark" in raw:
        for key in described:
            yield f"{key}: a benchmark takes none. Give them a study file of their own."
        if listed or controls.negative_outcomes or controls.negative_exposures:
            yield "benchmark: its reference set replaces questions and controls. Remove those."
    elif listed == [] and (not described or raw.get("analyses") or controls != ControlSettings()):
        yield "questions: missing. Add a [[questions]] table with a target and outcomes."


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


def _covariate_cohort_faults(
    analyses: Mapping[str, AnalysisSettings], cohorts: Collection[str]
) -> Iterator[str]:
    for analysis, settings in analyses.items():
        where = f"analyses.{analysis}.covariates.cohorts"
        for name in dict.fromkeys(each.cohort for each in settings.covariates.cohorts):
            if name not in cohorts:
                yield f"{where}: there is no cohort {name!r}. {suggest(name, cohorts)}"


def _primary_faults(
    analyses: Mapping[str, AnalysisSettings], questions: Sequence[QuestionSettings]
) -> Iterator[str]:
    tables = {
        name: settings.model_dump(mode="json", exclude_none=True)
        for name, settings in analyses.items()
        if settings.primary
    }
    nests = any(question.nesting for question in questions)
    firsts: dict[object, str] = {}
    for name, table in tables.items():
        estimand = estimand_of(name, tables), nests and table["nested"]
        targets = [q.target for q in questions if q.answered_by(name, analyses[name])] or [""]
        rivals = {firsts.setdefault((estimand, target), name) for target in targets} - {name}
        if rivals:
            yield (
                f"analyses.{name}.primary: {min(rivals)} is primary too, for the same population, "
                "comparator and time at risk. Keep one."
            )


def _question_faults(
    where: str, question: QuestionSettings, cohorts: Collection[str]
) -> Iterator[str]:
    if not (question.outcomes or question.negative_outcomes):
        yield f"{where}.outcomes: must not be empty."
    roles = Counter(question.cohort_names())
    if question.nesting and question.nesting not in question.arms:
        roles[question.nesting] = 1  # an indication may recur as an outcome
    for name, times in roles.items():
        if name not in cohorts:
            yield f"{where}: there is no cohort {name!r}. {suggest(name, cohorts)}"
        if times > 1:
            yield f"{where}: {name} is named twice. Each role needs its own cohort."


def _analysis_faults(
    where: str,
    question: QuestionSettings,
    analyses: Mapping[str, AnalysisSettings],
    named: Collection[str],
) -> Iterator[str]:
    """`named` has also the analyses that have faults of their own."""
    for name in question.analyses or ():
        if name not in named:
            yield f"{where}.analyses: there is no analysis {name!r}. {suggest(name, named)}"
    chosen = [name for name in question.analyses or analyses if name in analyses]
    unable = [name for name in chosen if DESIGNS[analyses[name].design].needs_comparator]
    if unable and not question.comparator and (question.analyses or len(unable) == len(named)):
        yield f"{where}.comparator: missing, and the analysis {unable[0]} needs one."


def _outcome_faults(
    where: str,
    question: QuestionSettings,
    controls: ControlSettings,
    answering: Mapping[str, AnalysisSettings],
    named: Collection[str],
) -> Iterator[str]:
    if not question.outcome_settings:
        return
    listed = question.negative_outcomes
    known = {
        *question.outcomes,
        *map(str, controls.negative_outcomes if listed is None else listed),
    }
    for outcome, own in question.outcome_settings.items():
        place, written = f"{where}.outcome_settings.{outcome}", own.written()
        if outcome not in known:
            advice = suggest(outcome, sorted(known))
            yield f"{place}: it is no outcome or negative control of the question. {advice}"
        for name in own.analyses or ():
            if name not in answering:
                advice = suggest(name, list(answering) or named)
                yield f"{place}.analyses: {name!r} does not answer the question. {advice}"
        for name in (each for each in answering if question.studies(outcome, each)):
            if lacking := sorted(written.keys() - type(answering[name]).model_fields.keys()):
                yield (
                    f"{place}.{lacking[0]}: the analysis {name} has no such setting. Under "
                    "analyses, list those that have, and ask the others in a question of their own."
                )
                continue
            faults: list[str] = []
            with_own(answering[name], written, faults)
            yield from (f"{place}, in the analysis {name}: {fault}" for fault in faults)


def _clashes(
    questions: Sequence[tuple[str, QuestionSettings]],
    controls: ControlSettings,
    analyses: Mapping[str, AnalysisSettings],
) -> Iterator[str]:
    """One analysis of one comparison has one set of covariates and controls, and one estimate of
    each outcome."""
    tables: dict[object, list[tuple[str, QuestionSettings]]] = {}
    for where, each in questions:
        tables.setdefault((each.target, each.comparator, each.nesting), []).append((where, each))
    for repeated in (each for each in tables.values() if each[1:]):
        for name, settings in analyses.items():
            firsts: dict[str, tuple[str, object]] = {}
            for where, question in repeated:
                if not question.answered_by(name, settings):
                    continue
                for what, value in _choices(question, name, settings, controls).items():
                    first, usual = firsts.setdefault(what, (where, value))
                    if value != usual:
                        yield (
                            f"{where}: {first} gives the analysis {name} the same comparison, with "
                            f"other {what}. Make them agree, or give one an analysis of its own."
                        )


def _choices(
    question: QuestionSettings, name: str, settings: AnalysisSettings, controls: ControlSettings
) -> dict[str, object]:
    def studied(outcomes: Sequence[int | str]) -> dict[int | str, object]:
        return {
            each: own_settings(settings, question.of_outcome(each).written())
            for each in outcomes
            if question.studies(each, name)
        }

    listed = question.negative_outcomes
    lists = question.exclude_covariates, question.include_covariates
    return {
        "covariates": [set(concepts or ()) for concepts in lists],
        "negative controls": studied(controls.negative_outcomes if listed is None else listed),
        **{f"settings for {each}": own for each, own in studied(question.outcomes).items()},
    }


def _idle_analyses(
    questions: Sequence[tuple[str, QuestionSettings]], analyses: Mapping[str, AnalysisSettings]
) -> Iterator[str]:
    if not any(question.outcomes for _, question in questions):
        yield "questions: none has an outcome. Add one to outcomes."
    for name, settings in analyses.items():
        if any(question.answered_by(name, settings) for _, question in questions):
            continue
        where, first = questions[0]
        if first.analyses is None and not first.answered_by(name, settings):
            yield f"{where}.comparator: missing, and the analysis {name} needs one."
        else:
            yield f"analyses.{name}: it answers no question. Give it one, or remove it."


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
    benchmark: Benchmark, cohorts: Collection[str], analyses: list[str], comparative: list[str]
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
