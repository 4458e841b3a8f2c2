"""The terms of a model, such as log(age) or smoker*age^2. They are parsed, never run as code."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from ohdsi_lite.core import Floats
from ohdsi_lite.prediction.transport.stats.sample import YES_NO, Sample, indicators, log_odds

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
class Factor:
    column: str
    function: str = ""
    power: int = 1

    def __str__(self) -> str:
        name = f"{self.function}({self.column})" if self.function else self.column
        return name if self.power == 1 else f"{name}^{self.power}"

    def expand(self, sample: Sample) -> list[tuple[str, Floats]]:
        values, levels = sample.columns[self.column], sample.levels.get(self.column, ())
        if levels and levels != YES_NO:
            names = [f"{self.column}={level}" for level in levels[1:]]
            return list(zip(names, indicators(values, levels).T, strict=True))
        if self.function:
            values = FUNCTIONS[self.function](values)
        return [(str(self), values**self.power)]


Term = tuple[Factor, ...]


def parse_term(text: str) -> Term:
    """The columns are named as they were typed."""
    factors = []
    for part in text.split("*"):
        found = _FACTOR.fullmatch(part.strip())
        if found is None:
            raise ValueError("Write a product as a*b and a square as a^2.")
        column = (found["inner"] or found["plain"]).strip()
        factors.append(Factor(column, found["function"] or "", int(found["power"] or 1)))
    return tuple(factors)


def spelled(term: Term) -> str:
    return "*".join(map(str, term))


def design(terms: Sequence[Term], sample: Sample) -> tuple[list[str], Floats]:
    """The names and values of the model's columns, without an intercept."""
    names, columns = [], []
    for term in terms:
        for parts in product(*(factor.expand(sample) for factor in term)):
            names.append("*".join(name for name, _ in parts))
            columns.append(np.prod([values for _, values in parts], axis=0))
    return names, np.array(columns, dtype=np.float64).reshape(len(columns), len(sample)).T
