"""Running a design: diagnostics for every question, and effects for those that may have one."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from functools import partial
from itertools import groupby
from typing import Any

from ohdsi_lite.controls.positive import Synthesizer
from ohdsi_lite.controls.settings import ControlSettings
from ohdsi_lite.core import Estimate, Question, Status
from ohdsi_lite.designs import DESIGNS, STAND_INS
from ohdsi_lite.designs.contract import DiagnosticResults, Effect, Prepared, while_blinded
from ohdsi_lite.designs.inputs import StudyData
from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.io.digest import seed_from
from ohdsi_lite.io.progress import Advance
from ohdsi_lite.results.rows import estimate_columns, profile_rows, question_columns
from ohdsi_lite.stats.events import Events
from ohdsi_lite.store.tables import Record, Rows, TableBuilder, Tables
from ohdsi_lite.study.plan import Task, positive_control_of

# The tables of each question, by its id.
Answers = list[tuple[str, dict[str, Rows]]]
Map = Callable[..., Iterable[Any]]

FEW_QUESTIONS = 4


class Evaluator:
    def __init__(self, data: StudyData, controls: ControlSettings, pool: Executor) -> None:
        self._data, self._controls, self._pool = data, controls, pool

    def evaluate(self, tasks: Sequence[Task], advance: Advance) -> Iterator[Tables]:
        """For each task, diagnose the questions of interest and estimate the controls.

        Threads share a task's questions, or the tasks themselves where each has only a few.
        """
        for few, run in groupby(tasks, lambda task: len(task.questions) < FEW_QUESTIONS):
            over_tasks, over_questions = (self._pool.map, map) if few else (map, self._pool.map)
            yield from over_tasks(partial(self._evaluate, over_questions, advance), run)

    def _evaluate(self, each: Map, advance: Advance, task: Task) -> Tables:
        def answer(prepared: Prepared, question: Question) -> Answers:
            events = self._data.events(question.outcome)
            own = _answer(prepared, question, events, reveal=not question.of_interest)
            more = self._positive_controls(prepared, question, events) if question.true_rr else []
            return [own, *more]

        waiting = len(task.questions)

        def compute() -> Tables:
            nonlocal waiting
            waiting, prepared, tables = 0, self._prepare(task), TableBuilder()
            shared = prepared.diagnose(detailed=bool(task.of_interest))
            tables.add(_diagnosis_tables(shared))
            _gather(each(partial(answer, prepared), task.questions), tables, advance)
            return tables.build()

        synthesis = self._controls.for_synthesis()
        tables = self._step("controls and diagnostics", task, task.questions, synthesis, compute)
        advance(waiting)
        return tables

    def reveal(self, task: Task, questions: Sequence[Question]) -> Tables:
        """The one place where the effect of a question of interest is computed."""

        def answer(prepared: Prepared, question: Question) -> Answers:
            return [_answer(prepared, question, self._data.events(question.outcome), reveal=True)]

        def compute() -> Tables:
            tables, prepared = TableBuilder(), self._prepare(task)
            _gather(self._pool.map(partial(answer, prepared), questions), tables, lambda _: None)
            return tables.build()

        return self._step("effects", task, questions, None, compute)

    def _step(
        self,
        name: str,
        task: Task,
        questions: Sequence[Question],
        more: object,
        compute: Callable[[], Tables],
    ) -> Tables:
        # A question carries the identity of each of its cohorts' definitions.
        inputs = (task.settings, questions, self._data.limits, self._data.seed, more)
        tables = self._data.cache.step(name, inputs, compute)
        keys = {"analysis": task.analysis, "exposure_id": task.exposure.id}
        return {table: frame.assign(**keys) for table, frame in tables.items()}

    def _prepare(self, task: Task) -> Prepared:
        return DESIGNS[task.settings.design].prepare(self._data, task.settings, task.exposure)

    def _positive_controls(self, prepared: Prepared, parent: Question, events: Events) -> Answers:
        settings, data = self._controls, self._data
        if not settings.positive_effect_sizes:
            return []
        cohorts = [*parent.exposure.arms, parent.outcome]
        seed = seed_from(data.seed, [cohort.identity for cohort in cohorts])
        synthesizer = Synthesizer(prepared.time_at_risk, events, settings, data.cache, seed)
        answers: Answers = []
        for rr in settings.positive_effect_sizes:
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
                summary["reason"] = str(reason)
                answers.append((question.id, {"positive_control": [summary]}))
                continue
            summary |= {
                "achieved_rr": control.achieved_rr,
                "injected_events": control.injected.moments.size,
                "model_covariates": control.model_covariates,
            }
            _, tables = _answer(prepared, question, events.plus(control.injected), reveal=True)
            tables |= {
                "positive_control": [summary],
                "injected_outcome": data.dated(control.injected),
            }
            answers.append((question.id, tables))
        return answers


def superseded(tables: Tables) -> Tables:
    """What an opened question gives takes the place of what stood in while it was blinded."""
    question = ["analysis", "exposure_id", "question_id"]
    latest: Tables = {}
    for name, key in STAND_INS.items():
        if name in tables:
            rows, keys = tables[name], [*question, key]
            place = rows.groupby(keys, sort=False, dropna=False).ngroup()
            kept = place.drop_duplicates(keep="last").sort_values().index
            latest[name] = rows.loc[kept].reset_index(drop=True)
    return tables | latest


def _gather(answered: Iterable[Answers], tables: TableBuilder, advance: Advance) -> None:
    for answers in answered:
        for question_id, rows in answers:
            tables.add(rows, question_id=question_id)
        advance(1)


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
        tables |= dict(effect.tables) | {"likelihood_profile": profile_rows(effect.estimate)}
    return question.id, tables | {"estimate": [row]}


def _diagnosis_tables(diagnosis: DiagnosticResults) -> dict[str, Rows]:
    return {"diagnostic": [d.as_record() for d in diagnosis.diagnostics], **diagnosis.tables}
