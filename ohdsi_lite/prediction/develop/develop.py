"""Developing a Cox model from a model file and a table of people, and the verdict on it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from ohdsi_lite.core import Floats
from ohdsi_lite.io.parse import MISSING
from ohdsi_lite.io.table import Source, fingerprint
from ohdsi_lite.io.writing import keep_apart
from ohdsi_lite.prediction.develop.fit import FittedPlan, ModelPlan
from ohdsi_lite.prediction.model import Document, RiskModel, read_document, read_predictors
from ohdsi_lite.prediction.outcomes import (
    allow_for_losses,
    check_follow_up,
    fixed_order,
    resample_faults,
    threshold_faults,
)
from ohdsi_lite.prediction.people import PersonTable
from ohdsi_lite.prediction.results import LIMITS, RiskTables, allowances, empty_table, labelled
from ohdsi_lite.prediction.stats.follow_up import AtHorizon, FollowUp
from ohdsi_lite.prediction.stats.performance import LABELS
from ohdsi_lite.prediction.time_units import unit_of
from ohdsi_lite.prediction.validate.measures import assess, table_one
from ohdsi_lite.prediction.validate.result import Validation
from ohdsi_lite.report.blocks import Block, Card
from ohdsi_lite.report.formats import listing, number, p_value

if TYPE_CHECKING:
    from ohdsi_lite.report.page import Page

# ruff: noqa: RUF009 (`empty_table` makes a field with a factory)

# More than this, and a column of text is names or ids, which Table 1 must not list.
MAX_CLASSES = 20
OVERFITTED_SLOPE = 0.9
DRIFT_P = 0.05


@dataclass(frozen=True, eq=False, repr=False)
class Development(RiskTables):
    """What `develop` found. A table that does not apply is empty.

    It prints its verdict, and has `figures`, `write_report(path)`, `tables()` and `as_record()`.

    Attributes:
        model: The `RiskModel`, to save, to score people with, or to give to `validate`.
        apparent: Its `Validation` on the people that it was fitted to.
        fit: One row: people, events, terms, log_likelihood, lr_chisq, score_chisq, center, dxy,
            r2_nagelkerke, r2_adjusted_people, r2_adjusted_events and refits.

    Example:
        >>> ohdsi_lite.develop("model.toml", "people.csv").internal
    """

    model: RiskModel
    apparent: Validation
    fit: pd.DataFrame
    coefficients: pd.DataFrame  # term, coefficient, se, z, p
    internal: pd.DataFrame  # metric, apparent, optimism, corrected
    notices: pd.DataFrame = empty_table("message")
    linearity: pd.DataFrame = empty_table("predictor", "chisq", "df", "p")
    shapes: pd.DataFrame = empty_table("predictor", "value", *LIMITS)
    # The predictor "" stands for all together. The period is "horizon" or "all" follow-up.
    proportional_hazards: pd.DataFrame = empty_table("period", "predictor", "chisq", "df", "p")
    drift: pd.DataFrame = empty_table("term", "time", *LIMITS, "constant")
    epochs: pd.DataFrame = empty_table(
        "start", "end", "people", "events", "term", "coefficient", "se"
    )

    @property
    def warnings(self) -> list[str]:
        return [*self.notices.message, *self.apparent.warnings]

    def as_record(self) -> dict[str, Any]:
        listed = ("coefficients", "internal", "proportional_hazards", "linearity", "epochs")
        records = {name: getattr(self, name).to_dict("records") for name in listed}
        records["apparent_useful_thresholds"] = self.apparent.usefulness().as_record()
        return {"fit": self.fit.to_dict("records")[0]} | records

    def answer(self) -> Iterator[Block]:
        yield from development_verdict(self).blocks()
        yield pd.DataFrame(
            {"term": term, "coefficient": f"{value:.4g}", "se": f"{se:.3g}", "p": p_value(p)}
            for term, value, se, _, p in self.coefficients.itertuples(index=False)
        )
        measures = self.internal[["apparent", "corrected"]].map(number, decimals=3)
        yield labelled(measures, measure=self.internal.metric.map(LABELS))

    def _page(self) -> "Page":
        from ohdsi_lite.prediction.develop.view import development_page

        return development_page(self)


def develop(
    plan: Document,
    data: Source,
    *,
    threshold: float | None = None,
    two_means: str | None = None,
    bootstrap: int = 200,
    seed: int = 0,
    report: str | PathLike[str] | None = None,
) -> Development:
    """Fit a Cox risk model, check its form, and correct its performance for optimism.

    Args:
        plan: A model file, or a dict with its keys: the horizon and how each predictor enters.
        data: A DataFrame or a file, with a row for each person. An event of 2 is a death without
            the event; a second model of those then gives the absolute risk.
        threshold: The risk from which one would treat, for the net benefit.
        two_means: "death" or "event", where the events are coded only 1 and 2.
        bootstrap, seed: The refits that correct the measures for optimism.
        report: Where to write the HTML report.

    Returns:
        A `Development`. Faults in the input raise one `InputError` that lists them.

    Example:
        >>> plan = {"horizon": 5, "predictors": {"age": {}, "nodes": {"log": True, "floor": 1}}}
        >>> ohdsi_lite.develop(plan, "people.csv").model.save("model.json")
    """
    keep_apart([plan, data], [report])
    wanted = read_document(ModelPlan, plan)
    people = PersonTable(data, [wanted.time, wanted.event, *wanted.predictors, *wanted.describe])
    people.faults += threshold_faults(threshold) + resample_faults(bootstrap, seed, fewest=1)
    time, (event, death) = people.times(wanted.time), people.outcomes(wanted.event, two_means)
    values = read_predictors(people, wanted.predictors)
    classes = {column: coding.classes for column, coding in wanted.predictors.items()}
    described = dict(values)
    for column in (column for column in wanted.describe if column not in values):
        described[column], classes[column] = _any_column(people, column)
    people.check()
    unit = unit_of(wanted.time_unit, people.spelt(wanted.time), ())
    wanted = wanted.model_copy(update={"time_unit": unit})
    check_follow_up(people.name, time, event, wanted.horizon)

    order = fixed_order(time, event, death, *values.values())
    values = {column: each[order] for column, each in values.items()}
    outcomes = AtHorizon(FollowUp(time[order], event[order], death[order]), wanted.horizon)
    with threadpool_limits(1):
        fitted = FittedPlan(wanted, outcomes, values)
        given, terms = fitted.model.predict(values, wanted.horizon), list(fitted.terms)
        allowed = allow_for_losses(outcomes, [given.lp], [given.risk], terms)
        outcomes = allowed.outcomes
        apparent = assess(
            outcomes, {wanted.name: given}, threshold=threshold, doubt=allowed.doubt, unit=unit
        )
        data_used = fingerprint([time, event, *[death] * outcomes.competing, *described.values()])
        apparent = replace(
            apparent,
            table_one=table_one(described, classes),
            seed=seed,
            fingerprint=data_used,
            subject=people.subject(wanted.event),
        )
        tables = fitted.tables(outcomes, apparent, bootstrap, seed)
    development = Development(fitted.model, apparent, **tables)
    if report is not None:
        development.write_report(report)
    return development


def _any_column(people: PersonTable, column: str) -> tuple[Floats, list[str]]:
    """Numbers if it holds them, or else classes. Values may be missing."""
    known = len(people.faults)
    numbers = people.numbers(column, allow_missing=True)
    if len(people.faults) == known:
        return numbers, []
    cells = ["missing" if cell.lower() in MISSING else cell for cell in people.text(column)]
    places, names = pd.factorize(np.array(cells, dtype=object), sort=True)
    if len(names) <= MAX_CLASSES:
        del people.faults[known:]
    return places.astype(np.float64), list(names)


def development_verdict(development: Development) -> Card:
    corrected = development.internal.set_index("metric").corrected
    slope, auc = corrected.calibration_slope, corrected.auc
    findings = [
        f"Corrected for optimism, its AUC is {number(auc, 3)} and its calibration slope "
        f"{number(slope, apart_from=OVERFITTED_SLOPE)}; a slope under 1 is overfitting."
    ] * (not math.isnan(slope))
    if math.isnan(slope):
        tone, headline = "open", "The model is fitted, but not checked for overfitting"
    elif slope < OVERFITTED_SLOPE:
        tone, headline = "caution", "The model is overfitted: its risks will be too extreme"
    elif len(development.notices):
        tone, headline = "caution", "The data are thin for this model"
    else:
        tone, headline = "ready", "The model shows little overfitting"

    flattered = " That is in the people it was fitted to, and so flatters it."
    apparent = development.apparent
    findings.append(apparent.acting() + flattered * (not apparent.in_doubt))
    tests = development.proportional_hazards
    drifting = tests[(tests.period == "horizon") & (tests.p < DRIFT_P)].predictor.tolist()
    if "" in drifting:
        which = listing(filter(None, drifting)) if len(drifting) > 1 else "its predictors"
        findings.append(
            f"The hazard ratios of {which} change before the horizon, so risks at earlier times "
            "deserve less trust."
        )
    lines = development.linearity
    straight = [c for c, each in development.model.predictors.items() if not each.knots]
    if bent := lines[(lines.p < DRIFT_P) & lines.predictor.isin(straight)].predictor.tolist():
        findings.append(f"A straight line fits {listing(bent)} poorly. Consider a spline.")
    if development.model.death:
        findings.append("A second Cox model, of death before the event, is part of every risk.")
    findings += allowances(development.apparent.about)
    findings.append("Validate it on other people before it guides care.")
    return Card(development.model.name, tone, headline, findings)
