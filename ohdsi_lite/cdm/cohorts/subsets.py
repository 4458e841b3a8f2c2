"""Builds subsets in rounds. A round takes the next step of every subset in one query."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import date
from typing import Any

import pyarrow as pa

from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.cdm.cohorts.steps import MAX_OFFSET, SubsetStep, SubsetWindow
from ohdsi_lite.cdm.source import Cdm

BASE_TABLE = "base_entry"
# The person's columns, by the key that tests them.
_TRAITS = {
    "sex": "gender_concept_id",
    "race": "race_concept_id",
    "ethnicity": "ethnicity_concept_id",
}
# Past any difference between two dates.
_FAR = MAX_OFFSET


@dataclass(frozen=True)
class _Stage:
    """The entries numbered `number` are those of `source` that `step` keeps."""

    number: int
    source: int
    step: SubsetStep
    others: list[int]


class Recipe:
    """All that must be built for some cohorts. What was not asked for has a negative number."""

    def __init__(self, asked: Mapping[int, CohortDefinition]) -> None:
        self.bases: dict[int, CohortDefinition] = {}
        self.rounds: list[list[_Stage]] = []
        # For a subset: the number of its base, and what each of its steps is called and numbered.
        self.trails: dict[int, tuple[int, list[tuple[str, int]]]] = {}
        self._round_of: dict[int, int] = {}
        self._unasked = 0
        self._numbers = {each.cache_key: number for number, each in asked.items()}
        for number, definition in asked.items():
            self._add(number, definition)

    def tables_with(self, stages: list[_Stage]) -> list[str]:
        """Those that hold what these stages read."""
        read = {self._round_of[n] for stage in stages for n in (stage.source, *stage.others)}
        return [_table(each) for each in sorted(read)]

    def _add(self, number: int, definition: CohortDefinition) -> int:
        if number in self._round_of:
            return number
        if definition.subset_of is None:
            self.bases[number], self._round_of[number] = definition, 0
            return number
        inputs = {name: self._input(each) for name, each in definition.inputs.items()}
        source = base = inputs[definition.subset_of]
        shown = definition.input_labels
        trail = [(f"Entries in {shown[definition.subset_of]}", base)]
        steps = definition.keep or [SubsetStep()]
        for place, step in enumerate(steps, 1):
            own = number if place == len(steps) else self._next_number()
            stage = _Stage(own, source, step, [inputs[name] for name in step.others])
            after = max(self._round_of[each] for each in (source, *stage.others))
            self.rounds += [[]] * (after == len(self.rounds))
            self.rounds[after].append(stage)
            self._round_of[own], source = after + 1, own
            words = step.describe(shown)
            trail.append((words[0].upper() + words[1:], own))
        self.trails[number] = base, trail
        return number

    def _input(self, definition: CohortDefinition) -> int:
        if (key := definition.cache_key) not in self._numbers:
            self._numbers[key] = self._next_number()
        return self._add(self._numbers[key], definition)

    def _next_number(self) -> int:
        self._unasked += 1
        return -self._unasked


@contextmanager
def staged_subsets(cdm: Cdm, recipe: Recipe) -> Iterator[list[str]]:
    """From BASE_TABLE. Gives the names of the tables that together hold every stage."""
    with ExitStack() as kept:
        for number, stages in enumerate(recipe.rounds, 1):
            steps = [stage.step for stage in stages]
            windows = max(len(step.windows) for step in steps)
            tests = {key for step in steps for key in step.model_dump(exclude_defaults=True)}
            with ExitStack() as working:
                for name, rows in _settings(stages, windows).items():
                    if rows:
                        working.enter_context(cdm.uploaded(name, pa.Table.from_pylist(rows)))
                kept.enter_context(
                    cdm.staged(
                        _table(number),
                        "cohorts/subsets",
                        tables=recipe.tables_with(stages),
                        tests=tests,
                        traits={key: column for key, column in _TRAITS.items() if key in tests},
                        windows=windows,
                    )
                )
        yield [_table(number) for number in range(len(recipe.rounds) + 1)]


def _table(round_number: int) -> str:
    return f"subset_entry_{round_number}" if round_number else BASE_TABLE


def _settings(stages: list[_Stage], windows: int) -> dict[str, list[dict[str, Any]]]:
    """The rows of the tables that sql/cohorts/subsets.sql reads."""
    return {
        "subset_step": [_step_row(stage) for stage in stages],
        "subset_trait": [
            {"step_id": stage.number, "trait": trait, "concept_id": concept}
            for stage in stages
            for trait in _TRAITS
            for concept in set(getattr(stage.step, trait) or ())
        ],
        "subset_other": [
            {"step_id": stage.number, "other_id": other} | _window_columns(stage.step, windows)
            for stage in stages
            for other in set(stage.others)
        ],
    }


def _step_row(stage: _Stage) -> dict[str, Any]:
    step = stage.step
    by_age = step.min_age is not None or step.max_age is not None
    return {
        "step_id": stage.number,
        "source_id": stage.source,
        "pick": {"first": 1, "last": -1, None: 0}[step.entry],
        "min_age": (step.min_age or 0) if by_age else -_FAR,
        "max_age": _FAR if step.max_age is None else step.max_age,
        **{f"by_{trait}": getattr(step, trait) is not None for trait in _TRAITS},
        "days_before": step.observed_days_before,
        "days_after": step.observed_days_after,
        "first_start": _day(step.start_from or date.min),
        "last_start": _day(step.start_to or date.max),
        "min_duration": step.min_duration_days,
        "cohorts_needed": len(set(stage.others)) if step.in_all else int(bool(stage.others)),
        "negated": step.negate,
    }


def _window_columns(step: SubsetStep, windows: int) -> dict[str, Any]:
    """A step with fewer windows than another is given some that always hold."""
    padded = [*step.windows, *[SubsetWindow()] * (windows - len(step.windows))]
    columns: dict[str, Any] = {}
    for number, window in enumerate(padded):
        columns |= {
            f"other_ends_{number}": window.other == "end",
            f"since_end_{number}": window.since == "end",
            f"first_day_{number}": -_FAR if window.first_day is None else window.first_day,
            f"last_day_{number}": _FAR if window.last_day is None else window.last_day,
            f"outside_{number}": window.negate,
        }
    return columns


def _day(day: date) -> int:
    return (day - date(1970, 1, 1)).days
