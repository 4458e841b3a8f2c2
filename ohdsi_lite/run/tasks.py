"""A task as a pure function of its inputs: diagnostics, and the effects that may be computed."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from ohdsi_lite.controls.positive import RateModel, Rates, Synthesizer
from ohdsi_lite.core import Estimate, Question, Status
from ohdsi_lite.designs import DESIGNS
from ohdsi_lite.designs.contract import DiagnosticResults, Effect, Prepared, while_blinded
from ohdsi_lite.designs.inputs import StudyData, extracted
from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.io.digest import digest, seed_from
from ohdsi_lite.results.rows import estimate_columns, question_columns
from ohdsi_lite.stats.events import Events
from ohdsi_lite.store.tables import ArrayRows, ArrowTables, Record, Rows, TableBuilder
from ohdsi_lite.study.plan import Task, positive_control_of

# The tables of each question, by its id.
Answers = list[tuple[str, dict[str, Rows]]]
Map = Callable[..., Iterable[Any]]

# Loaded now, since a limit on threads reaches only the libraries that are loaded.
ANALYSES: dict[str, type[Prepared]] = {name: design.prepare for name, design in DESIGNS.items()}
Predict = Callable[[RateModel], Rates]


def run_task(
    task: Task,
    inputs: StudyData,
    *,
    shared: bool = True,
    each: Map = map,
    rates: Predict | None = None,
) -> ArrowTables:
    """Diagnose every question, and estimate the negative and positive controls.

    `shared` asks for the diagnostics that hold whatever the outcome. No number depends on `each`,
    which may spread the questions over threads, or on `rates`, which may keep the rate models.
    """
    prepared, tables = prepare(task, inputs), TableBuilder()
    predict = rates or (lambda model: model.rates(extracted(inputs.baseline).tidied.design))

    def answer(question: Question) -> Answers:
        events = inputs.events(question.outcome)
        answers = []
        if question.id not in task.settled:
            answers.append(_answer(prepared, question, events, reveal=not question.of_interest))
        if (
            question.true_rr
            and inputs.controls.positive_effect_sizes
            and not task.exposure.subgroup
        ):
            answers += _positive_controls(prepared, question, events, inputs, predict)
        return answers

    if shared:
        tables.add(_diagnosis_tables(prepared.diagnose(detailed=bool(task.of_interest))))
    return _gather(prepared, each(answer, task.questions), tables)


def run_task_given(
    task: Task, inputs: StudyData, shared: bool, rates: Mapping[str, Rates | str]
) -> tuple[ArrowTables, dict[str, RateModel]]:
    """The tables, or else the rate models that are wanted first, by their digests.

    `rates` has what such models predict, or why one cannot be fitted.
    """
    wanted = {}

    def predict(model: RateModel) -> Rates:
        if (key := digest(model)) not in rates:
            wanted[key] = model
        if isinstance(found := rates.get(key, "It is yet to be fitted."), str):
            raise NotEstimableError(found)
        return found

    tables = run_task(task, inputs, shared=shared, rates=predict)
    return {} if wanted else tables, wanted


def estimate_effects(task: Task, inputs: StudyData, *, each: Map = map) -> ArrowTables:
    """The one place where the effect of a question of interest is computed."""
    prepared = prepare(task, replace(inputs, diagnosed=True))

    def answer(question: Question) -> Answers:
        return [_answer(prepared, question, inputs.events(question.outcome), reveal=True)]

    return _gather(prepared, each(answer, task.questions), TableBuilder())


def prepare(task: Task, inputs: StudyData) -> Prepared:
    if limits := task.settings.diagnostics:
        inputs = replace(inputs, limits=limits)
    return analysis_of(task)(inputs, task.settings, task.exposure)


def analysis_of(task: Task) -> type[Prepared]:
    name = task.settings.design
    return DESIGNS[name].prepare_subgroup if task.exposure.subgroup else ANALYSES[name]


def _positive_controls(
    prepared: Prepared, parent: Question, events: Events, data: StudyData, predict: Predict
) -> Answers:
    cohorts = [*parent.exposure.arms, parent.outcome]
    seed = seed_from(data.seed, [cohort.identity for cohort in cohorts])
    shared = data.rates.get(parent.outcome.identity)
    rates = (lambda _: shared) if shared else predict
    synthesizer = Synthesizer(prepared.time_at_risk, events, data.controls, rates, seed)
    answers: Answers = []
    for rr in data.controls.positive_effect_sizes:
        question = positive_control_of(parent, rr)
        summary: Record = {
            "parent_id": parent.id,
            "outcome": parent.outcome.name,
            "true_rr": rr,
            "form": synthesizer.windows.form,
            "observed_events": synthesizer.observed_events,
        }
        try:
            control = synthesizer.synthesize(rr)
        except NotEstimableError as reason:
            answers.append((question.id, {"positive_control": [summary | {"reason": str(reason)}]}))
            continue
        summary |= {
            "achieved_rr": control.achieved_rr,
            "injected_events": control.injected.moments.size,
            "model_covariates": control.model_covariates,
        }
        _, tables = _answer(prepared, question, events.plus(control.injected), reveal=True)
        tables |= {"positive_control": [summary], "injected_outcome": data.dated(control.injected)}
        answers.append((question.id, tables))
    return answers


def _gather(prepared: Prepared, answered: Iterable[Answers], tables: TableBuilder) -> ArrowTables:
    for answers in answered:
        for question_id, rows in answers:
            tables.add(rows, question_id=question_id)
    # An analysis refers to itself, so its people's arrays would wait for a full sweep of garbage.
    vars(prepared).clear()
    return tables.as_arrow()


def _answer(
    prepared: Prepared, question: Question, events: Events, *, reveal: bool
) -> tuple[str, dict[str, Rows]]:
    """Controls and questions of interest take this one path."""
    detailed = question.of_interest
    sample = prepared.sample(events)
    diagnosis = sample.diagnose(detailed=detailed)
    row = question_columns(question) | dict(diagnosis.counts)
    tables = _diagnosis_tables(diagnosis)
    if not reveal:
        tables["diagnostic"] = [while_blinded(d).as_record() for d in diagnosis.diagnostics]
    elif detailed:  # the rest of its diagnosis was stored before it could be revealed
        tables = {"diagnostic": tables["diagnostic"]}
    if diagnosis.not_estimable:
        row |= estimate_columns(Estimate(reason=diagnosis.not_estimable))
    elif not reveal:
        row |= estimate_columns(Estimate()) | {"status": Status.BLINDED.value}
    else:
        try:
            effect = sample.estimate(detailed=detailed)
        except NotEstimableError as reason:
            effect = Effect(Estimate(reason=str(reason)))
        row |= dict(effect.counts) | estimate_columns(effect.estimate)
        tables |= effect.tables
        if profile := effect.estimate.profile:
            tables["likelihood_profile"] = ArrayRows(vars(profile))
        if (detailed or question.true_rr == 1) and not question.exposure.subgroup:
            tables["absolute_effect"] = effect.absolute()
    return question.id, tables | {"estimate": [row]}


def _diagnosis_tables(diagnosis: DiagnosticResults) -> dict[str, Rows]:
    return {"diagnostic": [d.as_record() for d in diagnosis.diagnostics], **diagnosis.tables}
