"""Sex, age, race, ethnicity, and the calendar."""

import calendar
from collections.abc import Callable, Iterator, Set

import numpy as np
import pandas as pd

from ohdsi_lite.cdm.covariates.matrix import Covariates, block, indicators
from ohdsi_lite.cdm.source import Cdm
from ohdsi_lite.cdm.vocabulary import concepts

FEMALE = 8532
_SEXES = {8507: "Male", FEMALE: "Female"}


def people(cdm: Cdm) -> pd.DataFrame:
    """The person of each entry. As in HADES, age is a difference of calendar years."""
    persons = cdm.fetch("covariates/people").to_pandas()
    months = persons.index_day.to_numpy().astype("datetime64[D]").astype("datetime64[M]")
    years, month = np.divmod(months.astype(np.int64), 12)
    return persons.assign(year=1970 + years, month=month + 1, age=1970 + years - persons.birth_year)


def demographics(
    cdm: Cdm, persons: pd.DataFrame, entries: int, excluded: Set[int]
) -> Iterator[Covariates]:
    def one_each(
        analysis_id: int, values: pd.Series, name: Callable[[int], str], *, are_concepts: bool
    ) -> Covariates:
        numbers, columns = np.unique(values, return_inverse=True)
        matrix = indicators(
            persons.row_id[values.index].to_numpy(), columns, (entries, len(numbers))
        )
        names = [name(number) for number in numbers.tolist()]
        return block(matrix, analysis_id, numbers, names, numbers if are_concepts else 0)

    sex, race, ethnicity = (
        ids[(ids != 0) & ~ids.isin(excluded)]
        for ids in (persons[f"{kind}_concept_id"] for kind in ("gender", "race", "ethnicity"))
    )
    known = concepts(cdm, pd.concat([sex, race, ethnicity]).unique()).set_index("concept_id")
    names = known.concept_name.to_dict() | _SEXES
    classes = known.concept_class_id.astype(str).str.lower()
    race = race[race.isin(known.index[classes == "race"])]
    ethnicity = ethnicity[ethnicity.isin(known.index[classes == "ethnicity"])]
    bands = persons.age[persons.age >= 0] // 5

    yield one_each(1, sex, lambda n: f"Sex: {names.get(n, f'concept {n}')}", are_concepts=True)
    yield one_each(3, bands, lambda n: f"Age: {5 * n} to {5 * n + 4}", are_concepts=False)
    yield one_each(4, race, lambda n: f"Race: {names[n]}", are_concepts=True)
    yield one_each(5, ethnicity, lambda n: f"Ethnicity: {names[n]}", are_concepts=True)
    yield one_each(6, persons.year, lambda n: f"Index year: {n}", are_concepts=False)
    yield one_each(
        7, persons.month, lambda n: f"Index month: {calendar.month_name[n]}", are_concepts=False
    )
