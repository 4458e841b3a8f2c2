"""Which people a design without a comparator studies: the target's, and a sample of the others.

Each person has a lot, which follows from their id and the study's seed alone. So the engine, which
leaves out those whom no analysis will want, and the analysis agree on who is in a sample.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ohdsi_lite.core import Integers
from ohdsi_lite.io.digest import seed_from

# A prime whose square fits in the 64 bits that every engine has.
LOTS = 2**31 - 1
# In place of a cohort's id.
EVERYBODY = -1
# The share of users whose sex and year of birth must have people enough in the sample.
SERVED = 0.9

_STRATUM = ["sex", "birth_year"]


@dataclass(frozen=True, order=True)
class Sampling:
    """What one analysis asks for. `target` and `among` are ids of cohorts."""

    target: int
    among: int
    size: int
    per_user: int

    def one_in(self, strata: pd.DataFrame) -> int | None:
        """A power of two, so that it tells little of the cohorts' sizes. None for all the data."""
        everybody, people, users = (
            strata[strata.cohort_definition_id == each].set_index(_STRATUM).people
            for each in (EVERYBODY, self.among, self.target)
        )
        if not self.size or everybody.sum() < 2 * self.size:
            return None
        most = int(people.sum()) // self.size
        if len(users := users[users.index.isin(people.index)]):
            each = np.repeat((people[users.index] // users).to_numpy(), users.to_numpy())
            most = min(most, int(np.quantile(each, 1 - SERVED, method="lower")) // self.per_user)
        if most < 2:
            return None if self.among == EVERYBODY else 1
        return 1 << (most.bit_length() - 1)


def counted_cohorts(samplings: Collection[Sampling]) -> list[int]:
    return sorted({n for each in samplings for n in (each.target, each.among)} - {EVERYBODY})


def strata_of(built: Mapping[str, pd.DataFrame], samplings: Collection[Sampling]) -> pd.DataFrame:
    """As sql/cohorts/strata.sql, for data that are all at hand."""
    people, entries = built["observation"].drop_duplicates("person_id"), built["cohort"]
    born = people.birth_day.to_numpy().astype("datetime64[D]").astype("datetime64[Y]")
    people = people.assign(sex=people.gender_concept_id, birth_year=1970 + born.astype(np.int64))
    cohorts = {EVERYBODY: people} | {
        n: people[people.person_id.isin(entries.subject_id[entries.cohort_definition_id == n])]
        for n in counted_cohorts(samplings)
    }
    counts = {n: rows.groupby(_STRATUM, dropna=False).size() for n, rows in cohorts.items()}
    return pd.concat(counts, names=["cohort_definition_id"]).reset_index(name="people")


def coefficients(seed: int) -> list[int]:
    """Of a random cubic, under which any four people's lots are independent, whatever their ids."""
    return [seed_from(seed, "lots", power) % LOTS for power in range(4)]


def lots(person_ids: Integers, seed: int) -> Integers:
    """As the macro `lot` in sql/cohorts/people.sql."""
    ids = person_ids.astype(np.int64) % LOTS
    lot = np.zeros_like(ids)
    for coefficient in coefficients(seed):
        lot = (lot * ids + coefficient) % LOTS
    return lot


def lots_drawn(one_in: int) -> int:
    """The sample is of the people whose lot is below this."""
    return LOTS // one_in
