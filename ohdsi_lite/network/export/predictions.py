"""What a validation of a risk model may tell another site. Only such a study has these tables."""

import json
import math

import numpy as np
import pandas as pd

from ohdsi_lite.core import Z_95
from ohdsi_lite.io.zips import damaged
from ohdsi_lite.network.export.masking import banded
from ohdsi_lite.prediction.on_cdm.settings import PredictionSettings, coarse_models
from ohdsi_lite.prediction.stats.coarsening import significant, to_step
from ohdsi_lite.prediction.stats.decisions import beats_both, stretches
from ohdsi_lite.prediction.transport.stats.sample import Moments
from ohdsi_lite.prediction.transport.summary import coarse_moments
from ohdsi_lite.store.columns import TablePolicy
from ohdsi_lite.store.tables import Tables

SHARED_METRICS = ("harrell_c", "uno_c", "auc", "oe_ratio", "calibration_slope", "brier")
CONCORDANCES = SHARED_METRICS[:3]
# Measures need this many people with the event and without, or the minimum cell count if more.
FEWEST_EVENTS = 10
# The predictors are summarised only for this many times the minimum cell count.
BANDS_IN_A_SUMMARY = 10
# So far apart that an end of a stretch does not give away the events on a side of it.
ROUND_THRESHOLDS = np.array(
    [step / 10**power for power in range(5, 1, -1) for step in (1, 2, 5)]
    + [0.1, 0.2, 0.3, 0.5, 0.7]
)
_USEFUL = ["useful", "useful_from", "useful_to"]
_WITHHELD = "Too few people had the event, lacked it, or differed in risk, to share measures."
_IN_DOUBT = "Loss to follow-up leaves the measures in doubt; the site's own report says how."

PREDICTION_TABLES = {
    "prediction": TablePolicy(
        "Each validation of a risk model in words, with its rounded people, events and deaths, and "
        "the round thresholds between which acting on the model is shown to help.",
        as_stored="prediction model description time_unit horizon threshold",
        counts="people events deaths",
        rewritten="reason useful useful_from useful_to",
        added="deaths useful useful_from useful_to",
    ),
    "prediction_attrition": TablePolicy(
        "The rounded number of people left after each step of choosing whom to score.",
        as_stored="prediction step description",
        counts="people",
    ),
    "prediction_metric": TablePolicy(
        "How well each model ranks and is calibrated, with standard errors, in steps that the "
        f"minimum of events would make. They need {FEWEST_EVENTS} people with the event and "
        "without, or the minimum if that is more.",
        as_stored="prediction metric",
        rewritten="estimate lb ub se",
    ),
    "prediction_predictor": TablePolicy(
        f"Where at least {BANDS_IN_A_SUMMARY} times the minimum were scored: the rounded people at "
        "each level of a predictor, and a number's rounded mean and SD, unless few differ.",
        as_stored="prediction predictor description level",
        counts="people filled",
        rewritten="mean sd",
    ),
}


def coarse_protocol(protocol: str) -> str:
    """A study's JSON with each risk model as it may leave a site. Any other text is unchanged."""
    study = json.loads(protocol)
    given = study.get("predictions", {})
    try:
        asked = {name: PredictionSettings.model_validate(each) for name, each in given.items()}
        changed = {name: m for name, m in coarse_models(asked).items() if m != asked[name].model}
    except (ValueError, AttributeError):
        raise damaged("its risk models cannot be read") from None
    for name, model in changed.items():
        given[name]["model"] = model.model_dump(mode="json", exclude_none=True)
    return json.dumps(study) if changed else protocol


def masked_predictions(results: Tables, minimum: int) -> Tables:
    about = results["prediction"].set_index("prediction")
    if about.empty:
        return {}
    fewer = about[["events", "event_free"]].fillna(0).min(axis=1)
    # The measures of a score with two values would give the counts at each. Older runs lack this.
    varied = about.varied.astype(float).fillna(minimum) >= minimum
    sure = about.reason.isna() & about.doubt.isna()
    judged = about.index[sure & varied & (fewer >= max(minimum, FEWEST_EVENTS))]
    reasons = about.doubt.notna().map({True: _IN_DOUBT, False: _WITHHELD})
    summarised = about.index[about.people >= BANDS_IN_A_SUMMARY * minimum]
    validations, metrics = results["prediction"], results["prediction_metric"]
    metrics = metrics[metrics.prediction.isin(judged) & metrics.metric.isin(SHARED_METRICS)]
    predictors = results["prediction_predictor"]
    predictors = predictors[predictors.prediction.isin(summarised)]
    curves, fewest = results["prediction_decisions"], max(minimum, FEWEST_EVENTS)
    useful = pd.DataFrame(
        [
            _useful(curves[(curves.prediction == name) & (name in judged)], people, fewest)
            for name, people in about.people.items()
        ],
        index=validations.index,
        columns=_USEFUL,
    )
    rewritten = {
        "prediction": validations.assign(
            reason=[None if name in judged else reasons[name] for name in about.index], **useful
        ),
        "prediction_attrition": results["prediction_attrition"],
        "prediction_metric": _measures(metrics, about.assign(fewer=fewer), minimum),
        "prediction_predictor": _moments(predictors, minimum),
    }
    return {
        name: rewritten[name][allowed.columns].assign(
            **{c: banded(rewritten[name][c], minimum) for c in allowed.counts.split()}
        )
        for name, allowed in PREDICTION_TABLES.items()
    }


def _useful(curve: pd.DataFrame, people: int, fewest: int) -> tuple[bool | None, float, float]:
    """The longest sure stretch, within thresholds that have many of each outcome on each side."""
    if curve.spared_risk.isna().all():  # as in an older run
        return None, math.nan, math.nan
    curve = curve.sort_values("threshold")
    sides = (curve.treated, curve.treated_risk), (1 - curve.treated, curve.spared_risk)
    cells = [people * share * each for share, risk in sides for each in (risk, 1 - risk)]
    many = (np.array(cells, dtype=float) >= fewest).all(axis=0)
    for low, high in stretches(curve.threshold, beats_both(curve)[1] & many):
        if (
            inside := ROUND_THRESHOLDS[(low <= ROUND_THRESHOLDS) & (high >= ROUND_THRESHOLDS)]
        ).size:
            return True, float(inside[0]), float(inside[-1])
    return False, math.nan, math.nan


def _measures(metrics: pd.DataFrame, about: pd.DataFrame, minimum: int) -> pd.DataFrame:
    """To three digits a measure would give exact counts, and two would show a person between."""
    counts = about[["people", "events", "fewer"]].apply(banded, minimum=minimum)
    # The error of O/E follows from the events alone, unless people were lost unequally.
    unequal = about.index[about.loss_strata.astype(float) > 1]
    plain = (metrics.metric == "oe_ratio") & ~metrics.prediction.isin(unequal)
    metrics = metrics.assign(se=metrics.se.mask(plain, 0))
    rows = [
        _measure(row.metric, row.estimate, row.se, minimum, *counts.loc[row.prediction])
        for row in metrics.itertuples()
    ]
    columns = ["estimate", "lb", "ub", "se"]
    rounded = pd.DataFrame(rows, index=metrics.index, columns=columns, dtype=float)
    return metrics.assign(**rounded.map(significant))


def _measure(
    metric: str, estimate: float, se: float, minimum: int, people: int, events: int, fewer: int
) -> list[float]:
    """In steps that about the minimum of events would make. The error allows for the rounding."""
    share, ratio = minimum / fewer, metric == "oe_ratio"
    with np.errstate(divide="ignore"):
        estimate = np.log(estimate) if ratio else estimate
        se = np.maximum(np.exp(to_step(np.log(se), share / 2)), ratio / events**0.5)
    steps = {"oe_ratio": minimum / events, "brier": minimum / people}
    step = (steps | dict.fromkeys(CONCORDANCES, share / 4)).get(metric, minimum * se / fewer**0.5)
    se = math.hypot(se, step / math.sqrt(12))
    limits = to_step(estimate, step) + np.array([0, -Z_95, Z_95]) * se
    if metric in (*CONCORDANCES, "brier"):
        limits = limits.clip(0, 1)
    return [*(np.exp(limits) if ratio else limits), se]


def _moments(predictors: pd.DataFrame, minimum: int) -> pd.DataFrame:
    """The mean of a number that few people differ on would tell their values."""
    varied = predictors.varied.fillna(0).astype(int) >= BANDS_IN_A_SUMMARY * minimum / 2
    numbers = predictors[varied]
    told = zip(numbers["mean"], numbers.sd, banded(numbers.people, minimum), strict=True)
    rows = [vars(coarse_moments(Moments(mean, sd), people, minimum)) for mean, sd, people in told]
    rounded = pd.DataFrame(rows, index=numbers.index, columns=["mean", "sd"], dtype=float)
    return predictors.assign(**rounded)


def check_predictions(tables: Tables) -> None:
    """A bundle's sender writes its checksums, so its rows are checked too."""
    names, metrics = tables["prediction"].prediction, tables["prediction_metric"]
    predictors = tables["prediction_predictor"]
    asked = json.loads(tables["study"].protocol[0]).get("predictions", {})
    useful = tables["prediction"][tables["prediction"].useful.eq(True)]
    shares = metrics.estimate[metrics.metric.isin(CONCORDANCES)]
    requirements = {
        "its risk models are not those of its study": isinstance(asked, dict)
        and names.is_unique
        and set(names) == set(asked),
        "a row is of an unknown risk model": all(
            tables[name].prediction.isin(names).all() for name in PREDICTION_TABLES
        ),
        "its useful thresholds are no stretch of risks": (
            (useful.useful_from > 0)
            & (useful.useful_from <= useful.useful_to)
            & (useful.useful_to < 1)
        ).all(),
        "a measure is unknown": metrics.metric.isin(SHARED_METRICS).all(),
        "a measure is there twice": not metrics.duplicated(["prediction", "metric"]).any(),
        "a measure is out of its range": not (
            (metrics.se < 0).any()
            or ((shares < 0) | (shares > 1)).any()
            or np.isinf(metrics[["estimate", "lb", "ub", "se"]]).any(axis=None)
        ),
        "a predictor has no name or count": predictors[["predictor", "people"]]
        .notna()
        .all(axis=None)
        and not (predictors.people == 0).any(),
    }
    for fault, holds in requirements.items():
        if not holds:
            raise damaged(fault)
