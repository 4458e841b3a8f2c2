"""Cutting predicted risks, or a marker, into groups, after any recalibration."""

import math
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from ohdsi_lite.core import Flags, Floats
from ohdsi_lite.errors import InputError, NotEstimableError
from ohdsi_lite.io.table import Source, fingerprint
from ohdsi_lite.io.writing import keep_apart
from ohdsi_lite.prediction.model import Document, RiskModel, all_terms, read_predictors
from ohdsi_lite.prediction.outcomes import (
    check_follow_up,
    column_names,
    follow,
    threshold_faults,
)
from ohdsi_lite.prediction.people import horizon_faults
from ohdsi_lite.prediction.results import labelled
from ohdsi_lite.prediction.risk_sources import risk_source, source_names, timed_table
from ohdsi_lite.prediction.stats.predictions import risk_of
from ohdsi_lite.prediction.thresholds.analysis import Scored, WeightedCohort, analyse
from ohdsi_lite.prediction.thresholds.result import Thresholds
from ohdsi_lite.prediction.thresholds.stats import (
    events_over_time,
    hazard_of,
    implied_interval,
    log_gain,
    thresholds_at_rates,
)

DEFAULT_RATES = (0.9, 0.8)
METHODS = ("horizon", "follow-up")

Values = float | Sequence[float] | None


def thresholds(
    data: Source,
    horizon: float | None = None,
    *,
    risk: str | None = None,
    model: RiskModel | Document | None = None,
    marker: str | None = None,
    cox_index: str | None = None,
    compare: str | None = None,
    compare_model: RiskModel | Document | None = None,
    rates: Values = None,
    at: Values = None,
    compare_at: Values = None,
    prevalence: float | None = None,
    recalibrate: str | None = None,
    time: str = "time",
    time_unit: str | None = None,
    event: str = "event",
    two_means: str | None = None,
    censoring_on: str | Sequence[str] | None = None,
    binary: bool = False,
    report: str | PathLike[str] | None = None,
) -> Thresholds:
    """Cut risks into groups, and say whom each threshold catches and how they fare.

    Args:
        data: A DataFrame or a file, with a row for each person.
        horizon: The time that the risks are for; by default the model's. Without times, none.
        risk, marker, cox_index: The column to cut, as one of: a risk by the horizon ("risk" by
            default), any number, or a Cox linear predictor to make risks of.
        model: A model to score the people with, in place of a column.
        compare, compare_model: A second column of the same kind, or a second model.
        rates: One or two specificities to cut at, or below 0.5 shares of events missed. By
            default 0.9 and 0.8.
        at, compare_at: One or two values to cut at instead, and those of the second column.
        prevalence: The population's share with the event, if the sample's differs.
        recalibrate: First scale the hazards to the risk at the "horizon", or to all "follow-up".
        time, time_unit, event, two_means, censoring_on, binary: As in `validate`.
        report: Where to write the HTML report.

    Returns:
        A `Thresholds`. Faults in the input raise one `InputError` that lists them.

    Example:
        >>> ohdsi_lite.thresholds("risks.csv", horizon=5, at=[0.1, 0.2]).rows("groups")
    """
    keep_apart([data, model, compare_model], [report])
    kinds = [each for each in (risk, model, marker, cox_index) if each is not None]
    sources = [marker or cox_index or risk_source(risk, model) or "risk"]
    sources += filter(None, [risk_source(compare, compare_model)])
    are_risks, named = not (marker or cox_index), column_names(censoring_on)
    rates, at, compare_at = map(_listed, (rates, at, compare_at))
    recalibrate = recalibrate or (METHODS[0] if cox_index else None)
    people, horizon, unit = timed_table(
        data, sources, [event, *named], time, horizon, binary=binary, unit=time_unit
    )
    binary = horizon is None
    people.faults += _choice_faults(len(kinds), sources, bool(marker), prevalence, recalibrate)
    people.faults += _cut_faults(rates, at, compare_at, bool(marker), len(sources) > 1)
    if compare_model is not None and not are_risks:
        people.faults.append("A model gives risks, so it is compared only with risks.")
    if binary and recalibrate == "follow-up":
        people.faults.append("A binary outcome has no follow-up. Recalibrate to the horizon.")
    followed = np.ones(len(people)) if binary else people.times(time)
    happened, died = people.outcomes(event, two_means)
    read = people.risks if are_risks else people.numbers
    inputs = [
        {each: read(each)} if isinstance(each, str) else read_predictors(people, each.predictors)
        for each in sources
    ]
    people.check()
    for by_time in (None, horizon):  # the crude figures need people who never have the event
        check_follow_up(people.name, followed, happened, by_time)

    values, terms = _scores(sources, inputs, horizon)
    risks, recalibration = values * are_risks, pd.DataFrame()
    with threadpool_limits(1):
        outcomes = followed, happened, died
        order, allowed = follow(people, outcomes, horizon, values, risks, named, terms)
        scores = {n: each[order] for n, each in zip(source_names(sources), values, strict=True)}
        cohort = WeightedCohort(allowed.outcomes.follow_up, horizon or 1, prevalence, allowed.doubt)
        if recalibrate:
            recalibration, scores = _recalibrated(cohort, scores, recalibrate, bool(cox_index))
            cohort = _at_new_interval(people.name, cohort, recalibration, recalibrate)
        models = [
            _scored(name, scores[name], cohort.people.event, cuts, rates, bool(marker))
            for name, cuts in zip(scores, (at, compare_at or at), strict=False)
        ]
        result = analyse(cohort, models, recalibrate, binary=binary, unit=unit)
    used = fingerprint([followed, happened, *[died] * bool(died.any()), *values])
    result = replace(
        result, recalibration=recalibration, fingerprint=used, subject=people.subject(event)
    )
    if binary:
        result = result.without_time()
    if report is not None:
        result.write_report(report)
    return result


def _scores(
    sources: list[str | RiskModel], inputs: list[dict[str, Floats]], horizon: float | None
) -> tuple[list[Floats], list[Floats]]:
    """What is cut, and the models' terms, on which loss to follow-up may depend."""
    scores, terms = [], []
    for each, given in zip(sources, inputs, strict=True):
        if isinstance(each, str):
            scores.append(given[each])
        else:
            scores.append(each.predict(given, horizon, binary=horizon is None).risk)
            terms += list(all_terms(given, each.predictors))
    return scores, terms


def _listed(values: Values) -> list[float]:
    return [] if values is None else np.atleast_1d(np.asarray(values, dtype=float)).tolist()


def _choice_faults(
    kinds: int,
    columns: list[str | RiskModel],
    marker: bool,
    prevalence: float | None,
    method: str | None,
) -> list[str]:
    rules = {
        "Name only one of a risk, a model, a marker and a Cox index.": kinds > 1,
        f"{columns[0]} is compared with itself. Name another column.": (
            isinstance(columns[0], str) and columns[1:] == columns[:1]
        ),
        f"The prevalence is a share between 0 and 1, such as 0.2, not {prevalence}.": (
            prevalence is not None and not 0 < prevalence < 1
        ),
        f"Recalibrate to {' or '.join(METHODS)}, not {method}.": method not in (None, *METHODS),
        "A marker has no risks to recalibrate. If it is a log hazard ratio, name it as a Cox "
        "index.": marker and method,
        "Recalibrating to follow-up gives each model its own interval, so two cannot be compared. "
        "Recalibrate to the horizon.": method == "follow-up" and len(columns) > 1,
    }
    return [fault for fault, broken in rules.items() if broken]


def _cut_faults(
    rates: list[float], at: list[float], compare_at: list[float], marker: bool, compared: bool
) -> list[str]:
    rules = {
        "Give thresholds by rate or by value, not both.": rates and at,
        "Give at most two thresholds or rates.": max(map(len, (rates, at, compare_at))) > 2,
        "A threshold for a second model needs its column too.": compare_at and not compared,
    }
    faults = [fault for fault, broken in rules.items() if broken]
    faults += [
        f"A rate is between 0 and 1, such as 0.9, not {r:g}." for r in rates if not 0 < r < 1
    ]
    if not marker:
        return faults + threshold_faults(*at, *compare_at)
    endless = (value for value in (*at, *compare_at) if not math.isfinite(value))
    return faults + [f"A threshold must be a finite number, not {value:g}." for value in endless]


def _recalibrated(
    cohort: WeightedCohort, scores: dict[str, Floats], method: str, are_indices: bool
) -> tuple[pd.DataFrame, dict[str, Floats]]:
    tables, risks = [], {}
    for name, score in scores.items():
        with np.errstate(divide="ignore"):
            log_hazard = score if are_indices else np.log(hazard_of(score))
        try:
            table, by_method = _recalibrations(cohort, log_hazard)
        except NotEstimableError as reason:
            raise InputError(f"{name} cannot be recalibrated: {reason} Do not round.") from None
        tables.append(labelled(table, model=name))
        risks[name] = by_method[method]
    return pd.concat(tables, ignore_index=True), risks


def _recalibrations(
    cohort: WeightedCohort, log_hazard: Floats
) -> tuple[pd.DataFrame, dict[str, Floats]]:
    """A row and the new risks for each method.

    "horizon" matches the observed risk. "follow-up" matches the count of all events, which
    ignores censoring, and then finds the interval that such risks are for.
    """
    people, weights = cohort.exposed, cohort.weights
    targets = cohort.observed_risk, float(np.average(people.event, weights=weights))
    rows, risks = [], {}
    for method, target in zip(METHODS, targets, strict=True):
        shift = log_gain(log_hazard, weights, target)
        risks[method] = risk = risk_of(log_hazard + shift)
        at_horizon = method == "horizon"
        interval = cohort.horizon if at_horizon else implied_interval(people, risk, weights)
        last = events_over_time(people, hazard_of(risk), weights).iloc[-1]
        with np.errstate(over="ignore", divide="ignore", invalid="ignore"):
            gain, oe = np.exp(shift), last.observed * interval / last.expected
        rows.append({"method": method, "gain": gain, "interval": interval, "oe_after": oe})
    return pd.DataFrame(rows), risks


def _at_new_interval(
    name: str, cohort: WeightedCohort, table: pd.DataFrame, method: str
) -> WeightedCohort:
    interval = float(table.interval[table.method == method].iloc[0])
    if horizon_faults(name, cohort.people.time, cohort.people.event, interval):
        raise InputError(
            f"{name}: recalibrating to follow-up finds no interval within follow-up that the new "
            "risks are for. Recalibrate to the horizon."
        )
    return replace(cohort, horizon=interval)


def _scored(
    name: str, values: Floats, event: Flags, at: list[float], rates: list[float], marker: bool
) -> Scored:
    sign = -1 if marker and values[event].mean() < values[~event].mean() else 1
    score, used = sign * values, () if at else tuple(rates or DEFAULT_RATES)
    cuts = sign * np.array(at) if at else thresholds_at_rates(score, event, used)
    return Scored(name, score, np.unique(cuts), used, marker, sign)
