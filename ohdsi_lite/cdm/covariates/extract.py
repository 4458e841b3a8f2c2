"""Extracts the covariates of cohort entries: demographics, risk scores and their history."""

import calendar
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.cdm.cohorts.members import Members, named_entering
from ohdsi_lite.cdm.covariates.catalogue import DEMOGRAPHICS, HISTORIES, SCORES
from ohdsi_lite.cdm.covariates.from_cohorts import CovariateCohort, from_cohort
from ohdsi_lite.cdm.covariates.history import AllowedConcepts, PastRecords, concept_lists, of_rows
from ohdsi_lite.cdm.covariates.matrix import Covariates, assemble, block, indicators, measured
from ohdsi_lite.cdm.covariates.settings import CovariateSettings
from ohdsi_lite.cdm.source import Cdm
from ohdsi_lite.cdm.vocabulary import Families, concepts, ingredients, with_descendants
from ohdsi_lite.core import Integers, remembered

FEMALE = 8532
_SEXES = {8507: "Male", FEMALE: "Female"}

CHADS2 = 903
CHADS2_VASC = 904


def extract_covariates(
    cdm: Cdm,
    entries: pd.DataFrame,
    settings: CovariateSettings,
    exposures: Sequence[CohortDefinition],
    cohorts: Sequence[CovariateCohort] = (),
) -> Covariates:
    """A row for each person_id and index_day, without the concepts that define `exposures`.

    `cohorts` are those that `settings.cohorts` names.
    """
    rows = np.arange(len(entries))
    return Pasts(cdm, entries, settings).covariates(rows, settings.exclude, exposures, cohorts)


class Pasts:
    """What some entries had before their index days, read once for all the comparisons among them.

    Each comparison leaves out concepts of its own, which changes groups, counts and scores too. So
    it is the records that are kept, and not the covariates.
    """

    def __init__(self, cdm: Cdm, entries: pd.DataFrame, settings: CovariateSettings) -> None:
        self._cdm, self._entries, self._settings = cdm, entries, settings
        self._defining: dict[str, set[int]] = {}
        self._points: dict[frozenset[int], pd.DataFrame] = {}
        with self._uploaded():
            self._persons = people(cdm)
            self._records = [PastRecords(cdm, kind, len(entries), settings) for kind in HISTORIES]

    def covariates(
        self,
        rows: Integers,
        exclude: Sequence[int],
        exposures: Sequence[CohortDefinition],
        cohorts: Sequence[CovariateCohort] = (),
    ) -> Covariates:
        """What `extract_covariates` gives for those rows of the entries, under that `exclude`."""
        cdm, settings, count = self._cdm, self._settings, rows.size
        defining = set().union(
            *map(self._defined_by, exposures if settings.exclude_exposures else ())
        )
        allowed = AllowedConcepts(
            defining | _expanded(cdm, exclude, settings.exclude_descendants),
            _expanded(cdm, settings.only, settings.only_descendants) if settings.only else None,
        )
        blocks: list[Covariates] = []
        persons, entries = of_rows(self._persons, rows), self._entries.iloc[rows]
        if not settings.built.isdisjoint(DEMOGRAPHICS):
            blocks += demographics(cdm, persons, count, allowed)
        if not settings.built.isdisjoint(SCORES):
            blocks += scores(of_rows(self._points_without(defining), rows), persons, count)
        blocks = [each for each in blocks if each.reference.analysis_id.isin(settings.built).all()]
        for records in self._records:
            blocks += records.covariates(rows, allowed)
        named = zip(settings.cohorts, cohorts, strict=True)
        blocks += [from_cohort(entries, *each) for each in named]
        return assemble(blocks, count, settings.exclude_ids, settings.only_ids)

    def _uploaded(self) -> AbstractContextManager[Any]:
        rows = {
            "row_id": np.arange(len(self._entries), dtype=np.int32),
            "person_id": pa.array(self._entries["person_id"], pa.int64()),
            "index_day": pa.array(self._entries["index_day"], pa.int32()),
        }
        return self._cdm.uploaded("covariate_entry", pa.table(rows))

    def _defined_by(self, exposure: CohortDefinition) -> set[int]:
        if exposure.identity not in self._defining:
            self._defining[exposure.identity] = defining_concepts(self._cdm, exposure)
        return self._defining[exposure.identity]

    @remembered
    def _scored(self) -> pa.Table:
        definitions = list(concept_lists("scores").values())
        return self._cdm.kept.whole("scores", lambda: _scored_concepts(self._cdm, definitions))

    def _points_without(self, excluded: Set[int]) -> pd.DataFrame:
        """Drugs count for no score, so comparisons of drugs all share one query."""
        cdm, concept_ids = self._cdm, self._scored["concept_id"].to_numpy()
        left_out = frozenset(excluded).intersection(concept_ids.tolist())
        if left_out not in self._points:
            kept = self._scored.filter(~np.isin(concept_ids, list(left_out)))
            with self._uploaded(), cdm.uploaded("score_concept", kept):
                found = cdm.fetch("covariates/scores", gap=self._settings.gap_days)
            self._points[left_out] = found.to_pandas()
        return self._points[left_out]


def _expanded(cdm: Cdm, concept_ids: Sequence[int], descendants: bool) -> set[int]:
    return with_descendants(cdm, concept_ids) if descendants else set(concept_ids)


def defining_concepts(cdm: Cdm, exposure: CohortDefinition) -> set[int]:
    """The concepts that define an exposure, and so must stay out of its covariates.

    Drug covariates are by ingredient, so a product's ingredients go too. The partners of a study
    ingredient in combination products stay: they are other drugs, and often confounders.
    """
    named = named_entering(exposure)
    members = Members(cdm, [exposure]).entering(exposure)
    made_of = ingredients(cdm, members.intersection(named) | unexplained(cdm, named, members))
    explained = made_of.concept_id[made_of.ingredient_concept_id.isin(members)]
    telling = made_of[made_of.concept_id.isin(named) | ~made_of.concept_id.isin(explained)]
    added = set(telling.ingredient_concept_id) - members
    return members | with_descendants(cdm, added)


def unexplained(cdm: Cdm, named: Sequence[int], members: set[int]) -> set[int]:
    """Without the products of the named ingredients, which can be a hundred thousand."""
    own = members.intersection(named, ingredients(cdm, named).ingredient_concept_id)
    return members - with_descendants(cdm, own)


def drug_eras(cdm: Cdm, person_ids: Integers) -> pd.DataFrame:
    """Sorted rows of person_id, the ingredient's concept_id, start_day and end_day."""
    lacking = cdm.ingredients_without_eras()
    with cdm.uploaded("era_person", pa.table({"person_id": pa.array(person_ids, pa.int64())})):
        return cdm.fetch("covariates/drug_eras", without_eras=lacking).to_pandas()


def drugs_left_out(
    cdm: Cdm, target: CohortDefinition, exclude: Sequence[int], descendants: bool = True
) -> list[int]:
    """The target's own ingredients, and the concepts under `exclude`."""
    return sorted(defining_concepts(cdm, target) | _expanded(cdm, exclude, descendants))


def people(cdm: Cdm) -> pd.DataFrame:
    """The person of each entry. As in HADES, age is a difference of calendar years."""
    persons = cdm.fetch("covariates/people").to_pandas()
    months = persons.index_day.to_numpy().astype("datetime64[D]").astype("datetime64[M]")
    years, month = np.divmod(months.astype(np.int64), 12)
    return persons.assign(year=1970 + years, month=month + 1, age=1970 + years - persons.birth_year)


def demographics(
    cdm: Cdm, persons: pd.DataFrame, entries: int, allowed: AllowedConcepts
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
        ids[(ids != 0) & allowed.among(ids)]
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
    months = 100 * persons.year + persons.month
    yield one_each(
        11, months, lambda n: f"Index year and month: {n // 100}-{n % 100:02}", are_concepts=False
    )
    ages = np.zeros(entries, np.int16)
    ages[persons.row_id] = persons.age.clip(lower=0)
    yield measured(ages, 2, "Age in years")


def scores(found: pd.DataFrame, persons: pd.DataFrame, entries: int) -> Iterator[Covariates]:
    """`found` has the points that each row's conditions give."""
    is_65, is_75 = ((persons.age >= age).astype(int) for age in (65, 75))
    personal = {CHADS2: is_75, CHADS2_VASC: is_65 + is_75 + (persons.gender_concept_id == FEMALE)}
    for score in concept_lists("scores").values():
        analysis_id = score["analysis_id"]
        points = np.zeros(entries, np.int8)
        own = found[found.analysis_id == analysis_id]
        points[own.row_id] = own.points
        if analysis_id in personal:
            points[persons.row_id] += personal[analysis_id].to_numpy(np.int8)
        elif own.empty:
            continue
        yield measured(points, analysis_id, score["name"])


def scored_roots() -> list[int]:
    parts = [part for score in concept_lists("scores").values() for part in score["parts"]]
    return [each for part in parts for key in ("under", "without") for each in part.get(key, [])]


def _scored_concepts(cdm: Cdm, definitions: list[dict[str, Any]]) -> pa.Table:
    parts = [(score["analysis_id"], part) for score in definitions for part in score["parts"]]
    families = Families(cdm, scored_roots())
    mappings = cdm.fetch_once("covariates/icd9_mappings").to_pandas()
    codes = mappings.concept_code.astype(str)
    categories: dict[str, int] = {}
    rows = []
    for analysis_id, part in parts:
        is_mapped = codes.isin(part.get("icd9", []))
        if starts := tuple(part.get("icd9_starting", [])):
            is_mapped |= codes.str.startswith(starts)
        members = families.of(part.get("under", []), without=part.get("without", []))
        members.update(part.get("exactly", []), mappings.concept_id[is_mapped])
        category = categories.setdefault(part["category"], len(categories))
        rows += [(analysis_id, category, part["points"], each) for each in members]
    names = ["analysis_id", "category", "points", "concept_id"]
    return pa.table(list(np.array(rows, np.int64).reshape(-1, len(names)).T), names=names)
