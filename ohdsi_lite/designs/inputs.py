"""What a design needs extracted, and what it is then given: plain data that can be pickled."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Generic, Self, TypeVar, cast

import numpy as np
import pandas as pd
from scipy.sparse import csr_array, diags_array

from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.cdm.covariates.catalogue import FLAG
from ohdsi_lite.cdm.covariates.matrix import Covariates
from ohdsi_lite.cdm.covariates.own import model_terms
from ohdsi_lite.controls.positive import Rates, RiskWindows
from ohdsi_lite.controls.settings import ControlSettings
from ohdsi_lite.core import Cohort, Flags, Integers, remembered
from ohdsi_lite.designs.settings import DiagnosticThresholds
from ohdsi_lite.stats import lasso
from ohdsi_lite.stats.events import Events, moments
from ohdsi_lite.stats.reweighting import RowLists
from ohdsi_lite.store.tables import ArrayRows, Tables

Value = TypeVar("Value")

# Stands in for the period of a day on which a person was not observed: it covers no day.
_UNOBSERVED = {"start_day": 2**30, "end_day": -(2**30), "birth_day": 0, "gender_concept_id": 0}


def span_covering(spans: pd.DataFrame, person: Integers, day: Integers) -> Integers:
    """For each person and day, the row of the span that covers it, or -1.

    `spans` has the columns person, start_day and end_day; it is sorted, and none overlap.
    """
    owner, wanted = spans.person.to_numpy(), moments(person, day)
    row = np.searchsorted(moments(owner, spans.start_day.to_numpy()), wanted, side="right") - 1
    row[np.append(moments(owner, spans.end_day.to_numpy()), -1)[row] < wanted] = -1
    return row


def _sorted(rows: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """An engine gives them in order, which is far quicker to see than to bring about."""
    tied = np.ones(max(len(rows) - 1, 0), bool)
    for key in keys:
        values = rows[key].to_numpy()
        if (tied & (values[1:] < values[:-1])).any():
            return rows.sort_values(keys)
        tied &= values[1:] == values[:-1]
    return rows


@dataclass(frozen=True, eq=False)
class Baseline:
    """The covariates of people on their index days. Models are fitted to the rows `modelled`."""

    covariates: Covariates
    modelled: Integers

    @cached_property
    def terms(self) -> Covariates:
        """The columns as models take them, to which `tidied` refers."""
        return model_terms(self.covariates, self.modelled)

    @cached_property
    def tidied(self) -> lasso.Tidied:
        matrix, reference = self.terms.matrix, self.terms.reference
        if self.modelled.size < matrix.shape[0]:
            matrix = matrix[self.modelled]
        own = pd.factorize(self.terms.sources.where(reference.analysis_id == FLAG))[0]
        groups = np.where(own < 0, reference.analysis_id, -1 - own)
        units = reference.unit.to_numpy() if "unit" in reference else None
        return lasso.tidy(matrix, groups, reference.is_binary.to_numpy(), units)

    def once(self, key: str, compute: Callable[[], Value]) -> Value:
        """For what several analyses work out from these covariates. `key` follows all else."""
        if key not in self._worked_out:
            self._worked_out[key] = compute()
        return cast(Value, self._worked_out[key])

    @remembered
    def _worked_out(self) -> dict[str, object]:
        return {}

    @remembered
    def row_lists(self) -> RowLists:
        return RowLists(self.covariates.matrix)

    @cached_property
    def by_row(self) -> csr_array:
        """Every row, tidied and scaled as the modelled ones are."""
        scale = diags_array(1 / self.tidied.scale, dtype=np.float32)
        return (self.terms.matrix[:, self.tidied.columns] @ scale).tocsr()

    @remembered
    def modelled_by_row(self) -> csr_array:
        return self.by_row[self.modelled]


@dataclass(frozen=True, eq=False)
class DrugEras:
    # Of all the study's people: person, concept_id, start_day and end_day, sorted by person.
    eras: pd.DataFrame
    # The concepts of the target, and of the analysis's excluded covariates.
    left_out: Integers


@dataclass(frozen=True, eq=False)
class PopulationSample:
    """The data hold all the target's people, and the others only if they were drawn.

    A comparison within each person needs no more than that. One between people must leave out the
    unexposed time of users who were not drawn, or users would weigh too much in it.
    """

    one_in: int
    # For each person, user or not.
    drawn: Flags
    whom: str


@dataclass(frozen=True, eq=False)
class StudyData:
    """People are numbered from 0 in the order of their ids, and dates are days since 1970."""

    person_ids: Integers
    cohorts: pd.DataFrame
    periods: pd.DataFrame
    # For each person. Those with no recorded death have a day after every other.
    death_day: Integers
    definitions: Mapping[int, CohortDefinition]
    limits: DiagnosticThresholds = field(default_factory=DiagnosticThresholds)
    controls: ControlSettings = field(default_factory=ControlSettings)
    seed: int = 1

    # None where the data are not narrowed to a sample.
    sample: PopulationSample | None = None

    # What was extracted for one task, as its `Needs` ask.
    baseline: Baseline | None = None
    other_drugs: DrugEras | None = None
    # For the rows of `baseline`: values that are no covariates, and the user's score or weight.
    unused_values: Covariates | None = None
    supplied: pd.DataFrame | None = None
    # The values of `Shared` work that has been done already, by key.
    known: Mapping[str, Any] = field(default_factory=dict)
    # By a negative control's identity, from the models that it shares with other comparisons.
    rates: Mapping[str, Rates] = field(default_factory=dict)
    # Whether the questions have their diagnostics, so that only their effects are wanted.
    diagnosed: bool = False

    @classmethod
    def of(cls, cohorts: Tables, definitions: Mapping[int, CohortDefinition], **more: Any) -> Self:
        """From the tables of `build_cohorts`, which have the CDM's person ids."""
        entries, periods = cohorts["cohort"], cohorts["observation"]
        ids = np.sort(pd.unique(np.concatenate([periods.person_id, entries.subject_id])))
        number = pd.Index(ids).get_indexer
        entries = entries.assign(person=number(entries.subject_id))
        entries = _sorted(entries, ["cohort_definition_id", "person", "start_day"])
        periods = periods.assign(person=number(periods.person_id))
        periods = _sorted(periods, ["person", "start_day"]).reset_index(drop=True)
        death_day = np.full(ids.size, 2**30, np.int32)
        if (deaths := cohorts.get("death")) is not None:
            deaths = deaths[deaths.person_id.isin(ids)]
            death_day[np.searchsorted(ids, deaths.person_id)] = deaths.death_day
        return cls(ids, entries, periods, death_day, definitions, **more)

    def sampled(self, sample: PopulationSample, target: Cohort) -> Self:
        """People keep their numbers."""
        kept = sample.drawn.copy()
        kept[self.entries(target).person.to_numpy()] = True
        cohorts, periods = (
            rows[kept[rows.person.to_numpy()]].reset_index(drop=True)
            for rows in (self.cohorts, self.periods)
        )
        return replace(self, cohorts=cohorts, periods=periods, sample=sample)

    @property
    def drawn(self) -> Flags:
        """For each person, whether they stand for the population: all do, unless it is sampled."""
        return self.sample.drawn if self.sample else np.ones(self.person_ids.size, bool)

    @property
    def among(self) -> str:
        """Ends the first step of an attrition."""
        return f", among {self.sample.whom}" if self.sample else ""

    @property
    def is_plain(self) -> bool:
        """Whether the data are plain tables, and no CDM."""
        return any(each.is_plain for each in self.definitions.values())

    def entries(self, cohort: Cohort) -> pd.DataFrame:
        """Columns person, start_day and end_day, in that order of rows."""
        return self.cohorts.iloc[self._rows_of(cohort)][["person", "start_day", "end_day"]]

    def count(self, cohort: Cohort) -> int:
        """Its entries."""
        rows = self._rows_of(cohort)
        return int(rows.stop - rows.start)

    def events(self, cohort: Cohort) -> Events:
        rows, (_, person, day) = self._rows_of(cohort), self._columns
        return Events.of(person[rows], day[rows])

    @remembered
    def _columns(self) -> list[Integers]:
        return [
            self.cohorts[key].to_numpy() for key in ("cohort_definition_id", "person", "start_day")
        ]

    def _rows_of(self, cohort: Cohort) -> slice:
        ids = self._columns[0]
        own = ids.dtype.type(cohort.id)  # or NumPy would convert the whole column
        return slice(ids.searchsorted(own), ids.searchsorted(own, "right"))

    def ids_for_seeds(self) -> Integers:
        """A draw that follows a person's id does not depend on who else is in the study."""
        return self.person_ids

    def numbered(self, rows: pd.DataFrame) -> pd.DataFrame:
        """The rows of the study's people, with `person` in place of the CDM's `person_id`."""
        rows = rows[rows.person_id.isin(self.person_ids)]
        person = np.searchsorted(self.person_ids, rows.person_id)
        return rows.drop(columns="person_id").assign(person=person)

    def dated(self, events: Events) -> ArrayRows:
        """The events with the CDM's person ids, and dates."""
        dates = events.day.astype("datetime64[D]").astype("datetime64[s]")
        return ArrayRows({"subject_id": self.person_ids[events.person], "event_date": dates})

    def periods_covering(self, person: Integers, day: Integers) -> pd.DataFrame:
        """For each person and day, the observation period with its birth day and sex."""
        row = span_covering(self.periods, person, day)
        return pd.DataFrame(
            {key: np.append(self.periods[key], none)[row] for key, none in _UNOBSERVED.items()}
        )

    def nesting_spans(self, cohort: Cohort) -> pd.DataFrame:
        """When people are in a nesting cohort. A diagnosis holds from its first record onwards."""
        entries = self.entries(cohort)
        if self.definitions[cohort.id].has_duration:
            return entries
        return entries.drop_duplicates("person").assign(end_day=2**30)


@dataclass(frozen=True)
class Shared(Generic[Value]):
    """Costly work that other tasks may want too. A task that is not given its value does it."""

    kind: str
    # A digest of what it reads, beside the people and their covariates.
    key: str
    compute: Callable[[StudyData], Value]

    def value(self, data: StudyData) -> Value:
        return data.known[self.key] if self.key in data.known else self.compute(data)


@dataclass(frozen=True, eq=False)
class Needs:
    """What one analysis of one exposure reads, beyond the cohorts."""

    # The rows of its `Baseline`. The modelled ones are those of its `TimeAtRisk`.
    person: Integers
    index_day: Integers
    modelled: Integers
    # Whether the design itself reads the covariates. If not, only rate models do.
    covariates: bool = False
    # Whether it still does once the questions are `diagnosed` and the propensity model is known.
    covariates_for_effects: bool = True
    # Of the modelled rows, where the settings name a `shared_population`.
    windows: RiskWindows | None = None
    other_drugs: bool = False
    unused_values: bool = False
    # Columns of the table of people.
    supplied: tuple[str, ...] = ()
    propensity: Shared[Tables] | None = None
    # A model that is chosen once `propensity` is known.
    refined: Shared[Tables] | None = None
    pool: Shared[Any] | None = None
    # Whether it draws people with `ids_for_seeds`, even without a `pool`.
    draws_by_id: bool = False
    # For a design that, given `known`, reads only the outcomes of its rows' people and no calendar.
    # It takes a day for each row, and gives `known` with the row's days counted from that one.
    undated: Callable[[Integers], Mapping[str, Any]] | None = None
    # What had to be worked out to say all this, for `StudyData.known`.
    known: Mapping[str, Any] = field(default_factory=dict)

    @property
    def reads_ids(self) -> bool:
        """Then it cannot run on a cluster. A pool holds the ids by which it draws."""
        return self.draws_by_id or self.pool is not None


def extracted(value: Value | None) -> Value:
    if value is None:
        raise ValueError("the task's inputs lack what its design needs")
    return value
