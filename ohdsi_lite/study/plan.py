"""A study spelt out: every cohort to build, and every question that each analysis answers."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import count
from typing import NamedTuple

from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.cdm.cohorts.sampling import EVERYBODY, Sampling
from ohdsi_lite.cdm.covariates.catalogue import own_id
from ohdsi_lite.controls.settings import ControlExposure
from ohdsi_lite.core import VARIANT, WITHIN, Cohort, Exposure, Question, Subgroup
from ohdsi_lite.designs import DESIGNS, words
from ohdsi_lite.designs.common.settings import PopulationSettings
from ohdsi_lite.designs.settings import EPOCH, AnalysisSettings
from ohdsi_lite.io.digest import short_digest
from ohdsi_lite.study.model import Benchmark, Study
from ohdsi_lite.study.questions import OwnSettings, QuestionSettings, merged, own_settings, with_own


@dataclass(frozen=True)
class Task:
    """One analysis of one exposure, with all its outcomes."""

    analysis: str
    settings: AnalysisSettings
    exposure: Exposure
    questions: list[Question]
    # How `settings` differ from the analysis's, for outcomes that have their own.
    own: OwnSettings = field(default_factory=dict)
    # Those of `settings.covariates.cohorts`, in that order.
    covariate_cohorts: tuple[Cohort, ...] = ()
    # Negative controls that have been estimated, so that only their positive controls are wanted.
    settled: frozenset[str] = frozenset()

    @property
    def of_interest(self) -> list[Question]:
        return [question for question in self.questions if question.of_interest]


class _Asked(NamedTuple):
    """A question for one analysis, with the settings in which it leaves that analysis."""

    question: Question
    own: OwnSettings = {}
    # The table that names its exposure, or for a control exposure its outcome.
    table: QuestionSettings | None = None


class Plan:
    """Ids follow what is asked, so a question has the same one in every analysis and site."""

    def __init__(
        self,
        study: Study,
        concept_names: Mapping[int, str],
        left_out: Collection[int | str],
        clusters: Mapping[int, str] = {},
        persons: Mapping[str, int] = {},
    ) -> None:
        """A negative control that names a concept or cohort of `left_out` is not used. `clusters`
        has a label for each control's concept that is related to another's. `persons` has the size
        of each named cohort, for the questions that set a least size."""
        self._clusters = clusters
        self.study, self.concept_names, self._left_out = study, concept_names, set(left_out)
        self.definitions: dict[int, CohortDefinition] = {}
        self._cohorts: dict[object, Cohort] = {}
        self._named_controls = set(study.named_controls())
        # The cohorts whose every entry is kept, under the ids that the study gives them.
        self.whole = sorted(c.cohort_id for c in study.cohorts.values() if c.cohort_id is not None)
        taken = set(self.whole)
        self._free_ids = (number for number in count(1) if number not in taken)
        self._tables = [table for table in study.questions if not too_small(table, persons)]
        pairs = [*map(_Asked, self._reference_set(study.benchmark))] if study.benchmark else []
        asked = {name: pairs or list(self._asked(name)) for name in study.analyses}
        every = [each for own in asked.values() for each in own] or pairs
        self.questions = list({each.question.id: each.question for each in every}.values())
        self.labels = {
            question.id: table.label
            for question, _, table in every
            if question.of_interest and table and table.label
        }
        self.prediction_cohorts = {
            name: self._named(name)
            for prediction in study.predictions.values()
            for name in prediction.cohort_names()
        }
        for name in study.cohorts_built():
            self._named(name)
        self.incidence_cohorts = {
            name: self._named(name)
            for table in study.incidence.values()
            for name in table.cohort_names()
        }
        tasks = [task for name, own in asked.items() for task in self._tasks(name, own)]
        tasks = [each for task in tasks for each in (task, *self._in_subgroups(task))]
        # Tasks that share covariates follow each other, since only the latest stay in memory.
        self.tasks = sorted(tasks, key=lambda task: [arm.id for arm in task.exposure.arms])

    @property
    def analyses(self) -> list[str]:
        """Those that have a question here, in the study's order."""
        working = {task.analysis for task in self.tasks}
        return [name for name in self.study.analyses if name in working]

    @property
    def cohorts(self) -> list[Cohort]:
        return list(self._cohorts.values())

    def given_id(self, cohort: Cohort | None) -> int | None:
        """The number that the study file gives it."""
        return self.definitions[cohort.id].cohort_id if cohort else None

    def people_needed(self) -> list[int] | None:
        """The cohorts whose people the study is about; None if anybody's records may be needed."""
        if self.study.benchmark or any(task.exposure.comparator is None for task in self.tasks):
            return None
        return self.people_named()

    def samplings(self) -> dict[tuple[str, str], Sampling]:
        """By analysis and exposure id. A benchmark's own methods are given everybody, and each look
        must hold the people of the last, so neither is sampled."""
        return {
            (task.analysis, task.exposure.id): Sampling(
                task.exposure.target.id,
                task.exposure.nesting.id if task.exposure.nesting else EVERYBODY,
                task.settings.sample_size,
                task.settings.sample_per_user,
            )
            for task in self.tasks
            if isinstance(task.settings, PopulationSettings)
            and not (self.study.benchmark or self.study.surveillance)
        }

    def people_named(self) -> list[int]:
        """The cohorts of which every person is studied."""
        scored = {self.prediction_cohorts[p.cohort].id for p in self.study.predictions.values()}
        targets = (name for table in self.study.incidence.values() for name in table.targets)
        scored |= {self.incidence_cohorts[name].id for name in targets}
        return sorted({arm.id for task in self.tasks for arm in task.exposure.arms} | scored)

    def _asked(self, analysis: str) -> Iterator[_Asked]:
        """An outcome is calibrated on controls that are estimated as it is. So for an outcome with
        settings of its own, the controls are asked again with those, as a set apart."""
        study, settings = self.study, self.study.analyses[analysis]
        of_exposures = study.calibrates_on_exposures
        exposures: dict[tuple[Exposure, str], tuple[OwnSettings, QuestionSettings]] = {}
        outcomes: dict[tuple[Cohort, str], tuple[OwnSettings, QuestionSettings]] = {}
        for table in (each for each in self._tables if each.answered_by(analysis, settings)):
            others = [
                self._named(name) if name else None for name in (table.comparator, table.nesting)
            ]
            exposure = _exposure(self._named(table.target), *others)
            named: list[int | str] = [*table.outcomes]
            if study.controls.overlapping == "as_outcome":
                named += [each for each in study.controls_of(table) if each in self._left_out]
            studied = [name for name in named if table.studies(name, analysis)]
            if not studied:  # its controls are estimated all the same
                exposures.setdefault((exposure, ""), ({}, table))
            for name in studied:
                outcome = self._negative(name)  # a name, or a control's concept
                own = own_settings(settings, table.of_outcome(name).written())
                apart = f" ({words.own_settings(own)})" if own else ""
                exposures.setdefault((exposure, apart), (own, table))
                outcomes.setdefault((outcome, apart), (own, table))
                controls = _other_exposures(outcome) if of_exposures else exposure.label
                yield _Asked(_question(exposure, outcome, controls + apart, None), own, table)
        negative = cache(self._negative)
        for (exposure, apart), (own, table) in exposures.items():
            for each in study.controls_of(table):
                if each not in self._left_out and table.studies(each, analysis):
                    question = _question(exposure, negative(each), exposure.label + apart, 1.0)
                    written = table.of_outcome(each).written()
                    its_own = own_settings(settings, merged(own, written)) if written else own
                    yield _Asked(_again(question, own), its_own, table)
        for (outcome, apart), (own, _) in outcomes.items():
            for control in study.controls.negative_exposures:
                usable = self._left_out.isdisjoint(control.target + control.comparator)
                if usable and control.outcome in (None, outcome.name):
                    controls = _other_exposures(outcome) + apart
                    question = _question(self._control(control), outcome, controls, 1.0)
                    yield _Asked(_again(question, own), own)

    def _reference_set(self, benchmark: Benchmark) -> Iterator[Question]:
        for pair in benchmark.reference_set:
            names = (pair.target_name, pair.comparator_name, pair.nesting_name)
            cohort = benchmark.outcome_cohort(pair)
            outcome = (
                self._named(cohort)
                if cohort
                else self._of("concepts", [pair.outcome_id], pair.outcome_name)
            )
            truth = None if pair.believed_effect else 1.0
            question = _question(self._control(pair, *names), outcome, pair.stratum, truth)
            yield replace(question, believed_effect=pair.believed_effect)

    def _control(
        self,
        control: ControlExposure,
        target: str | None = None,
        comparator: str | None = None,
        nesting: str | None = None,
    ) -> Exposure:
        return _exposure(
            self._of("drugs", control.target, target),
            self._of("drugs", control.comparator, comparator) if control.comparator else None,
            self._of("concepts", control.nesting, nesting) if control.nesting else None,
        )

    def _named(self, name: str) -> Cohort:
        definition = self.study.cohorts[name]
        concept = definition.sole_concept if name in self._named_controls else None
        return self._add(name, name, definition, concept)

    def _negative(self, concept: int | str) -> Cohort:
        if isinstance(concept, str):
            return self._named(concept)
        definition = self.study.controls.outcome(concept)
        name = self.concept_names.get(concept, f"concept {concept}")
        return self._add(
            ("set" if definition.sets else "concepts", concept), name, definition, concept
        )

    def _of(self, key: str, concepts: list[int], name: str | None = None) -> Cohort:
        name = name or ", ".join(self.concept_names.get(c, f"concept {c}") for c in concepts)
        definition = CohortDefinition.model_validate({key: concepts})
        return self._add((key, *concepts), name, definition, concepts[0])

    def _add(
        self, key: object, name: str, definition: CohortDefinition, concept: int | None
    ) -> Cohort:
        if key not in self._cohorts:
            number = next(self._free_ids) if definition.cohort_id is None else definition.cohort_id
            cluster, label = self._clusters.get(concept or 0), definition.label or name
            self._cohorts[key] = Cohort(
                number, name, definition.identity, concept, cluster, label, isinstance(key, str)
            )
            self.definitions[number] = definition
        return self._cohorts[key]

    def _tasks(self, analysis: str, every: list[_Asked]) -> Iterator[Task]:
        """The questions as this analysis sees them, without the cohorts that it ignores."""
        # These change no number, so they must not empty the cache.
        names = {"primary": False, "label": None, "id": None}
        settings = self.study.analyses[analysis].model_copy(update=names)
        comparative = DESIGNS[settings.design].needs_comparator
        see = cache(
            lambda asked: _exposure(
                asked.target,
                asked.comparator if comparative else None,
                asked.nesting if settings.nested else None,
            )
        )
        tasks: dict[Exposure, tuple[OwnSettings, dict[object, Question]]] = {}
        tables: dict[str, dict[int, QuestionSettings]] = defaultdict(dict)
        for question, own, table in {each.question.id: each for each in every}.values():
            if question.exposure.comparator or not comparative:
                seen = see(question.exposure)
                if own:
                    seen = replace(seen, id=seen.id + VARIANT + short_digest(own))
                if table:
                    tables[seen.id][id(table)] = table
                # Controls that differ only in what is ignored are one piece of evidence.
                key = (
                    question.id
                    if question.of_interest
                    else (question.control_set, question.outcome)
                )
                tasks.setdefault(seen, (own, {}))[1].setdefault(
                    key, replace(question, exposure=seen)
                )
        for exposure, (own, questions) in tasks.items():
            its = _with_covariates(with_own(settings, own, []), tables[exposure.id].values())
            cohorts = tuple(self._named(each.cohort) for each in its.covariates.cohorts)
            yield Task(analysis, its, exposure, list(questions.values()), own, cohorts)

    def _in_subgroups(self, task: Task) -> Iterator[Task]:
        """The same task in each, with ids and sets of controls of its own."""
        for name, asked in self.study.subgroups.items():
            if not (
                asked.studied_by(task.analysis) and (narrowed := asked.narrowed(task.settings))
            ):
                continue
            within = WITHIN + name
            exposure = replace(
                task.exposure, id=task.exposure.id + within, subgroup=self._subgroup(name)
            )
            questions = [
                replace(
                    each,
                    id=each.id + within,
                    exposure=exposure,
                    control_set=f"{each.control_set}, subgroup {name}",
                )
                for each in task.questions
            ]
            settings = task.settings if DESIGNS[task.settings.design].of_subgroup else narrowed
            yield replace(task, settings=settings, exposure=exposure, questions=questions)

    def _subgroup(self, name: str) -> Subgroup:
        asked = self.study.subgroups[name]
        first, last = asked.study_start, asked.study_end
        covariates = (asked.covariate, True), (asked.without_covariate, False)
        cohorts = (asked.cohort, True), (asked.without_cohort, False)
        # An unknown age is negative, and must meet no limit.
        youngest = -math.inf if asked.min_age is asked.max_age is None else asked.min_age or 0
        return Subgroup(
            name,
            asked.label or name,
            asked.sex,
            ages=(youngest, math.inf if asked.max_age is None else asked.max_age),
            days=(
                (first - EPOCH).days if first else -math.inf,
                (last - EPOCH).days if last else math.inf,
            ),
            covariates=tuple(
                (own_id(id_) if isinstance(id_, str) else id_, wanted)
                for id_, wanted in covariates
                if id_
            ),
            cohorts=tuple((self._named(each), wanted) for each, wanted in cohorts if each),
        )


def too_small(question: QuestionSettings, persons: Mapping[str, int]) -> bool:
    least = question.min_arm_size or 0
    return any(persons.get(arm, least) < least for arm in question.arms)


def _with_covariates(
    settings: AnalysisSettings, tables: Collection[QuestionSettings]
) -> AnalysisSettings:
    """There are several tables where an analysis ignores what tells their questions apart."""
    added = {
        "exclude": [concept for table in tables for concept in table.exclude_covariates or ()],
        "only": [concept for table in tables for concept in table.include_covariates or ()],
    }
    lists = {
        key: sorted({*getattr(settings.covariates, key), *concepts})
        for key, concepts in added.items()
        if concepts
    }
    return settings.model_copy(update={"covariates": settings.covariates.model_copy(update=lists)})


def _again(control: Question, own: OwnSettings) -> Question:
    return replace(control, id=_question_id(control.id, own)) if own else control


def positive_control_of(parent: Question, true_rr: float) -> Question:
    question_id = positive_control_id(parent, true_rr)
    return replace(parent, id=question_id, true_rr=true_rr, parent_id=parent.id)


def positive_control_id(parent: Question, true_rr: float) -> str:
    return _question_id(parent.id, true_rr)


def _key(cohort: Cohort | None) -> str | None:
    """A control's name depends on the site's vocabulary, and its definition does not."""
    if cohort is None:
        return None
    return cohort.identity if cohort.concept_id and not cohort.named else cohort.name


def _exposure(target: Cohort, comparator: Cohort | None, nesting: Cohort | None) -> Exposure:
    exposure_id = "e" + short_digest(_key(target), _key(comparator), _key(nesting))
    return Exposure(exposure_id, target, comparator, nesting)


def _question(exposure: Exposure, outcome: Cohort, control_set: str, rr: float | None) -> Question:
    return Question(_question_id(exposure.id, _key(outcome)), exposure, outcome, control_set, rr)


def _question_id(*parts: object) -> str:
    return "q" + short_digest(*parts)  # the letter keeps a spreadsheet from reading a number


def _other_exposures(outcome: Cohort) -> str:
    return f"other exposures and {outcome.name}"
