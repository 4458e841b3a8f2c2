"""Developing a Cox model from a model file and a table of people."""

from dataclasses import replace
from os import PathLike

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from ohdsi_lite.core import Floats
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.fingerprint import fingerprint
from ohdsi_lite.io.parse import MISSING
from ohdsi_lite.prediction.develop.fit import FittedPlan
from ohdsi_lite.prediction.develop.plan import ModelPlan
from ohdsi_lite.prediction.losses import allow_for_losses
from ohdsi_lite.prediction.model import Document, read_document
from ohdsi_lite.prediction.people import People, Source, horizon_faults
from ohdsi_lite.prediction.predictors import read_predictors
from ohdsi_lite.prediction.results import Development
from ohdsi_lite.prediction.stats.follow_up import AtHorizon, FollowUp
from ohdsi_lite.prediction.validate.description import table_one
from ohdsi_lite.prediction.validate.tables import assess, fixed_order
from ohdsi_lite.prediction.validate.workflow import option_faults

# More than this, and a column of text is names or ids, which Table 1 must not list.
MAX_CLASSES = 20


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
    """Fit the Cox model that a model file, or a dict with its keys, describes.

    `bootstrap` is the number of refits that correct its measures for optimism. Keep the model with
    `.model.save(path)`, and use it with `.model.score(frame)` or `validate(frame, model=...)`.
    An event of 2 is a death without the event. A second model of those gives the absolute risk.
    """
    wanted = read_document(ModelPlan, plan)
    people = People(data, [wanted.time, wanted.event, *wanted.predictors, *wanted.describe])
    people.faults += option_faults(threshold, bootstrap, seed)
    time, (event, death) = people.times(wanted.time), people.outcomes(wanted.event, two_means)
    values = read_predictors(people, wanted.predictors)
    classes = {column: coding.classes for column, coding in wanted.predictors.items()}
    described = dict(values)
    for column in (column for column in wanted.describe if column not in values):
        described[column], classes[column] = _any_column(people, column)
    people.check()
    if faults := horizon_faults(people.name, time, event, wanted.horizon):
        raise InputError(faults)

    order = fixed_order(time, 1.0 * ~event, 1.0 * death, *values.values())
    values = {column: each[order] for column, each in values.items()}
    outcomes = AtHorizon(FollowUp(time[order], event[order], death[order]), wanted.horizon)
    with threadpool_limits(1):
        fitted = FittedPlan(wanted, outcomes, values)
        given, terms = fitted.model.predict(values, wanted.horizon), list(fitted.terms)
        allowed = allow_for_losses(outcomes, [given.lp], [given.risk], terms)
        outcomes = allowed.outcomes
        apparent = assess(outcomes, {wanted.name: given}, threshold=threshold, doubt=allowed.doubt)
        data_used = fingerprint([time, event, *[death] * outcomes.competing, *described.values()])
        apparent = replace(
            apparent, table_one=table_one(described, classes), seed=seed, fingerprint=data_used
        )
        development = fitted.development(outcomes, apparent, bootstrap, seed)
    if report is not None:
        from ohdsi_lite.prediction.validate.view.pages import development_page

        development_page(development).write(report)
    return development


def _any_column(people: People, column: str) -> tuple[Floats, list[str]]:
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
