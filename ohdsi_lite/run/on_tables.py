"""Where a run on plain tables parts from one on a CDM: in what it reads, and nowhere else."""

from dataclasses import dataclass, field
from os import PathLike
from typing import NoReturn

import numpy as np
import pandas as pd

from ohdsi_lite.cdm.covariates.matrix import Covariates
from ohdsi_lite.core import Integers
from ohdsi_lite.designs.inputs import DrugEras, extracted
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.digest import digest
from ohdsi_lite.io.table import Source
from ohdsi_lite.plain.reading import ColumnChoices, read_tables
from ohdsi_lite.plain.tables import PlainTables
from ohdsi_lite.run.extraction import Extractor
from ohdsi_lite.study.model import Study
from ohdsi_lite.study.plan import Task
from ohdsi_lite.study.reading import Draft


@dataclass(frozen=True)
class GivenTables:
    people: Source | None = None
    events: Source | None = None
    codes: Source | None = None

    def __bool__(self) -> bool:
        return any(each is not None for each in vars(self).values())

    def are_for(self, draft: Draft) -> bool:
        """Whether either the caller or the study means plain tables."""
        return bool(self) or any(each.is_plain for each in draft.cohorts.values())

    def study_of(self, draft: Draft, cdm: str | PathLike[str] | None) -> Study:
        """Raises the draft's faults, with any mismatch between the study and its data."""
        faults = list(draft.faults)
        if not self:
            faults.append(
                "cohorts: the study defines none from concepts, so it is for plain tables. Give "
                "--people and --events, or for a CDM add a [cohorts] table."
            )
        elif cdm is not None:
            faults.append("Give either --cdm, or --people and --events.")
        elif self.people is None or self.events is None:
            faults.append("Plain tables need both --people and --events.")
        elif draft.study and not draft.study.is_plain:
            faults.append(
                "cohorts: they are defined for a CDM. For plain tables remove them, and let the "
                "questions name values of exposure and outcome."
            )
        if faults:
            raise InputError(faults)
        return draft.finish()

    def read(self, study: Study) -> PlainTables:
        lists = [each.covariates for each in study.analyses.values()]
        choices = ColumnChoices(
            tuple((set(each.columns or ()), set(each.exclude_columns)) for each in lists),
            {name for each in lists for name in each.categories},
            sorted({name for each in study.analyses.values() for name in each.supplied_columns}),
        )
        return read_tables(extracted(self.people), extracted(self.events), self.codes, choices)


def no_cdm() -> NoReturn:
    raise ValueError("a run on plain tables has no CDM")


@dataclass(frozen=True)
class TableExtractor(Extractor):
    """The tables are at hand, so nothing that is read from them needs the cache."""

    tables: PlainTables = field(kw_only=True)
    # Columns that look like ids.
    left_out: list[str] = field(kw_only=True)

    def covariates(
        self, task: Task, person: Integers, index_day: Integers, among: object = None
    ) -> Covariates:
        rows, settings = self._rows(task, person, index_day), task.settings.covariates
        return self.remember(
            "covariates",
            digest(rows, settings),
            lambda: self.tables.covariates(rows, settings, self._ids(task)),
        )

    def _ids(self, task: Task) -> list[str]:
        return [name for name in self.left_out if name not in task.settings.covariates.trusted]

    def unused_values(self, task: Task, person: Integers, index_day: Integers) -> None:
        return None

    def supplied(self, task: Task, person: Integers, index_day: Integers) -> pd.DataFrame:
        return self.tables.supplied.take(self._rows(task, person, index_day))

    def other_drugs(self, task: Task) -> DrugEras:
        eras = self.remember("drug eras", "all", lambda: self.data.numbered(self.tables.eras()))
        target = self.data.definitions[task.exposure.target.id].exposure
        return DrugEras(eras, np.flatnonzero(self.tables.people.exposure.cat.categories == target))

    def _rows(self, task: Task, person: Integers, index_day: Integers) -> Integers:
        exposures = [self.data.definitions[arm.id].exposure for arm in task.exposure.arms]
        return self.tables.rows_of(exposures, self.data.person_ids[person], index_day)
