"""What a cluster's worker is told of people. Nothing goes that is not named here."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import pandas as pd

from ohdsi_lite.core import Cohort, Integers
from ohdsi_lite.designs.inputs import DrugEras, Needs, StudyData
from ohdsi_lite.io.digest import digest
from ohdsi_lite.stats.events import FOREVER, counted_from, runs
from ohdsi_lite.store.tables import ArrowTables, arrow_of, frame_of
from ohdsi_lite.study.plan import Task

# Gives a stand-in for a value that many tasks read, by its key and how to make it.
Share = Callable[[str, Callable[[], Any]], Any]

# They hold no id and no date: settings, and values by row.
_AS_THEY_ARE = ("limits", "controls", "seed", "diagnosed", "baseline", "unused_values", "rates")
_SPAN = ["person", "start_day", "end_day"]
_PERIOD = [*_SPAN, "birth_day", "gender_concept_id"]


@dataclass(frozen=True, eq=False)
class _SentData(StudyData):
    """What was held back is None or absent, so that reading it fails and gives no wrong number."""

    def ids_for_seeds(self) -> Integers:
        raise LookupError("a worker has no ids, so this task must say that it draws by them")

    def _rows_of(self, cohort: Cohort) -> slice:
        if not self.definitions[cohort.id].is_sent:  # type: ignore[attr-defined]
            raise LookupError(f"the worker was not sent the cohort {cohort.name}")
        return super()._rows_of(cohort)


@dataclass(frozen=True)
class _Outline:
    """Of a cohort's definition, whose own SQL may name tables or people."""

    has_duration: bool
    is_plain: bool
    is_sent: bool


@dataclass(frozen=True)
class _Numbers:
    """Arrives as the numbers from 0, which take the place of ids."""

    size: int

    def __reduce__(self) -> tuple[Any, ...]:
        return np.arange, (self.size,)


def by_row_only(data: StudyData) -> StudyData:
    """For a model of rows: it has no people, cohorts or days."""
    return _sent(data, {})


class Outbound:
    """One task's inputs for a worker, and the way back for its tables."""

    def __init__(self, task: Task, needs: Needs, data: StudyData, share: Share) -> None:
        self._ids, exposure = data.person_ids, task.exposure
        subgroup = exposure.subgroup
        whom = [*exposure.arms, *filter(None, [exposure.nesting])]
        read = [question.outcome for question in task.questions]
        read += [cohort for cohort, _ in subgroup.cohorts] if subgroup else []
        self._people: Integers = np.empty(0, np.int64)
        self._origin: Integers = np.empty(0, np.int32)
        if needs.undated:
            origin = np.full(self._ids.size, FOREVER, np.int32)  # for the people who are not sent
            np.minimum.at(origin, needs.person, needs.index_day.astype(np.int32))
            if subgroup and subgroup.days != (-math.inf, math.inf):
                origin[needs.person] = 0
            self._people = np.flatnonzero(origin != FOREVER)
            self._origin = origin[self._people]
            sent = {
                "known": {**data.known, **needs.undated(origin[needs.person])},
                "cohorts": _undated(_entries(data, read), origin),
                "periods": _undated(data.periods[_PERIOD], origin) if subgroup else None,
            }
        else:
            read += whom
            people = digest(data.sample, whom) if data.sample else "all"
            sent = {
                "known": data.known,
                "cohorts": _entries(data, read),
                "sample": data.sample,
                "periods": share(f"periods {people}", lambda: _bare(data.periods[_PERIOD])),
            }
        if drugs := data.other_drugs:
            eras = share("drug eras", lambda: _bare(drugs.eras[[*_SPAN, "concept_id"]]))
            sent["other_drugs"] = DrugEras(eras, drugs.left_out)
        ids = {cohort.id for cohort in read}
        sent["definitions"] = {
            id_: _Outline(each.has_duration, each.is_plain, id_ in ids)
            for id_ in ids.union(cohort.id for cohort in whom)
            for each in [data.definitions[id_]]
        }
        self.data = _sent(data, sent | {"person_ids": _Numbers(self._ids.size)})

    def restored(self, tables: ArrowTables) -> ArrowTables:
        """With ids and calendar dates in the tables that have a row for each person."""
        return {
            name: arrow_of(self._restored(frame_of(rows)))
            if "subject_id" in rows.column_names
            else rows
            for name, rows in tables.items()
        }

    def _restored(self, rows: pd.DataFrame) -> pd.DataFrame:
        person = rows.subject_id.to_numpy(np.int64)
        rows["subject_id"] = self._ids[person]
        if self._people.size:
            shift = self._origin[self._people.searchsorted(person)].astype("timedelta64[D]")
            for column in rows.select_dtypes("datetime"):
                rows[column] = rows[column].to_numpy() + shift
        return rows


def _sent(data: StudyData, sent: dict[str, Any]) -> StudyData:
    """A new field of `StudyData` fails here until it is decided whether it may go."""
    held_back = ("person_ids", "cohorts", "periods", "death_day", "definitions", "other_drugs")
    given: dict[str, Any] = dict.fromkeys(held_back) | {"known": {}, "sample": None}
    given |= {name: getattr(data, name) for name in _AS_THEY_ARE} | sent
    given["supplied"] = None if data.supplied is None else _bare(data.supplied)
    return _SentData(**{field.name: given[field.name] for field in fields(StudyData)})


def _bare(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.reset_index(drop=True)


def _entries(data: StudyData, cohorts: list[Cohort]) -> pd.DataFrame:
    ids = data.cohorts["cohort_definition_id"].to_numpy()
    wanted = np.unique(np.array([cohort.id for cohort in cohorts], ids.dtype))
    first, after = ids.searchsorted(wanted), ids.searchsorted(wanted, side="right")
    rows = runs(first, after - first)[1]
    names = ["cohort_definition_id", *_SPAN]
    return pd.DataFrame({name: data.cohorts[name].to_numpy()[rows] for name in names})


def _undated(rows: pd.DataFrame, origin: Integers) -> pd.DataFrame:
    """Of the people who have an origin, with their days counted from it."""
    own = origin[rows.person.to_numpy()]
    rows, own = _bare(rows[own != FOREVER]), own[own != FOREVER]
    days = [name for name in rows if name.endswith("_day")]
    return rows.assign(**{name: counted_from(rows[name].to_numpy(), own) for name in days})
