"""A risk model to validate on the CDM, and where each of its predictors comes from."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from ohdsi_lite.io.settings import MAX_DAYS, Days, Name, Settings
from ohdsi_lite.prediction.model import RiskModel
from ohdsi_lite.prediction.people import level_key

# The keys that each kind of predictor needs, and those that it may have.
_KEYS = {
    "age": ((), ()),
    "sex": (("male", "female"), ("missing",)),
    "record": (("cohort",), ("lookback_days", "present", "absent")),
    "measurement": (("cohort", "units", "between", "missing"), ("lookback_days",)),
}
EXCLUDE = "exclude"
Value = float | str


class PredictorSource(Settings):
    kind: Literal["age", "sex", "record", "measurement"]
    cohort: Name | None = None
    lookback_days: Days | None = None  # all earlier records, if not given
    # The concepts of the model's unit. 0 stands for records that state none.
    units: Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], Field(min_length=1)] | None = None
    between: Annotated[list[float], Field(min_length=2, max_length=2)] | None = None
    male: Value | None = None
    female: Value | None = None
    present: Value | None = None
    absent: Value | None = None
    missing: Value | None = None

    @field_validator("male", "female", "present", "absent", "missing", mode="before")
    @classmethod
    def _number_or_text(cls, value: Any) -> Any:
        if not (type(value) in (int, str) or (type(value) is float and math.isfinite(value))):
            raise ValueError("write a number, or text in quotes")
        return value

    @model_validator(mode="after")
    def _fits_its_kind(self) -> Self:
        needed, optional = _KEYS[self.kind]
        given = [key for key, value in self if value is not None and key != "kind"]
        if lacking := [key for key in needed if key not in given]:
            raise ValueError(
                f"the kind {self.kind} needs {' and '.join(lacking)}. {_HINTS[self.kind]}"
            )
        if extra := [key for key in given if key not in needed + optional]:
            raise ValueError(f"the kind {self.kind} takes no {' or '.join(extra)}. Remove it")
        if self.between and self.between[0] >= self.between[1]:
            raise ValueError("between is the lowest and then the highest value that is believed")
        if self.values and level_key(self.values[0]) == level_key(self.values[1]):
            raise ValueError("its two values are the same. Give each its own")
        return self

    @property
    def values(self) -> tuple[Value, ...]:
        """What the model is given for no and yes, or for female and male. Empty for a number."""
        if self.kind == "record":
            return (
                0.0 if self.absent is None else self.absent,
                1.0 if self.present is None else self.present,
            )
        return tuple(value for value in (self.female, self.male) if value is not None)

    @property
    def fill(self) -> Value | None:
        return None if self.missing == EXCLUDE else self.missing

    def describe(self) -> str:
        if self.kind == "age":
            return "Age in completed years at entry."
        days = self.lookback_days
        window = (
            f"on the day of entry or {'ever' if days is None else f'in the {days:,} days'} before"
        )
        without = "is left out" if self.fill is None else f"is given {as_text(self.fill)}"
        if self.between:
            return (
                f"The latest value of {self.cohort} from {self.between[0]:g} to "
                f"{self.between[1]:g} in the unit {' or '.join(map(str, self.units or ()))}, "
                f"{window}. A person without one {without}."
            )
        no, yes = map(as_text, self.values)
        if self.kind == "sex":
            return f"{yes} if male and {no} if female. Anyone else {without}."
        return f"{yes} if in {self.cohort} {window}, and otherwise {no}."


_HINTS = {
    "sex": "Give the model's own values: male = 1, female = 0",
    "record": "Name the cohort whose entries count",
    "measurement": "Name a cohort of measurements, the concepts of the model's unit (units = "
    "[8876], with 0 for records that state none), the values that are believed (between = "
    '[60, 260]), and missing = "exclude" or a number to fill in',
}


class PredictionSettings(Settings):
    model: RiskModel
    cohort: Name
    outcome: Name
    horizon_days: Annotated[int, Field(ge=1, le=MAX_DAYS)]
    model_time_unit: Literal["days", "weeks", "months", "years"] | None = None
    # The horizon in the model's unit, where it is earlier than the model's own.
    model_horizon: Annotated[float, Field(gt=0)] | None = None
    threshold: Annotated[float, Field(gt=0, lt=1)] | None = None
    washout_days: Days = 365
    remove_prior_outcomes: bool = True
    predictors: dict[Name, PredictorSource] = Field(default={})

    @property
    def horizon(self) -> float:
        """In the model's unit. A logistic model that states no horizon is timed in days."""
        return self.model_horizon or self.model.horizon or self.horizon_days

    def cohort_names(self) -> list[str]:
        sources = (source.cohort for source in self.predictors.values())
        return [self.cohort, self.outcome, *filter(None, sources)]

    def describe(self) -> str:
        own = f" ({self.horizon:g} in the model's {self.model_time_unit})" * bool(
            self.model.horizon
        )
        prior = "are left out" if self.remove_prior_outcomes else "are kept"
        return (
            f"Does {self.model.name} predict {self.outcome} within {self.horizon_days:,} days{own} "
            f"of first entering {self.cohort}? People need {self.washout_days:,} days of earlier "
            f"observation, and those who had the outcome by then {prior}. Follow-up ends at the "
            "outcome, the end of observation or death."
        )


def coarse_models(predictions: Mapping[str, PredictionSettings]) -> dict[str, RiskModel]:
    """Each model as it may leave a site, with the same risks at the horizon that is asked."""
    coarse = {}
    for name, asked in predictions.items():
        steps = asked.model.baseline_hazard
        sisters = [each for each in predictions.values() if each.model.baseline_hazard == steps]
        coarse[name] = asked.model.coarse(asked.horizon, *(each.horizon for each in sisters))
    return coarse


def as_text(value: Value) -> str:
    return value if isinstance(value, str) else f"{value:.12g}"
