"""Validating predicted risks, or a saved model, on a table of people."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike

import numpy as np
from threadpoolctl import threadpool_limits

from ohdsi_lite.core import Floats
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.table import Source, fingerprint
from ohdsi_lite.io.writing import keep_apart
from ohdsi_lite.prediction.model import Document, RiskModel, all_terms, read_predictors
from ohdsi_lite.prediction.outcomes import (
    check_follow_up,
    column_names,
    follow,
    resample_faults,
    threshold_faults,
)
from ohdsi_lite.prediction.risk_sources import risk_source, source_names, timed_table
from ohdsi_lite.prediction.stats.predictions import Predictions
from ohdsi_lite.prediction.validate.measures import assess, table_one
from ohdsi_lite.prediction.validate.result import Validation


def validate(
    data: Source,
    horizon: float | None = None,
    *,
    threshold: float | None = None,
    risk: str | None = None,
    model: RiskModel | Document | None = None,
    compare_risk: str | None = None,
    compare_model: RiskModel | Document | None = None,
    time: str = "time",
    time_unit: str | None = None,
    event: str = "event",
    two_means: str | None = None,
    censoring_on: str | Sequence[str] | None = None,
    binary: bool = False,
    bootstrap: int = 0,
    seed: int = 0,
    curves: bool = True,
    times: Sequence[float] | None = None,
    report: str | PathLike[str] | None = None,
) -> Validation:
    """Say whether predicted risks hold: calibration, discrimination and net benefit.

    Args:
        data: A DataFrame or a file, with a row for each person.
        horizon: The time that the risks are for; by default the model's.
        threshold: The risk from which one would treat, for the net benefit.
        risk, model: The column of risks ("risk" by default), or a model to score the people with.
        compare_risk, compare_model: The same, of a second model to compare.
        time, event: The columns of follow-up. An event is 1, censoring 0 and a competing death 2.
        time_unit: "days", "weeks", "months" or "years", for the report. By default it is read from
            the end of the header of the times, or from the model.
        two_means: "death" or "event", where the events are coded only 1 and 2.
        censoring_on: Columns, known at the start, on which loss to follow-up may depend.
            The risks and a model's predictors are always among them.
        binary: Ignore the times. A table without times has a binary outcome anyway.
        bootstrap, seed: Resamples that replace the analytic limits of IPA, ICI, E50 and E90.
        curves, times: Whether to compute the curves, and the times of those of discrimination.
        report: Where to write the HTML report.

    Returns:
        A `Validation`. Faults in the input raise one `InputError` that lists them.

    Example:
        >>> found = ohdsi_lite.validate("risks.csv", horizon=5, threshold=0.2)
        >>> found.interval("oe_ratio")
    """
    keep_apart([data, model, compare_model], [report])
    sources = [risk_source(risk, model) or "risk"]
    sources += filter(None, [risk_source(compare_risk, compare_model)])
    named = column_names(censoring_on)
    people, horizon, unit = timed_table(
        data, sources, [event, *named], time, horizon, binary=binary, unit=time_unit
    )
    binary = horizon is None

    people.faults += threshold_faults(threshold) + resample_faults(bootstrap, seed)
    happened, died = people.outcomes(event, two_means)
    followed = np.ones(len(people)) if binary else people.times(time)
    inputs = [
        {each: people.risks(each)}
        if isinstance(each, str)
        else read_predictors(people, each.predictors)
        for each in sources
    ]
    people.check()
    check_follow_up(people.name, followed, happened, horizon)
    if horizon and times is not None and not all(0 < each <= horizon for each in times):
        raise InputError(f"The times of the curves must be above 0 and at most {horizon:g}.")

    made = [
        Predictions.of_risks(values[each], binary=binary)
        if isinstance(each, str)
        else each.predict(values, horizon, binary=binary)
        for each, values in zip(sources, inputs, strict=True)
    ]
    terms: list[Floats] = []
    predictors, classes = dict[str, Floats](), dict[str, list[str]]()
    for each, values in zip(sources, inputs, strict=True):
        if isinstance(each, RiskModel):
            terms += list(all_terms(values, each.predictors))
            predictors |= values
            classes |= {column: coding.classes for column, coding in each.predictors.items()}
    scores, risks = [each.lp for each in made], [each.risk for each in made]
    with threadpool_limits(1):
        outcomes = followed, happened, died
        order, allowed = follow(people, outcomes, horizon, scores, risks, named, terms)
        validation = assess(
            allowed.outcomes,
            {
                name: each.take(order)
                for name, each in zip(source_names(sources), made, strict=True)
            },
            binary=binary,
            threshold=threshold,
            bootstrap=bootstrap,
            seed=seed,
            curves=curves or report is not None,
            times=times,
            doubt=allowed.doubt,
            unit=unit,
        )
    read = (each for values in inputs for each in values.values())
    used = fingerprint([followed, happened, *[died] * bool(died.any()), *read])
    described = table_one(predictors, classes)
    validation = replace(
        validation, table_one=described, seed=seed, fingerprint=used, subject=people.subject(event)
    )
    if report is not None:
        validation.write_report(report)
    return validation
