"""A finished risk model, fitted here or typed in from a paper. It is data, and never code."""

import json
import math
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Self, TypeAlias

import numpy as np
import pandas as pd
from pydantic import Field, model_validator
from scipy.special import expit

from ohdsi_lite.core import Floats
from ohdsi_lite.errors import InputError
from ohdsi_lite.faults import Model, validated
from ohdsi_lite.files import parse_json, read_text, read_toml
from ohdsi_lite.prediction.people import People
from ohdsi_lite.prediction.predictors import Coding, Rising, all_terms, read_predictors
from ohdsi_lite.settings import Name, Settings
from ohdsi_lite.stats.prediction.cox import Baseline
from ohdsi_lite.stats.prediction.predictions import Predictions, linear, risk_of
from ohdsi_lite.writing import write_whole

Document: TypeAlias = Mapping[str, Any] | str | PathLike[str]

MAX_BYTES = 100_000_000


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
    """Every step of the cumulative hazard, up to the model's horizon."""

    time: Rising
    cumulative: Rising

    @model_validator(mode="after")
    def _paired(self) -> Self:
        if len(self.time) != len(self.cumulative) or self.cumulative[0] < 0:
            raise ValueError("give one cumulative hazard, of 0 or more, for each time")
        return self


class RiskModel(Settings):
    """With lp the sum of coefficients times terms, the risk is 1 - S0 ^ exp(lp - center) for a Cox
    model, and 1 / (1 + exp(center - intercept - lp)) for a logistic one."""

    name: Name = "Risk model"
    horizon: Annotated[float, Field(gt=0)] | None = None
    predictors: Annotated[dict[Name, Predictor], Field(min_length=1)]
    center: float = 0.0
    intercept: float | None = None
    baseline_survival: Annotated[float, Field(gt=0, lt=1)] | None = None
    baseline_hazard: BaselineHazard | None = Field(default=None, repr=False)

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

    @classmethod
    def load(cls, source: "Document | RiskModel") -> "RiskModel":
        """From a JSON or TOML file, or a dict with the same keys."""
        return source if isinstance(source, RiskModel) else read_document(cls, source)

    def save(self, path: str | PathLike[str]) -> None:
        document = {"name": self.name} | self.model_dump(exclude_defaults=True)
        write_whole(Path(path), (json.dumps(document, indent=1) + "\n").encode())

    def score(self, people: pd.DataFrame, horizon: float | None = None) -> pd.DataFrame:
        """Each row's `lp`, which is not centred, and `risk`, from the predictors' columns alone."""
        table = People(people, list(self.predictors))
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
        if self.baseline_hazard is None:
            baseline, hazard = None, -math.log(self.baseline_survival or 1)
        else:
            steps = self.baseline_hazard
            baseline = Baseline(np.array(steps.time), np.array(steps.cumulative))
            hazard = float(baseline.at(horizon or self.horizon or 0))
        risk = risk_of(lp - self.center, hazard)
        if not binary:
            return Predictions(risk, lp, baseline, self.center)
        with np.errstate(divide="ignore", over="ignore"):
            return Predictions(risk, np.log(risk) + hazard * np.exp(lp - self.center))

    def _lp(self, values: Mapping[str, Floats]) -> Floats:
        coefficients = np.concatenate([each.coefficients for each in self.predictors.values()])
        return linear(coefficients, all_terms(values, self.predictors))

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
