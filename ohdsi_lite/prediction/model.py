"""A finished risk model, fitted here or typed in from a paper. It is data, and never code.

A column becomes its terms as categories, or as a number capped, logged and splined.
"""

import json
import math
from collections.abc import Mapping
from itertools import pairwise
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Self, TypeAlias

import numpy as np
import pandas as pd
from pydantic import AfterValidator, BeforeValidator, Field, PrivateAttr, model_validator
from scipy.special import expit

from ohdsi_lite.core import Floats
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.documents import parse_json, read_text, read_toml
from ohdsi_lite.io.settings import Model, Name, Settings, validated
from ohdsi_lite.io.writing import write_whole
from ohdsi_lite.prediction.people import PersonTable, level_key
from ohdsi_lite.prediction.stats.cox import CoxBaseline
from ohdsi_lite.prediction.stats.predictions import (
    Cause,
    Predictions,
    cumulative_incidence,
    linear,
    risk_of,
)
from ohdsi_lite.prediction.time_units import TimeUnit
from ohdsi_lite.stats.splines import spline_terms

Document: TypeAlias = Mapping[str, Any] | str | PathLike[str]

MAX_BYTES = 100_000_000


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

    def read(self, people: PersonTable, column: str) -> Floats:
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


def read_predictors(people: PersonTable, codings: Mapping[str, Coding]) -> dict[str, Floats]:
    return {column: coding.read(people, column) for column, coding in codings.items()}


def all_terms(values: Mapping[str, Floats], codings: Mapping[str, Coding]) -> Floats:
    return np.vstack([coding.terms(values[column]) for column, coding in codings.items()])


class Predictor(Coding):
    coefficients: list[float]

    @model_validator(mode="after")
    def _one_for_each_term(self) -> Self:
        names = self.term_names("x")
        if len(self.coefficients) != len(names):
            raise ValueError(
                f"give {len(names)} coefficients, not {len(self.coefficients)}: "
                f"one for each of {', '.join(names)}"
            )
        return self


class BaselineHazard(Settings):
    """Up to the model's horizon. Only a `coarse` one, joined by straight lines, leaves a site."""

    time: Rising
    cumulative: Rising
    coarse: bool = False
    _events: list[int] | None = PrivateAttr(default=None)

    @classmethod
    def of(cls, baseline: CoxBaseline) -> Self:
        time, cumulative = baseline.time.tolist(), baseline.hazard.tolist()
        steps = cls(time=time, cumulative=cumulative, coarse=baseline.coarse)
        steps._events = None if baseline.events is None else baseline.events.tolist()
        return steps

    @property
    def baseline(self) -> CoxBaseline:
        events = None if self._events is None else np.array(self._events)
        return CoxBaseline(np.array(self.time), np.array(self.cumulative), events, self.coarse)

    @model_validator(mode="after")
    def _paired(self) -> Self:
        if len(self.time) != len(self.cumulative) or self.cumulative[0] < 0:
            raise ValueError("give one cumulative hazard, of 0 or more, for each time")
        return self


class Death(Settings):
    """A Cox model of death without the event, on the same terms."""

    coefficients: dict[Name, list[float]]
    center: float = 0.0
    baseline_hazard: BaselineHazard = Field(repr=False)


class RiskModel(Settings):
    """A Cox or logistic risk model. Get one from `develop(...).model` or `RiskModel.load`.

    With lp the sum of coefficients times terms, the risk is 1 - S0 ^ exp(lp - center) for a Cox
    model, and 1 / (1 + exp(center - intercept - lp)) for a logistic one.

    Attributes:
        horizon: The time that the risks are for. A Cox model needs one.
        time_unit: "days", "weeks", "months" or "years". Times in another unit are refused.
        predictors: For each column, its coding and its `coefficients`, one for each term.
        intercept, baseline_survival, baseline_hazard: Exactly one is given. The first makes the
            model logistic, the second is S0, and the third gives risks at earlier times too.
        death: A second Cox model, with which the risk is the cumulative incidence.

    Example:
        >>> model = ohdsi_lite.RiskModel.load("model.json")
        >>> model.score(people).risk
    """

    name: Name = "Risk model"
    horizon: Annotated[float, Field(gt=0)] | None = None
    time_unit: TimeUnit | None = None
    predictors: Annotated[dict[Name, Predictor], Field(min_length=1)]
    center: float = 0.0
    intercept: float | None = None
    baseline_survival: Annotated[float, Field(gt=0, lt=1)] | None = None
    baseline_hazard: BaselineHazard | None = Field(default=None, repr=False)
    death: Death | None = None
    # Where `pack` has coarsened a study's models, this gives back the study's protocol hash.
    hash_offset: Annotated[str, Field(pattern="^[0-9a-f]{16}$")] | None = None

    @model_validator(mode="after")
    def _one_baseline(self) -> Self:
        if [self.intercept, self.baseline_survival, self.baseline_hazard].count(None) != 2:
            raise ValueError(
                "give one of baseline_survival or baseline_hazard for a Cox model, "
                "or intercept for a logistic one"
            )
        if self.intercept is None and self.horizon is None:
            raise ValueError("give the horizon that the baseline is for")
        return self

    @model_validator(mode="after")
    def _a_pair(self) -> Self:
        if death := self.death:
            terms = {name: len(each.coefficients) for name, each in self.predictors.items()}
            if terms != {name: len(each) for name, each in death.coefficients.items()}:
                raise ValueError("give death as many coefficients for each predictor as the event")
            if not all(
                each and each.coarse for each in (self.baseline_hazard, death.baseline_hazard)
            ):
                raise ValueError("give the event and death a baseline_hazard with coarse = true")
        return self

    @classmethod
    def load(cls, source: "Document | RiskModel") -> "RiskModel":
        """From a JSON or TOML file, or a dict with the same keys."""
        return source if isinstance(source, RiskModel) else read_document(cls, source)

    def save(self, path: str | PathLike[str]) -> None:
        """As JSON that can be shared: with a coarse baseline, and the same risks at the horizon."""
        document = {"name": self.name} | self.coarse().model_dump(exclude_defaults=True)
        write_whole(Path(path), (json.dumps(document, indent=1) + "\n").encode(), shared=True)

    def coarse(self, *asked: float) -> "RiskModel":
        """With the same risks at the first time `asked`, by default the horizon, and none later."""
        if self.horizon is None or self.baseline_hazard is None or self.baseline_hazard.coarse:
            return self
        cause = self._cause(self.baseline_hazard).coarse(self.horizon, *asked)
        steps = BaselineHazard.of(cause.baseline)
        changed = {"center": cause.center, "horizon": steps.time[-1], "baseline_hazard": steps}
        # A single step says nothing of earlier times.
        if len(steps.time) == 1 and 0 < (survival := math.exp(-steps.cumulative[0])) < 1:
            changed |= {"baseline_hazard": None, "baseline_survival": survival}
        return self.model_copy(update=changed)

    def score(self, people: pd.DataFrame, horizon: float | None = None) -> pd.DataFrame:
        """Each row's `lp`, which is not centred, and `risk`, from the predictors' columns alone."""
        table = PersonTable(people, list(self.predictors))
        values = read_predictors(table, self.predictors)
        table.check()
        predictions = self.predict(values, horizon, binary=self.intercept is not None)
        return pd.DataFrame({"lp": self._lp(values), "risk": predictions.risk}, index=people.index)

    def predict(
        self, values: Mapping[str, Floats], horizon: float | None, *, binary: bool = False
    ) -> Predictions:
        """From the values that `read_predictors` gives. The horizon is by default the model's."""
        self._check_horizon(horizon)
        lp = self._lp(values)
        if self.intercept is not None:
            odds = self.intercept + lp - self.center
            log_hazard = np.log(np.logaddexp(0, odds), where=odds > -40, out=odds.copy())
            return Predictions(expit(odds), odds if binary else log_hazard)
        horizon = horizon or self.horizon or 0
        if self.baseline_hazard is None:
            baseline, hazard = None, -math.log(self.baseline_survival or 1)
        elif death := self.death:
            coefficients = np.concatenate([death.coefficients[name] for name in self.predictors])
            other = Cause(coefficients, death.center, death.baseline_hazard.baseline)
            pair = self._cause(self.baseline_hazard), other
            risk = cumulative_incidence(*pair, all_terms(values, self.predictors), horizon)
            return Predictions.of_risks(risk, binary=binary)
        else:
            baseline = self.baseline_hazard.baseline
            hazard = float(baseline.at(horizon))
        risk = risk_of(lp - self.center, hazard)
        if not binary:
            return Predictions(risk, lp, baseline, self.center)
        with np.errstate(divide="ignore", over="ignore"):
            return Predictions(risk, np.log(risk) + hazard * np.exp(lp - self.center))

    @property
    def _coefficients(self) -> Floats:
        return np.concatenate([each.coefficients for each in self.predictors.values()])

    def _cause(self, steps: BaselineHazard) -> Cause:
        return Cause(self._coefficients, self.center, steps.baseline)

    def _lp(self, values: Mapping[str, Floats]) -> Floats:
        return linear(self._coefficients, all_terms(values, self.predictors))

    def _check_horizon(self, horizon: float | None) -> None:
        if horizon is None or self.horizon is None or horizon == self.horizon:
            return
        if self.baseline_hazard is None or not 0 < horizon < self.horizon:
            reach = "only at" if self.baseline_hazard is None else "up to"
            raise InputError(
                f"{self.name} gives risks {reach} time {self.horizon:g}, not at {horizon:g}. "
                "Use its horizon, and give the times in its unit."
            )


def read_document(kind: type[Model], source: Document) -> Model:
    if isinstance(source, Mapping):
        name, raw = "The model", dict(source)
    else:
        name, path = str(source), Path(source)
        raw = read_toml(path) if path.suffix.lower() == ".toml" else _read_json(path)
    faults: list[str] = []
    document = validated(kind, raw, "", faults)
    if document is None:
        raise InputError(f"{name}: {fault.removeprefix(': ')}" for fault in faults)
    return document


def _read_json(path: Path) -> Any:
    try:
        return parse_json(read_text(path, MAX_BYTES))
    except ValueError as error:
        raise InputError(
            f"{path} is not valid JSON: {error}. If it is TOML, name it .toml."
        ) from None
