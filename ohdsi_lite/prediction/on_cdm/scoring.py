"""Scoring a study's risk models on the people of its cohorts, and validating them."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import numpy as np
import pandas as pd

from ohdsi_lite.core import Z_95, Cohort, Flags, Floats, Integers
from ohdsi_lite.designs.inputs import StudyData
from ohdsi_lite.designs.settings import SEX_CONCEPTS
from ohdsi_lite.io.progress import Progress
from ohdsi_lite.prediction.on_cdm.settings import PredictionSettings, PredictorSource, as_text
from ohdsi_lite.prediction.stats.calibration import ERRORS
from ohdsi_lite.prediction.validate.result import Validation
from ohdsi_lite.prediction.validate.validate import validate
from ohdsi_lite.results.schema import CURVES
from ohdsi_lite.store.cache import StepCache
from ohdsi_lite.store.tables import Record, Rows, TableBuilder, Tables

# Headers that no predictor has.
_TIME, _EVENT = "time followed on the cdm", "outcome found on the cdm"
_AGE, _SEX = "age in days on the cdm", "sex on the cdm"
_SEXES = {SEX_CONCEPTS["female"]: 0.0, SEX_CONCEPTS["male"]: 1.0}  # places in a source's `values`
_EVER = 10**7  # days: more than all dates span

# `latest_values`, on the study's CDM.
Measure = Callable[..., Tables]


class ScoredCohort:
    """`people` has person, day, days, event and died; `values` has their predictors."""

    def __init__(
        self,
        data: StudyData,
        cohorts: Mapping[str, Cohort],
        asked: PredictionSettings,
        measure: Measure,
    ) -> None:
        self._data, self._cohorts, self._measure = data, cohorts, measure
        self.attrition: list[Record] = []
        self.other_units: dict[str, pd.DataFrame] = {}  # of each measured predictor
        first = data.entries(cohorts[asked.cohort]).drop_duplicates("person")
        person, day = first.person.to_numpy(), first.start_day.to_numpy(np.int64)
        self.people = data.periods_covering(person, day).assign(person=person, day=day)
        self._keep(np.ones(len(first), bool), f"First entry into {asked.cohort}")
        self._keep(self.people.start_day <= self.people.day, "Under observation at entry")
        washed = self.people.day - self.people.start_day >= asked.washout_days
        self._keep(washed, f"At least {asked.washout_days:,} days of earlier observation")
        if asked.remove_prior_outcomes:
            self._keep(~self._had(asked.outcome, _EVER), f"No {asked.outcome} by the day of entry")
        self._keep(self.people.end_day > self.people.day, "At least a day of follow-up")
        self._follow(asked.outcome)
        self.eligible = len(self.people)

        found = pd.DataFrame(
            {name: self._read(name, source) for name, source in asked.predictors.items()},
            index=self.people.index,
        )
        for name, source in asked.predictors.items():
            coding = asked.model.predictors[name]
            if coding.log and not source.values:
                found[name] = found[name].where(coding.bounded(found[name].to_numpy()) > 0)
            known = found[name][self.people.index].notna()
            if source.fill is None and (source.kind in ("sex", "measurement") or coding.log):
                self._keep(known, f"A value of {name}")
        found = found.loc[self.people.index]
        self.filled = found.isna().sum().to_dict()
        self.values = pd.DataFrame(
            {name: _as_given(found[name], source) for name, source in asked.predictors.items()}
        )

    def _keep(self, kept: Flags | pd.Series, description: str) -> None:
        self.people = self.people[kept]
        step = {"step": len(self.attrition) + 1, "description": description}
        self.attrition.append(step | {"people": len(self.people)})

    def _beside_entry(self, cohort: str) -> pd.DataFrame:
        """The cohort's entries of these people, each with its person's day of entry."""
        entries = self._data.entries(self._cohorts[cohort])
        return entries.merge(self.people[["person", "day"]], on="person")

    def _had(self, cohort: str, days: int) -> Flags:
        rows = self._beside_entry(cohort)
        lasts = self._data.definitions[self._cohorts[cohort].id].has_duration
        last_day = rows.end_day if lasts else rows.start_day
        inside = (rows.start_day <= rows.day) & (last_day >= rows.day - days)
        return self.people.person.isin(rows.person[inside]).to_numpy()

    def _follow(self, outcome: str) -> None:
        """Observation ends at death, if not before. A death that is the outcome is an event."""
        rows, people = self._beside_entry(outcome), self.people
        next_day = people.person.map(
            rows[rows.start_day > rows.day].groupby("person").start_day.min()
        )
        event = next_day <= people.end_day
        days = (next_day.where(event, people.end_day) - people.day).astype(np.int64)
        died = ~event & (self._data.death_day[people.person.to_numpy()] <= people.end_day)
        self.people = people.assign(days=days, event=event, died=died)

    def _read(self, name: str, source: PredictorSource) -> Floats:
        people = self.people
        if source.kind == "age":
            years = _calendar(people.day.to_numpy()) - _calendar(people.birth_day.to_numpy())
            return np.maximum(years // 10_000, 0).astype(np.float64)
        if source.cohort is None:
            return people.gender_concept_id.map(_SEXES).to_numpy(np.float64)
        days = _EVER if source.lookback_days is None else source.lookback_days
        if source.between is None:
            return self._had(source.cohort, days).astype(np.float64)
        entries = pd.DataFrame(
            {
                "person_id": self._data.person_ids[people.person.to_numpy()],
                "first_day": people.day - days,
                "index_day": people.day,
            }
        )
        measured = self._data.definitions[self._cohorts[source.cohort].id]
        found = self._measure(entries, measured, source.between, source.units or [])
        self.other_units[name] = found["other_units"]
        return found["latest"].value.to_numpy(np.float64)


def _calendar(days: Integers) -> Integers:
    """Days since 1970 as numbers like 20200131, whose differences count birthdays."""
    dates = days.astype(np.int64).astype("datetime64[D]")
    months = dates.astype("datetime64[M]")
    year, month = np.divmod(months.astype(np.int64), 12)
    return year * 10_000 + month * 100 + (dates - months).astype(np.int64)


def _as_given(found: pd.Series, source: PredictorSource) -> pd.Series:
    values = found.map(dict(enumerate(source.values))) if source.values else found
    return values.astype(object).where(found.notna(), source.fill).infer_objects()


def prediction_tables(
    predictions: Mapping[str, PredictionSettings],
    cohorts: Mapping[str, Cohort],
    data: StudyData,
    measure: Measure,
    cache: StepCache,
    progress: Progress,
) -> tuple[Tables, list[str]]:
    """The tables, of which `prediction_score` is the private store's, and the notices."""
    tables = TableBuilder()
    if not predictions:
        return {}, []
    with progress.stage("Validating the risk models", len(predictions)) as advance:
        for name, asked in predictions.items():
            inputs = (asked, [data.definitions[cohorts[each].id] for each in asked.cohort_names()])
            compute = partial(_validated, data, cohorts, asked, measure)
            tables.add(cache.step("predictions", inputs, compute), prediction=name)
            advance(1)
    built = tables.build()
    notices = built.pop("notice", pd.DataFrame())
    return built, [f"{row.prediction}: {row.message}" for row in notices.itertuples()]


def _validated(
    data: StudyData, cohorts: Mapping[str, Cohort], asked: PredictionSettings, measure: Measure
) -> Tables:
    population, tables = ScoredCohort(data, cohorts, asked, measure), TableBuilder()
    people = population.people
    case = people.event & (people.days <= asked.horizon_days)
    about: Record = {
        "model": asked.model.name,
        "description": asked.describe(),
        "time_unit": asked.time_unit or "days",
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
            time_unit=about["time_unit"],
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


def _why_not(population: ScoredCohort, case: pd.Series, asked: PredictionSettings) -> str | None:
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


def _unit_notices(population: ScoredCohort) -> Iterator[str]:
    for name, units in population.other_units.items():
        if len(units):
            labels = units.concept_name.fillna("unnamed").mask(units.concept_id == 0, "no unit")
            listed = ", ".join(map("{} ({})".format, units.concept_id, labels))
            yield (
                f"Values of {name} in these units were passed over: {listed}. "
                "Add to its units any that is the model's."
            )


def _notices(population: ScoredCohort, asked: PredictionSettings) -> Iterator[str]:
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


def _predictors(population: ScoredCohort, asked: PredictionSettings) -> Iterator[Record]:
    for name, source in asked.predictors.items():
        values = population.values[name]
        row = {
            "predictor": name,
            "description": source.describe(),
            "filled": population.filled[name],
        }
        row |= {"level": None, "varied": None, "mean": None, "sd": None}
        if source.values:
            for level in dict.fromkeys(source.given):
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
