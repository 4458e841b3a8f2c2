"""The people of one population as arrays, and the terms of a model made from their columns.

Terms, such as log(age) or smoker*age^2, are parsed and never run as code.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from scipy.special import logit

from ohdsi_lite.core import Flags, Floats, Integers

RISK = "risk"
YES_NO = ("0", "1")
MAX_LEVELS = 30
TEST_ONE_IN = 4
_SMALLEST_RISK = 1e-6

Columns = Mapping[str, Floats]
# The names of each categorical column's levels. Its values are places in that list.
Levels = Mapping[str, tuple[str, ...]]


@dataclass(frozen=True)
class Moments:
    mean: float
    sd: float


Shares = dict[str, float]


@dataclass(frozen=True)
class TargetSummary:
    """A yes-or-no covariate has the levels "0" and "1"."""

    n: int
    covariates: dict[str, Moments | Shares]


def mean_and_sd(values: Floats, weight: Floats) -> tuple[float, float]:
    mean = float(np.average(values, weights=weight))
    variance = np.average((values - mean) ** 2, weights=weight)
    return mean, math.sqrt(variance * values.size / max(values.size - 1, 1))


def log_odds(risk: Floats) -> Floats:
    return logit(risk.clip(_SMALLEST_RISK, 1 - _SMALLEST_RISK))


FUNCTIONS: dict[str, Callable[[Floats], Floats]] = {
    "log": np.log,
    "log1p": np.log1p,
    "logit": log_odds,
    "not": lambda values: 1 - values,
}
_FACTOR = re.compile(
    rf"(?:(?P<function>{'|'.join(FUNCTIONS)})\((?P<inner>.+)\)|(?P<plain>.+?))(?:\^(?P<power>[23]))?"
)


@dataclass(frozen=True)
class Clusters:
    """A survey's primary sampling units. A subgroup keeps them all, even those it has nobody in."""

    unit_of_row: Integers
    stratum_of_unit: Integers

    @classmethod
    def of(cls, stratum: Integers, unit: Integers) -> "Clusters":
        """A stratum of one unit shows no variance, so such strata are merged."""
        units, unit_of_row = np.unique(np.c_[stratum, unit], axis=0, return_inverse=True)
        _, strata, sizes = np.unique(units[:, 0], return_inverse=True, return_counts=True)
        lone = sizes[strata] == 1
        if lone.any():
            strata[lone] = strata[lone][0] if lone.sum() > 1 else np.argmax(sizes)
        return cls(unit_of_row.ravel(), np.unique(strata, return_inverse=True)[1])

    def redraw(self, rng: np.random.Generator) -> Floats:
        """Rao and Wu's rescaled bootstrap. Drawing both of two units would halve the variance."""
        factor = np.zeros(self.stratum_of_unit.size)
        order = np.argsort(self.stratum_of_unit, kind="stable")
        for units in np.split(order, np.cumsum(np.bincount(self.stratum_of_unit))[:-1]):
            drawn = np.bincount(rng.integers(units.size, size=units.size - 1), minlength=units.size)
            factor[units] = drawn * units.size / (units.size - 1)
        return factor[self.unit_of_row]


@dataclass(frozen=True)
class PersonRows:
    """`columns` holds the covariates, and the risk if one is given. NaN is a missing value."""

    columns: Columns
    levels: Levels
    weight: Floats
    outcome: Floats  # all NaN in a target, and NaN for those lost before the horizon
    is_test: Flags | None = None
    clusters: Clusters | None = None
    time: Floats | None = None  # of the event, death or loss; infinite for those who outlast it
    of_loss: tuple[Floats, ...] = ()  # columns that serve only the model of loss

    def __len__(self) -> int:
        return self.weight.size

    @property
    def lost(self) -> Flags:
        return np.isnan(self.outcome) & (self.time is not None)

    def rows(self, chosen: Flags | Integers) -> "PersonRows":
        clusters = self.clusters
        return PersonRows(
            {name: values[chosen] for name, values in self.columns.items()},
            self.levels,
            self.weight[chosen],
            self.outcome[chosen],
            None if self.is_test is None else self.is_test[chosen],
            clusters and replace(clusters, unit_of_row=clusters.unit_of_row[chosen]),
            None if self.time is None else self.time[chosen],
            tuple(values[chosen] for values in self.of_loss),
        )

    def in_order(self) -> "PersonRows":
        """Sorted by content, so that random draws do not follow the order of a file."""
        keys = [self.columns[name] for name in by_name(self.columns)] + [self.outcome, self.weight]
        if self.is_test is not None:
            keys.append(1.0 * self.is_test)
        if self.clusters:
            keys.append(1.0 * self.clusters.unit_of_row)
        if self.time is not None:
            keys += [self.time, *self.of_loss]
        return self.rows(np.lexsort(keys))

    def split(self, rng: np.random.Generator) -> "PersonRows":
        """Test rows at random, with their share of the events, unless they are marked already."""
        if self.is_test is not None:
            return self
        is_test = np.zeros(len(self), dtype=bool)
        is_test[np.lexsort((rng.random(len(self)), self.outcome))[::TEST_ONE_IN]] = True
        return replace(self, is_test=is_test)

    def redraw(self, rng: np.random.Generator) -> Floats:
        """How many times each row counts in one bootstrap sample."""
        if self.clusters:
            return self.clusters.redraw(rng)
        return 1.0 * np.bincount(rng.integers(len(self), size=len(self)), minlength=len(self))


def by_name(columns: Columns) -> list[str]:
    """An order that a file's layout cannot change."""
    return sorted(columns, key=str.casefold)


def holds_concepts(column: str) -> bool:
    """Concept ids are numbers that name categories."""
    return column.lower().replace("_", "").endswith("conceptid")


def indicators(codes: Floats, levels: tuple[str, ...]) -> Floats:
    """A column for each level but the first."""
    return 1.0 * (codes[:, None] == np.arange(1, len(levels)))


@dataclass(frozen=True)
class TermFactor:
    column: str
    function: str = ""
    power: int = 1

    def __str__(self) -> str:
        name = f"{self.function}({self.column})" if self.function else self.column
        return name if self.power == 1 else f"{name}^{self.power}"

    def expand(self, sample: PersonRows) -> list[tuple[str, Floats]]:
        values, levels = sample.columns[self.column], sample.levels.get(self.column, ())
        if levels and levels != YES_NO:
            names = [f"{self.column}={level}" for level in levels[1:]]
            return list(zip(names, indicators(values, levels).T, strict=True))
        if self.function:
            values = FUNCTIONS[self.function](values)
        return [(str(self), values**self.power)]


Term = tuple[TermFactor, ...]


def parse_term(text: str) -> Term:
    """The columns are named as they were typed."""
    factors = []
    for part in text.split("*"):
        found = _FACTOR.fullmatch(part.strip())
        if found is None:
            raise ValueError("Write a product as a*b and a square as a^2.")
        column = (found["inner"] or found["plain"]).strip()
        factors.append(TermFactor(column, found["function"] or "", int(found["power"] or 1)))
    return tuple(factors)


def spelled(term: Term) -> str:
    return "*".join(map(str, term))


def design(terms: Sequence[Term], sample: PersonRows) -> tuple[list[str], Floats]:
    """The names and values of the model's columns, without an intercept."""
    names, columns = [], []
    for term in terms:
        for parts in product(*(factor.expand(sample) for factor in term)):
            names.append("*".join(name for name, _ in parts))
            columns.append(np.prod([values for _, values in parts], axis=0))
    return names, np.array(columns, dtype=np.float64).reshape(len(columns), len(sample)).T
