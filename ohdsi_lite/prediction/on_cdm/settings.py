"""A study's risk model: where each predictor comes from, and where the settings clash."""

import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.io.settings import MAX_DAYS, Days, Name, Settings, suggest
from ohdsi_lite.prediction.model import Coding, RiskModel
from ohdsi_lite.prediction.people import level_key
from ohdsi_lite.prediction.time_units import DAYS_IN, TimeUnit, duration

# The keys that each kind of predictor needs, and those that it may have.
_KEYS = {
    "age": ((), ()),
    "sex": (("male", "female"), ("missing",)),
    "record": (("cohort",), ("lookback_days", "present", "absent")),
    "measurement": (("cohort", "units", "between", "missing"), ("lookback_days",)),
}
# Years of 365 days and months of 30 are near enough; a wrong unit is out by a factor of 4 or more.
HORIZON_TOLERANCE = 0.02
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

    @property
    def given(self) -> list[Value]:
        """Every value that the study file, and not the CDM, gives the model."""
        return [*self.values, *([] if self.fill is None else [self.fill])]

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
    model_time_unit: TimeUnit | None = None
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

    @property
    def time_unit(self) -> TimeUnit | None:
        return self.model_time_unit or self.model.time_unit

    def cohort_names(self) -> list[str]:
        sources = (source.cohort for source in self.predictors.values())
        return [self.cohort, self.outcome, *filter(None, sources)]

    def describe(self) -> str:
        own = f" ({duration(self.horizon, self.time_unit)})" * (
            self.time_unit not in (None, "days")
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


def prediction_faults(
    where: str,
    asked: PredictionSettings,
    cohorts: list[str],
    definitions: Mapping[str, CohortDefinition],
) -> Iterator[str]:
    """`cohorts` names all that the file defines, and `definitions` holds the sound ones."""
    for name in dict.fromkeys(asked.cohort_names()):
        if name not in cohorts:
            yield f"{where}: there is no cohort {name!r}. {suggest(name, cohorts)}"
    if asked.cohort == asked.outcome:
        yield f"{where}: {asked.cohort} is both cohort and outcome. Each role needs its own."
    yield from (f"{where}.{fault}" for fault in _horizon_faults(asked))
    codings = asked.model.predictors
    for name in codings:
        if name not in asked.predictors:
            yield (
                f"{where}.predictors.{name}: missing, and the model needs it. Say where it comes "
                'from: { kind = "age" }, "sex", "record" or "measurement".'
            )
    for name, source in asked.predictors.items():
        if name not in codings:
            faults = [f"the model has no such predictor. {suggest(name, codings)}"]
        else:
            faults = [*_value_faults(source, codings[name])]
        if cohort := definitions.get(source.cohort or ""):
            faults += _cohort_faults(source, cohort)
        yield from (f"{where}.predictors.{name}: {fault}" for fault in faults)


def _cohort_faults(source: PredictorSource, cohort: CohortDefinition) -> Iterator[str]:
    days = source.lookback_days
    if source.kind == "measurement":
        narrowed = cohort.named("visits") or cohort.occurrence != "days"
        if list(cohort.entry_concepts()) != ["measurements"] or narrowed:
            yield f"define {source.cohort} by measurements alone, and exclude if needed."
    elif (cohort := cohort.root).named("drugs") and days is not None and days < cohort.gap_days:
        yield (
            f"the eras of {source.cohort} bridge {cohort.gap_days} days, so a refill after entry "
            f"would count. Use a cohort with gap_days = {days} or less."
        )


def _horizon_faults(asked: PredictionSettings) -> Iterator[str]:
    """The horizon is stated in days and in the model's unit, so that a wrong unit shows."""
    model, unit = asked.model, asked.time_unit
    if model.horizon is None:
        if asked.model_time_unit or asked.model_horizon:
            key = "model_time_unit" if asked.model_time_unit else "model_horizon"
            yield f"{key}: the model states no horizon. Remove this, or add one to the model."
    elif unit is None:
        yield (
            f"model_time_unit: missing. Say whether the model's horizon of {model.horizon:g} is in "
            '"days", "weeks", "months" or "years".'
        )
    elif model.time_unit not in (None, unit):
        yield f"model_time_unit: the model's own is {model.time_unit}. Remove this."
    elif asked.horizon > model.horizon or (
        asked.horizon < model.horizon and model.baseline_hazard is None
    ):
        reach = "only at" if model.baseline_hazard is None else "up to"
        yield f"model_horizon: the model gives risks {reach} time {model.horizon:g}. Remove this."
    elif abs((days := asked.horizon * DAYS_IN[unit]) / asked.horizon_days - 1) > HORIZON_TOLERANCE:
        earlier = " For an earlier horizon, add model_horizon." * bool(model.baseline_hazard)
        yield (
            f"horizon_days: the model's risks are for {asked.horizon:g} {unit}, which is "
            f"{days:,.0f} days and not {asked.horizon_days:,}. Correct horizon_days or "
            f"model_time_unit.{earlier}"
        )


def _value_faults(source: PredictorSource, coding: Coding) -> Iterator[str]:
    if coding.levels:
        levels = ", ".join(coding.levels)
        if not source.values:
            yield f"it is a number, but the model has the levels {levels}. Give the model cuts."
            return
        for value in source.given:
            if level_key(value) not in map(level_key, coding.levels):
                yield f"{as_text(value)} is not a level of the model. Give one of: {levels}."
        return
    for value in source.given:
        if isinstance(value, str):
            yield f'the model takes a number, not {value!r}. Only missing may be "{EXCLUDE}".'
        elif coding.log and max(value, coding.floor or 0) <= 0:
            yield f"the model takes its logarithm, which {value:g} lacks. Give a value above 0."
        elif source.between and not source.between[0] <= value <= source.between[1]:
            yield f"missing = {value:g} is outside between. Fill in a value that is believed."
