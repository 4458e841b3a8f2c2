"""How a column becomes a model's terms: categories, or a number capped, logged and splined."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Annotated, Any, Self

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from ohdsi_lite.core import Floats
from ohdsi_lite.io.settings import Settings
from ohdsi_lite.prediction.people import People, level_key
from ohdsi_lite.stats.splines import spline_terms


def _rising(values: list[float]) -> list[float]:
    if any(later <= earlier for earlier, later in pairwise(values)):
        raise ValueError("list the values in rising order, each once")
    return values


def _three_or_more(knots: list[float]) -> list[float]:
    if len(knots) < 3:
        raise ValueError("a spline needs at least three knots")
    return knots


def _as_text(level: Any) -> Any:
    return str(level) if isinstance(level, int | float) else level


Rising = Annotated[list[float], Field(min_length=1), AfterValidator(_rising)]
Knots = Annotated[Rising, AfterValidator(_three_or_more)]


class Coding(Settings):
    """With none of these, the number enters as it is. Bounds and knots are in the column's unit."""

    levels: list[Annotated[str, BeforeValidator(_as_text)]] | None = None
    cuts: Rising | None = None
    floor: float | None = None
    cap: float | None = None
    log: bool = False
    knots: Knots | None = None

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        given = {name for name, value in self if value is not None and value is not False}
        given.discard("coefficients")
        if len(given) > 1 and given & {"levels", "cuts"}:
            raise ValueError(f"{' and '.join(sorted(given))} do not go together. Keep one")
        levels = self.levels
        if levels is not None and len(set(map(level_key, levels))) < max(len(levels), 2):
            raise ValueError("list two or more different levels, the reference first")
        if self.floor is not None and self.cap is not None and self.floor >= self.cap:
            raise ValueError("floor must be below cap")
        if self.log and self.knots and self.knots[0] <= 0:
            raise ValueError("with log, knots must be above 0")
        return self

    @property
    def classes(self) -> list[str]:
        """Empty for a number."""
        if not self.cuts:
            return self.levels or []
        between = [f"over {low:g} to {high:g}" for low, high in pairwise(self.cuts)]
        return [f"up to {self.cuts[0]:g}", *between, f"over {self.cuts[-1]:g}"]

    def term_names(self, column: str) -> list[str]:
        if self.classes:
            return [f"{column} {name}" for name in self.classes[1:]]
        name = f"log {column}" if self.log else column
        return [name, *(f"{name} spline {j}" for j in range(1, len(self.knots or ()) - 1))]

    def read(self, people: People, column: str) -> Floats:
        """Numbers as they stand, or the place of each person's class."""
        if self.levels:
            return people.categories(column, self.levels).astype(np.float64)
        values = people.measurements(column)
        if self.cuts:
            return np.searchsorted(self.cuts, values).astype(np.float64)
        if self.log:
            advice = "Correct it, or give the predictor a floor above 0."
            people.refuse(self.bounded(values) <= 0, column, "has no logarithm", advice)
        return values

    def bounded(self, values: Floats) -> Floats:
        low = -np.inf if self.floor is None else self.floor
        return np.clip(values, low, self.cap)

    def scaled(self, values: Floats | list[float]) -> Floats:
        return np.log(values) if self.log else np.asarray(values, dtype=np.float64)

    def terms(self, values: Floats) -> Floats:
        """A row for each of `term_names`, from what `read` gave."""
        if self.classes:
            return 1.0 * (values == np.arange(1, len(self.classes))[:, None])
        return spline_terms(self.scaled(self.bounded(values)), self.scaled(self.knots or []))


def read_predictors(people: People, codings: Mapping[str, Coding]) -> dict[str, Floats]:
    return {column: coding.read(people, column) for column, coding in codings.items()}


def all_terms(values: Mapping[str, Floats], codings: Mapping[str, Coding]) -> Floats:
    return np.vstack([coding.terms(values[column]) for column, coding in codings.items()])
