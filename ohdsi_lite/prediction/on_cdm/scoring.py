"""Scoring a study's risk models on its cohorts, and validating them."""

import math
from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
import pandas as pd

from ohdsi_lite.core import Z_95, Cohort
from ohdsi_lite.designs.inputs import StudyData
from ohdsi_lite.prediction.on_cdm.people import Population
from ohdsi_lite.prediction.results import Validation
from ohdsi_lite.prediction.stats.calibration import ERRORS
from ohdsi_lite.prediction.validate.workflow import validate
from ohdsi_lite.results.schema import CURVES
from ohdsi_lite.store.tables import Record, Rows, TableBuilder, Tables
from ohdsi_lite.study.plan import Plan
from ohdsi_lite.study.predictions import PredictionSettings, as_text

# Headers that no predictor has.
_TIME, _EVENT = "time followed on the cdm", "outcome found on the cdm"
_AGE, _SEX = "age in days on the cdm", "sex on the cdm"


def prediction_tables(plan: Plan, data: StudyData) -> tuple[Tables, list[str]]:
    """The tables, of which `prediction_score` is the private store's, and the notices."""
    tables, predictions = TableBuilder(), plan.study.predictions
    if not predictions:
        return {}, []
    with data.progress.stage("Validating the risk models", len(predictions)) as advance:
        for name, asked in predictions.items():
            cohorts = plan.prediction_cohorts
            inputs = (asked, [data.definitions[cohorts[each].id] for each in asked.cohort_names()])
            compute = partial(_validated, data, cohorts, asked)
            tables.add(data.cache.step("predictions", inputs, compute), prediction=name)
            advance(1)
    built = tables.build()
    notices = built.pop("notice", pd.DataFrame())
    return built, [f"{row.prediction}: {row.message}" for row in notices.itertuples()]


def _validated(data: StudyData, cohorts: Mapping[str, Cohort], asked: PredictionSettings) -> Tables:
    population, tables = Population(data, cohorts, asked), TableBuilder()
    people = population.people
    case = people.event & (people.days <= asked.horizon_days)
    about: Record = {
        "model": asked.model.name,
        "description": asked.describe(),
        "time_unit": asked.model_time_unit or "days",
        "horizon": float(asked.horizon),
        "threshold": asked.threshold,
        "people": len(people),
        "events": int(case.sum()),
        "varied": 0,
        "reason": _why_not(population, case, asked),
    }
    tables.add({"notice": [{"message": each} for each in _unit_notices(population)]})
    if len(people):
        scores = asked.model.score(population.values, asked.horizon).assign(
            subject_id=data.person_ids[people.person.to_numpy()],
            index_date=people.day.to_numpy().astype("datetime64[D]"),
            days=people.days,
            event=people.event,
            died=people.died,
        )
        about["varied"] = min(_varied(scores.risk[group]) for group in (case, ~case))
        predictors = list(_predictors(population, asked))
        tables.add({"prediction_score": scores, "prediction_predictor": predictors})
        tables.add({"notice": [{"message": each} for each in _notices(population, asked)]})
    if about["reason"] is None:
        # Divided first, so that the last day of the horizon is the model's horizon exactly.
        followed = {
            _TIME: people.days / asked.horizon_days * asked.horizon,
            _EVENT: people.event + 2 * people.died,
            _AGE: people.day - people.birth_day,
            _SEX: people.gender_concept_id,
        }
        validation = validate(
            population.values.assign(**followed),
            asked.horizon,
            model=asked.model,
            threshold=asked.threshold,
            time=_TIME,
            event=_EVENT,
            two_means="death",
            censoring_on=[_AGE, _SEX],
        )
        for row in (validation.sample.drop(columns="resamples"), validation.models):
            about |= row.to_dict("records")[0]
        tables.add(_measures(validation))
    else:
        tables.add({"notice": [{"message": about["reason"]}]})
    tables.add({"prediction": [about], "prediction_attrition": population.attrition})
    return tables.build()


def _why_not(population: Population, case: pd.Series, asked: PredictionSettings) -> str | None:
    people, horizon = population.people, f"{asked.horizon_days:,} days"
    if people.empty:
        return "Nobody is left to score. The attrition shows where they were lost."
    if lacking := [name for name, filled in population.filled.items() if filled == len(people)]:
        return f"Nobody has a value of {' or '.join(lacking)}, so the model cannot be judged."
    if not case.any():
        return f"Nobody has {asked.outcome} within {horizon}, so the model cannot be judged."
    if not (~case & (people.days >= asked.horizon_days)).any():
        return f"Nobody is followed for {horizon} without the outcome. Choose an earlier horizon."
    return None


def _unit_notices(population: Population) -> Iterator[str]:
    for name, units in population.other_units.items():
        if len(units):
            labels = units.concept_name.fillna("unnamed").mask(units.concept_id == 0, "no unit")
            listed = ", ".join(map("{} ({})".format, units.concept_id, labels))
            yield (
                f"Values of {name} in these units were passed over: {listed}. "
                "Add to its units any that is the model's."
            )


def _notices(population: Population, asked: PredictionSettings) -> Iterator[str]:
    scored = len(population.people)
    if lacking := population.eligible - scored:
        yield (
            f"{lacking:,} of {population.eligible:,} people are left out for a missing predictor. "
            "The model may do otherwise in them."
        )
    for name, source in asked.predictors.items():
        if source.fill is not None and (filled := population.filled[name]):
            value = as_text(source.fill)
            yield f"{filled:,} of {scored:,} people lack {name}, and are given {value}."
        if population.values[name].nunique() == 1:
            yield f"{name} is the same for everybody. Check that this CDM records it."


def _predictors(population: Population, asked: PredictionSettings) -> Iterator[Record]:
    for name, source in asked.predictors.items():
        values = population.values[name]
        row = {
            "predictor": name,
            "description": source.describe(),
            "filled": population.filled[name],
        }
        row |= {"level": None, "varied": None, "mean": None, "sd": None}
        if source.values:
            levels = dict.fromkeys(
                [*source.values, *([] if source.fill is None else [source.fill])]
            )
            for level in levels:
                yield row | {"level": as_text(level), "people": int((values == level).sum())}
        else:
            moments = {"mean": values.mean(), "sd": values.std()}
            yield row | {"people": len(values), "varied": _varied(values)} | moments


def _varied(values: pd.Series) -> int:
    """How many lack the commonest value."""
    return len(values) - int(max(values.value_counts(), default=0))


def _measures(validation: Validation) -> dict[str, Rows]:
    metrics, found = validation.metrics.drop(columns="model"), validation.tables()
    errors = [_standard_error(*row) for row in metrics.itertuples(index=False)]
    curves = {f"prediction_{name}": found[name][list(columns)] for name, columns in CURVES.items()}
    return {"prediction_metric": metrics.assign(se=errors), "notice": validation.notices, **curves}


def _standard_error(metric: str, estimate: float, lb: float, ub: float) -> float:
    if metric in ERRORS:  # their limits are centiles
        return math.nan
    if metric.startswith("oe_ratio"):
        return math.log(ub / estimate) / Z_95
    return float(np.maximum(ub - estimate, estimate - lb)) / Z_95  # one limit may be cut at 0 or 1
