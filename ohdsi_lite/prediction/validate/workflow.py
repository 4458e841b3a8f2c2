"""Validating predicted risks, or a saved model, on a table of people."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike

import numpy as np
from threadpoolctl import threadpool_limits

from ohdsi_lite.core import Flags, Floats
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.fingerprint import fingerprint
from ohdsi_lite.prediction.losses import allow_for_losses
from ohdsi_lite.prediction.model import Document, RiskModel
from ohdsi_lite.prediction.people import People, Source, horizon_faults
from ohdsi_lite.prediction.predictors import all_terms, read_predictors
from ohdsi_lite.prediction.results import Validation
from ohdsi_lite.prediction.stats.follow_up import AtHorizon, FollowUp
from ohdsi_lite.prediction.stats.predictions import Predictions
from ohdsi_lite.prediction.validate.description import table_one
from ohdsi_lite.prediction.validate.tables import assess, fixed_order
from ohdsi_lite.stats.intervals import MAX_RESAMPLES, MIN_RESAMPLES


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
    """How well predictions hold on these people: a DataFrame or a CSV file.

    They come from the column `risk`, or from a `model`, whose horizon is then the default. A table
    without times, or `binary=True`, has a binary outcome. `bootstrap` resamples replace the
    analytic limits of IPA, ICI, E50 and E90. `times` are those of the discrimination curves.
    An `event` of 2 is a competing death. Loss to follow-up may depend on the risks, on a model's
    predictors and on the columns `censoring_on`.
    """
    sources = [_source(risk, model) or "risk"]
    sources += filter(None, [_source(compare_risk, compare_model)])
    if binary and horizon is not None:
        raise InputError("A binary outcome has no horizon. Give one or the other.")
    needed = [c for each in sources for c in ([each] if isinstance(each, str) else each.predictors)]
    if time != "time" or horizon is not None:
        needed.append(time)
    named = column_names(censoring_on)
    people = People(data, [event, *needed, *named], [time])
    binary = binary or time not in people
    if not binary and horizon is None:
        horizon = _own_horizon(people, sources)

    people.faults += option_faults(threshold, bootstrap, seed)
    if 0 < bootstrap < MIN_RESAMPLES:
        people.faults.append(f"Limits need at least {MIN_RESAMPLES} resamples, not {bootstrap}.")
    happened, died = people.outcomes(event, two_means)
    followed = np.ones(len(people)) if binary else people.times(time)
    inputs = [
        {each: people.risks(each)}
        if isinstance(each, str)
        else read_predictors(people, each.predictors)
        for each in sources
    ]
    people.check()
    _check_follow_up(people.name, followed, happened, horizon, times)

    made = [
        Predictions.of_risks(values[each], binary=binary)
        if isinstance(each, str)
        else each.predict(values, horizon, binary=binary)
        for each, values in zip(sources, inputs, strict=True)
    ]
    covariates = [term for column in named for term in people.covariate(column)]
    for each, values in zip(sources, inputs, strict=True):
        covariates += [] if isinstance(each, str) else list(all_terms(values, each.predictors))
    kind = 1.0 * ~happened + died
    order = fixed_order(followed, kind, *(each.lp for each in made), *covariates)
    made = [each.take(order) for each in made]
    # Someone who died without a binary outcome is simply without it.
    follow_up = FollowUp(followed[order], happened[order], None if binary else died[order])
    with threadpool_limits(1):
        allowed = allow_for_losses(
            AtHorizon(follow_up, horizon or 1.0),
            [each.lp for each in made],
            [each.risk for each in made],
            [each[order] for each in covariates],
            dict if named else lambda: people.other_covariates(order),
        )
        validation = assess(
            allowed.outcomes,
            dict(zip(_names(sources), made, strict=True)),
            binary=binary,
            threshold=threshold,
            bootstrap=bootstrap,
            seed=seed,
            curves=curves or report is not None,
            times=times,
            doubt=allowed.doubt,
        )
    read = (each for values in inputs for each in values.values())
    used = fingerprint([followed, happened, *[died] * bool(died.any()), *read])
    validation = replace(_described(validation, sources, inputs), seed=seed, fingerprint=used)
    if report is not None:
        from ohdsi_lite.prediction.validate.view.pages import validation_page

        validation_page(validation).write(report)
    return validation


def column_names(given: str | Sequence[str] | None) -> list[str]:
    return [given] if isinstance(given, str) else list(given or ())


def option_faults(threshold: float | None, bootstrap: int, seed: int) -> list[str]:
    faults = []
    if threshold is not None and not 0 < threshold < 1:
        faults.append(f"The threshold is a risk between 0 and 1, such as 0.2, not {threshold:g}.")
    if min(bootstrap, seed) < 0:
        faults.append("The number of resamples and the seed cannot be negative.")
    if bootstrap > MAX_RESAMPLES:
        faults.append(f"--bootstrap takes at most {MAX_RESAMPLES:,} resamples, not {bootstrap:,}.")
    return faults


def _source(column: str | None, model: RiskModel | Document | None) -> str | RiskModel | None:
    if column is not None and model is not None:
        raise InputError(f"Risks come from the column {column} or from a model. Give only one.")
    return column if model is None else RiskModel.load(model)


def _own_horizon(people: People, sources: list[str | RiskModel]) -> float:
    for each in sources:
        if isinstance(each, RiskModel) and each.horizon:
            return each.horizon
    raise InputError(
        f"{people.name} has times, so give the horizon: the time that the risks are for. "
        "To ignore the times, say that the outcome is binary."
    )


def _check_follow_up(
    name: str, time: Floats, event: Flags, horizon: float | None, times: Sequence[float] | None
) -> None:
    if horizon is None:
        if event.all():
            raise InputError(f"{name}: all {event.size:,} rows have the event. Add those without.")
    elif faults := horizon_faults(name, time, event, horizon):
        raise InputError(faults)
    elif times is not None and not all(0 < each <= horizon for each in times):
        raise InputError(f"The times of the curves must be above 0 and at most {horizon:g}.")


def _names(sources: list[str | RiskModel]) -> list[str]:
    names = [each if isinstance(each, str) else each.name for each in sources]
    if len(set(names)) == len(names):
        return names
    return [f"{name} {number}" for number, name in enumerate(names, 1)]


def _described(
    validation: Validation, sources: list[str | RiskModel], inputs: list[dict[str, Floats]]
) -> Validation:
    values, classes = dict[str, Floats](), dict[str, list[str]]()
    for each, read in zip(sources, inputs, strict=True):
        if isinstance(each, RiskModel):
            values |= read
            classes |= {column: coding.classes for column, coding in each.predictors.items()}
    return replace(validation, table_one=table_one(values, classes))
