"""Where a prediction's settings clash with its model, or with the study's cohorts."""

from collections.abc import Iterator, Mapping

from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.io.faults import suggest
from ohdsi_lite.prediction.people import level_key
from ohdsi_lite.prediction.predictors import Coding
from ohdsi_lite.study.predictions import EXCLUDE, PredictionSettings, PredictorSource, as_text

DAYS_IN = {"days": 1.0, "weeks": 7.0, "months": 365.25 / 12, "years": 365.25}
# Years of 365 days and months of 30 are near enough; a wrong unit is out by a factor of 4 or more.
HORIZON_TOLERANCE = 0.02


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
        if list(cohort.entry_concepts()) != ["measurements"] or cohort.named("visits"):
            yield f"define {source.cohort} by measurements alone, and exclude if needed."
    elif cohort.named("drugs") and days is not None and days < cohort.gap_days:
        yield (
            f"the eras of {source.cohort} bridge {cohort.gap_days} days, so a refill after entry "
            f"would count. Use a cohort with gap_days = {days} or less."
        )


def _horizon_faults(asked: PredictionSettings) -> Iterator[str]:
    """The horizon is stated in days and in the model's unit, so that a wrong unit shows."""
    model, unit = asked.model, asked.model_time_unit
    if model.horizon is None:
        if unit or asked.model_horizon:
            key = "model_time_unit" if unit else "model_horizon"
            yield f"{key}: the model states no horizon. Remove this, or add one to the model."
    elif unit is None:
        yield (
            f"model_time_unit: missing. Say whether the model's horizon of {model.horizon:g} is in "
            '"days", "weeks", "months" or "years".'
        )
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
    given = [*source.values, *([] if source.fill is None else [source.fill])]
    if coding.levels:
        levels = ", ".join(coding.levels)
        if not source.values:
            yield f"it is a number, but the model has the levels {levels}. Give the model cuts."
            return
        for value in given:
            if level_key(value) not in map(level_key, coding.levels):
                yield f"{as_text(value)} is not a level of the model. Give one of: {levels}."
        return
    for value in given:
        if isinstance(value, str):
            yield f'the model takes a number, not {value!r}. Only missing may be "{EXCLUDE}".'
        elif coding.log and max(value, coding.floor or 0) <= 0:
            yield f"the model takes its logarithm, which {value:g} lacks. Give a value above 0."
        elif source.between and not source.between[0] <= value <= source.between[1]:
            yield f"missing = {value:g} is outside between. Fill in a value that is believed."
