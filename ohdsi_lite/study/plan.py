"""A study spelt out: every cohort to build, and every question that each analysis answers."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from ohdsi_lite.cdm.definitions import CohortDefinition
from ohdsi_lite.core import Cohort, Exposure, Question
from ohdsi_lite.designs import DESIGNS
from ohdsi_lite.designs.settings import AnalysisSettings
from ohdsi_lite.digest import short_digest
from ohdsi_lite.study.model import Study


@dataclass(frozen=True)
class Task:
    """One analysis of one exposure, with its outcomes of interest and negative controls."""

    analysis: str
    settings: AnalysisSettings
    exposure: Exposure
    questions: list[Question]

    @property
    def of_interest(self) -> list[Question]:
        return [question for question in self.questions if question.true_rr is None]

    @property
    def negative_controls(self) -> list[Question]:
        return [question for question in self.questions if question.true_rr is not None]


class Plan:
    def __init__(
        self, study: Study, concept_names: Mapping[int, str], left_out: Collection[int]
    ) -> None:
        """`left_out` are the negative controls that must not be used."""
        self.study, self.concept_names = study, concept_names
        self.cohorts: list[Cohort] = []
        self.definitions: dict[int, CohortDefinition] = {}
        used = {name for question in study.questions for name in question.cohort_names()}
        self._named = {n: self._add(n, d) for n, d in study.cohorts.items() if n in used}
        self._controls = [
            self._add(concept_names[concept], CohortDefinition(concepts=[concept]), concept)
            for concept in study.controls.negative_outcomes
            if concept not in left_out
        ]
        tasks = [task for name in study.analyses for task in self._tasks(name)]
        # Analyses of one exposure follow each other, since they share covariates and scores.
        exposures = {
            exposure: n for n, exposure in enumerate(dict.fromkeys(t.exposure for t in tasks))
        }
        self.tasks = sorted(tasks, key=lambda task: exposures[task.exposure])

    def people_needed(self) -> list[int] | None:
        """The cohorts whose people the study is about; None if it needs everybody's records."""
        if not all(DESIGNS[task.settings.design].needs_comparator for task in self.tasks):
            return None
        return sorted({arm.id for task in self.tasks for arm in task.exposure.arms})

    def _add(self, name: str, definition: CohortDefinition, concept: int | None = None) -> Cohort:
        identity = short_digest(definition.model_dump(exclude_defaults=True))
        cohort = Cohort(len(self.cohorts) + 1, name, identity, concept)
        self.cohorts.append(cohort)
        self.definitions[cohort.id] = definition
        return cohort

    def _tasks(self, analysis: str) -> Iterator[Task]:
        settings = self.study.analyses[analysis]
        comparative = DESIGNS[settings.design].needs_comparator
        outcomes: dict[Exposure, dict[Cohort, None]] = {}
        for asked in self.study.questions:
            comparator = asked.comparator if comparative else None
            nesting = asked.nesting if settings.nested else None
            exposure = Exposure(
                short_digest(asked.target, comparator, nesting),
                self._named[asked.target],
                self._named[comparator] if comparator else None,
                self._named[nesting] if nesting else None,
            )
            outcomes.setdefault(exposure, {}).update((self._named[o], None) for o in asked.outcomes)
        for exposure, of_interest in outcomes.items():
            questions = [_question(exposure, outcome, None) for outcome in of_interest]
            questions += [_question(exposure, control, 1.0) for control in self._controls]
            yield Task(analysis, settings, exposure, questions)


def _question(exposure: Exposure, outcome: Cohort, true_rr: float | None) -> Question:
    # Ids follow what is asked, so every site gives a question the same one.
    question_id = short_digest(exposure.id, outcome.concept_id or outcome.name)
    return Question(question_id, exposure, outcome, exposure.label, true_rr)


def positive_control_of(parent: Question, true_rr: float) -> Question:
    question_id = short_digest(parent.id, true_rr)
    return Question(
        question_id, parent.exposure, parent.outcome, parent.control_set, true_rr, parent.id
    )
