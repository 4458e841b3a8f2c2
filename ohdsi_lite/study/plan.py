"""A study spelt out: every cohort to build, and every question that each analysis answers."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import count

from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.controls.settings import ControlExposure
from ohdsi_lite.core import Cohort, Exposure, Question
from ohdsi_lite.designs import DESIGNS
from ohdsi_lite.designs.settings import AnalysisSettings
from ohdsi_lite.io.digest import short_digest
from ohdsi_lite.study.model import Benchmark, Study


@dataclass(frozen=True)
class Task:
    """One analysis of one exposure, with all its outcomes."""

    analysis: str
    settings: AnalysisSettings
    exposure: Exposure
    questions: list[Question]

    @property
    def of_interest(self) -> list[Question]:
        return [question for question in self.questions if question.of_interest]


class Plan:
    """Ids follow what is asked, so a question has the same one in every analysis and site."""

    def __init__(
        self,
        study: Study,
        concept_names: Mapping[int, str],
        left_out: Collection[int | str],
        clusters: Mapping[int, str] = {},
    ) -> None:
        """A negative control that names a concept or cohort of `left_out` is not used. `clusters`
        has a label for each control's concept that is related to another's."""
        self._clusters = clusters
        self.study, self.concept_names, self._left_out = study, concept_names, set(left_out)
        self.definitions: dict[int, CohortDefinition] = {}
        self._cohorts: dict[object, Cohort] = {}
        self._named_controls = set(study.named_controls())
        # The cohorts whose every entry is kept, under the ids that the study gives them.
        self.whole = sorted(c.cohort_id for c in study.cohorts.values() if c.cohort_id is not None)
        taken = set(self.whole)
        self._free_ids = (number for number in count(1) if number not in taken)
        asked = self._reference_set(study.benchmark) if study.benchmark else self._asked()
        self.questions = list({question.id: question for question in asked}.values())
        self.prediction_cohorts = {
            name: self._named(name)
            for prediction in study.predictions.values()
            for name in prediction.cohort_names()
        }
        for name in study.cohorts_built():
            self._named(name)
        tasks = [task for name in study.analyses for task in self._tasks(name)]
        # Tasks that share covariates follow each other, since only the latest stay in memory.
        self.tasks = sorted(tasks, key=lambda task: [arm.id for arm in task.exposure.arms])

    @property
    def cohorts(self) -> list[Cohort]:
        return list(self._cohorts.values())

    def people_needed(self) -> list[int] | None:
        """The cohorts whose people the study is about; None if it needs everybody's records."""
        if self.study.benchmark or any(task.exposure.comparator is None for task in self.tasks):
            return None
        scored = {self.prediction_cohorts[p.cohort].id for p in self.study.predictions.values()}
        return sorted({arm.id for task in self.tasks for arm in task.exposure.arms} | scored)

    def _asked(self) -> Iterator[Question]:
        study = self.study
        exposures: dict[Exposure, None] = {}
        outcomes: dict[Cohort, None] = {}
        for asked in study.questions:
            others = [
                self._named(name) if name else None for name in (asked.comparator, asked.nesting)
            ]
            exposure = _exposure(self._named(asked.target), *others)
            exposures[exposure] = None
            for outcome in map(self._named, asked.outcomes):
                outcomes[outcome] = None
                own_set = _other_exposures(outcome) if study.calibrates_on_exposures else None
                yield _question(exposure, outcome, own_set or exposure.label, None)
        for exposure in exposures:
            for concept in study.controls.negative_outcomes:
                if concept not in self._left_out:
                    yield _question(exposure, self._negative(concept), exposure.label, 1.0)
        for outcome in outcomes:
            for control in study.controls.negative_exposures:
                apart = self._left_out.isdisjoint(control.target + control.comparator)
                if apart and control.outcome in (None, outcome.name):
                    yield _question(self._control(control), outcome, _other_exposures(outcome), 1.0)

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

    def _tasks(self, analysis: str) -> Iterator[Task]:
        """The questions as this analysis sees them, without the cohorts that it ignores."""
        # Naming the primary analysis changes no number, so it must not empty the cache.
        settings = self.study.analyses[analysis].model_copy(update={"primary": False})
        comparative = DESIGNS[settings.design].needs_comparator
        by_exposure: dict[Exposure, dict[object, Question]] = {}
        for question in self.questions:
            asked = question.exposure
            if asked.comparator or not comparative:
                seen = _exposure(
                    asked.target,
                    asked.comparator if comparative else None,
                    asked.nesting if settings.nested else None,
                )
                # Controls that differ only in what is ignored are one piece of evidence.
                key = (
                    question.id
                    if question.of_interest
                    else (question.control_set, question.outcome)
                )
                by_exposure.setdefault(seen, {}).setdefault(key, replace(question, exposure=seen))
        for exposure, questions in by_exposure.items():
            yield Task(analysis, settings, exposure, list(questions.values()))


def positive_control_of(parent: Question, true_rr: float) -> Question:
    question_id = _question_id(parent.id, true_rr)
    return replace(parent, id=question_id, true_rr=true_rr, parent_id=parent.id)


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
