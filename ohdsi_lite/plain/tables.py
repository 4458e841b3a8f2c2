"""Typed plain tables, and the cohorts and covariates that a study takes from them."""

import shutil
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
from pyarrow import feather
from scipy import sparse

from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.cdm.covariates.catalogue import ANALYSIS_NAMES
from ohdsi_lite.cdm.covariates.matrix import Covariates, assemble
from ohdsi_lite.cdm.covariates.own import CODE, from_levels, from_numbers, joined, named
from ohdsi_lite.cdm.covariates.settings import CovariateSettings
from ohdsi_lite.core import Integers
from ohdsi_lite.errors import InputError
from ohdsi_lite.incidence.arithmetic import Stretches
from ohdsi_lite.io.digest import digest
from ohdsi_lite.io.settings import MAX_DAYS
from ohdsi_lite.stats.events import Events, moments, runs
from ohdsi_lite.store.tables import Tables

# Somebody of unknown age is not yet born, and so meets no limit on age.
UNBORN = 2 * MAX_DAYS


class PlainTables:
    """`people`, `covariates` and `supplied` share their rows, in order of person and start.

    Dates are days since 1970. A column that the user did not give is absent.
    """

    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self.people, self.events = tables["people"], tables["events"]
        self.columns = tables.get("covariates", self.people[[]])
        self.supplied = tables.get("supplied", self.people[[]])
        self.codes = tables.get("codes")
        self.headers: list[str] = tables["headers"].name.tolist()
        self.ids, self.person = np.unique(self.people.person_id, return_inverse=True)

    @cached_property
    def fingerprint(self) -> str:
        """It follows the content, and neither the order of the rows nor the kind of file."""
        return digest(
            {
                name: {
                    key: (each.cat.categories.tolist(), each.cat.codes.to_numpy())
                    if each.dtype == "category"
                    else each.tolist()
                    if name == "headers"
                    else each.to_numpy()
                    for key, each in rows.items()
                }
                for name, rows in self._tables.items()
                if rows.shape[1]
            }
        )

    def keep_in(self, folder: Path) -> None:
        """A DataFrame is gone by the time of unblinding, so the run keeps what it read."""
        if not (own := folder / self.fingerprint[:16]).exists():
            shutil.rmtree(unfinished := folder / "unfinished", ignore_errors=True)
            unfinished.mkdir(0o700, parents=True)
            for name, rows in self._tables.items():
                if rows.shape[1]:
                    feather.write_feather(rows, unfinished / f"{name}.arrow", compression="lz4")
            unfinished.rename(own)

    @classmethod
    def kept_in(cls, folder: Path, fingerprint: str) -> Self:
        files = (folder / fingerprint[:16]).glob("*.arrow")
        try:
            kept = cls({file.stem: feather.read_feather(file) for file in files})
            if kept.fingerprint == fingerprint:
                return kept
        except (OSError, KeyError, ValueError):
            pass
        shutil.rmtree(folder / fingerprint[:16], ignore_errors=True)
        raise InputError(f"{folder} no longer holds the run's tables. Run the study again.")

    def persons_of(self, person_id: pd.Series | Integers) -> Integers:
        """Places in `ids`, or -1."""
        return np.asarray(pd.Index(self.ids).get_indexer(person_id))

    @cached_property
    def death_day(self) -> pd.Series:
        """For each of `ids`, the earliest that is given, or NaN."""
        return self._by_person("death", np.nan).min()

    @cached_property
    def periods(self) -> pd.DataFrame:
        """Without dates of its own, observation has no start, and ends with the last `end`."""
        people = self.people
        first = people.get("observation_start", people.start * 0 + people.start.min() - MAX_DAYS)
        last = np.fmin(people.get("observation_end", people.end), self.death_day[self.person].array)
        kept = (last >= first).to_numpy()
        # With a day added, periods that touch share one, and are merged.
        spans = _merged(self.person[kept], first[kept], last[kept] + 1)
        born = self._by_person("birth_day", np.nan).first().fillna(UNBORN)
        sex = self._by_person("gender_concept_id", 0).max()
        return pd.DataFrame(
            {
                "person_id": self.ids[spans.person],
                "start_day": spans.start_day,
                "end_day": spans.end_day - 1,
                "birth_day": born.to_numpy(np.int32)[spans.person],
                "gender_concept_id": sex.to_numpy(np.int64)[spans.person],
            }
        )

    def _by_person(self, column: str, absent: float) -> "pd.core.groupby.SeriesGroupBy":
        return self.people.get(column, pd.Series(absent, self.people.index)).groupby(self.person)

    def entries(self, definition: CohortDefinition) -> pd.DataFrame:
        """Sorted rows of person, start_day and end_day. Overlapping exposures are one."""
        if definition.exposure:
            rows = self.people[self.people.exposure == definition.exposure]
            return _merged(self.person[rows.index], rows.start, rows.end)
        if definition.death:
            dead = self.death_day.dropna()
            person, day = dead.index.to_numpy(), dead.to_numpy(np.int32)
        else:
            rows = self._events_of.get(definition.outcome, np.empty(0, int))
            rows = rows[self.event_person[rows] >= 0]
            person, day = (
                self.event_person[rows],
                self.events.date.to_numpy()[rows].astype(np.int32),
            )
        return pd.DataFrame({"person": person, "start_day": day, "end_day": day})

    @cached_property
    def event_person(self) -> Integers:
        return self.persons_of(self.events.person_id)

    @cached_property
    def _events_of(self) -> dict[str | None, Integers]:
        return dict(self.events.groupby("outcome", observed=True).indices)

    def cohorts(self, definitions: Mapping[int, CohortDefinition]) -> Tables:
        """As `build_cohorts` gives them from a CDM."""
        built = {number: self.entries(each) for number, each in sorted(definitions.items())}
        entries = pd.concat(built, names=["cohort_definition_id"]).reset_index(level=0)
        entries.insert(1, "subject_id", self.ids[entries.pop("person")])
        sizes = [(number, len(rows), rows.person.nunique()) for number, rows in built.items()]
        dead = self.death_day.dropna()
        steps = ["cohort_definition_id", "step", "description", "entries", "persons"]
        return {
            "cohort": entries.reset_index(drop=True),
            "observation": self.periods,
            "death": pd.DataFrame(
                {"person_id": self.ids[dead.index], "death_day": dead.to_numpy(np.int32)}
            ),
            "size": pd.DataFrame(sizes, columns=[steps[0], *steps[3:]]),
            "steps": pd.DataFrame(columns=steps),
        }

    def eras(self) -> pd.DataFrame:
        """Every exposure, with its place among them as concept_id."""
        found = pd.concat(
            self.entries(CohortDefinition(exposure=name)).assign(concept_id=number)
            for number, name in enumerate(self.people.exposure.cat.categories)
        ).sort_values(["person", "concept_id", "start_day"], ignore_index=True)
        return found.assign(person_id=self.ids[found.pop("person")])

    def rows_of(
        self, exposures: Collection[str | None], person_id: Integers, day: Integers
    ) -> Integers:
        """For each entry into one of the exposures, its row of people.

        A study that keeps two entries of a person on one day is refused if their rows differ.
        """
        rows = np.flatnonzero(self.people.exposure.isin(exposures))
        starts = moments(self.person[rows], self.people.start.to_numpy()[rows].astype(np.int64))
        wanted = moments(self.persons_of(person_id), day)
        return rows[np.searchsorted(starts, wanted, side="right") - 1]

    def covariates(
        self, rows: Integers, settings: CovariateSettings, left_out: Collection[str] = ()
    ) -> Covariates:
        only, without = settings.columns, {*settings.exclude_columns, *left_out}
        names = [name for name in self.columns if name not in without and name in (only or [name])]
        blocks = [assemble([], rows.size, ()), *self._column_blocks(rows, names)]
        if self.codes is not None:
            blocks.append(self._code_block(self.codes, rows, without))
        return joined(blocks).narrowed(settings.exclude_ids, settings.only_ids)

    def _column_blocks(self, rows: Integers, names: list[str]) -> Iterator[Covariates]:
        for name in names:
            column = self.columns[name]
            if column.dtype == "category":
                yield from_levels(name, column.cat.codes.to_numpy()[rows], column.cat.categories)
            else:
                yield from from_numbers(name, column.to_numpy()[rows])

    def code_rows(self, codes: pd.DataFrame, rows: Integers) -> tuple[Integers, Integers]:
        """Pairs of a row of `codes` and a place in `rows` that it is for."""
        own: Integers = self.person[rows]
        wanted = self.persons_of(codes.person_id)
        if "start" in codes:
            own = moments(own, self.people.start.to_numpy()[rows].astype(np.int64))
            wanted = moments(wanted, codes.start.to_numpy(np.int64))
        order = np.argsort(own, kind="stable")
        first, last = (np.searchsorted(own[order], wanted, side) for side in ("left", "right"))
        code, place = runs(first, last - first)
        return code, order[place]

    def _code_block(self, codes: pd.DataFrame, rows: Integers, without: set[str]) -> Covariates:
        """Codes that are all FeatureExtraction's ids keep them, and so their analyses."""
        (code, place), names = self.code_rows(codes, rows), codes.code.cat.categories
        number, values = codes.code.cat.codes.to_numpy(), codes.value.to_numpy(np.float32)
        places = place.astype(np.int32), number[code].astype(np.int32)
        matrix = sparse.csc_array((values[code], places), (rows.size, len(names)))
        made = named(matrix, [CODE + name for name in names], None)
        made.reference["is_binary"] = np.bincount(number, values != 1, len(names)) == 0
        if names.str.fullmatch(r"[1-9][0-9]{3,17}").all():
            ids = names.astype(np.int64).to_numpy()
            if np.isin(ids % 1000, list(ANALYSIS_NAMES)).all():
                made.reference[["covariate_id", "analysis_id"]] = np.c_[ids, ids % 1000]
        made.reference["source"] = names.to_numpy(object)
        kept = made.of_columns(pd.Series(~names.isin(without) & (np.diff(matrix.indptr) > 0)))
        return assemble([kept], rows.size, ())


def _merged(person: Integers, start: pd.Series, end: pd.Series) -> pd.DataFrame:
    spans = Stretches.merged(person, start.to_numpy(np.int64), end.to_numpy(np.int64))
    days = {"start_day": spans.start_day, "end_day": Events(spans.last).day}
    return pd.DataFrame({"person": spans.person} | {k: v.astype(np.int32) for k, v in days.items()})
