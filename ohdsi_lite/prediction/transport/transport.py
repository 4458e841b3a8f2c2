"""Transporting a risk model from a source with outcomes to a target without."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

from numpy.typing import ArrayLike
from threadpoolctl import threadpool_limits

from ohdsi_lite.errors import InputError, NotEstimableError
from ohdsi_lite.io.digest import digest
from ohdsi_lite.io.table import Source, fingerprint
from ohdsi_lite.io.writing import keep_apart
from ohdsi_lite.prediction.model import Document, RiskModel
from ohdsi_lite.prediction.outcomes import column_names
from ohdsi_lite.prediction.time_units import unit_of
from ohdsi_lite.prediction.transport.analysis import transport_to_rows, transport_to_summary
from ohdsi_lite.prediction.transport.populations import Populations
from ohdsi_lite.prediction.transport.request import TransportRequest
from ohdsi_lite.prediction.transport.result import Transport
from ohdsi_lite.prediction.transport.stats.sample import PersonRows, TargetSummary


def transport(
    source: Source,
    target: Source | TargetSummary,
    *,
    outcome: str = "outcome",
    risk: str = "risk",
    model: RiskModel | Document | None = None,
    horizon: float | None = None,
    time_unit: str | None = None,
    two_means: str | None = None,
    censoring_on: str | Sequence[str] | None = (),
    terms: str | Sequence[str] | None = (),
    outcome_terms: str | Sequence[str] | None = (),
    ignore: str | Sequence[str] | None = (),
    categorical: str | Sequence[str] | None = (),
    by: str | None = None,
    within: str | Sequence[str] | None = (),
    weight: str | None = None,
    tailor: bool = False,
    impute: int = 0,
    complete_cases: bool = False,
    bootstrap: int = 500,
    seed: int = 0,
    report: str | PathLike[str] | None = None,
) -> Transport:
    """Estimate a risk model's Brier score and AUC in a target population without outcomes.

    Args:
        source: A DataFrame or a file, with each person's covariates, risk and outcome.
        target: The same without outcomes, or a summary from `summarise_target` or `read_summary`.
        outcome, risk: The columns of the outcome, 1 or 0, and of the predicted risk.
        model: A risk model to score both with, in place of `risk`.
        horizon: The time that the risks are for, if the source has times; by default the model's.
        time_unit, two_means, censoring_on: As in `validate`. Loss follows the covariates too.
        terms, outcome_terms: Such as "log(age)" or "age*smoker", of the membership model and, if
            they differ, of the outcome model. By default each shared column is a main effect.
        ignore, categorical: Columns that are no covariates, and whose numbers name categories.
        by: A column whose levels are also analysed apart.
        within: Covariates in whose range in the source the target is kept.
        weight: The target's survey weight; by default survey_weight, if present.
        tailor: Fit a model for the target, and judge it on rows that it has not seen.
        impute, complete_cases: Impute missing covariates this many times, or drop those rows.
        bootstrap, seed: The resamples for the intervals; 0 for none.
        report: Where to write the HTML report.

    Returns:
        A `Transport`. Faults in the input raise one `InputError` that lists them.

    Example:
        >>> ohdsi_lite.transport("cohort.csv", "survey.csv", terms=["log(age)", "sex"]).headline
    """
    keep_apart([source, target, model], [report])
    request = TransportRequest(
        outcome=outcome,
        risk=risk,
        model=None if model is None else RiskModel.load(model),
        horizon=horizon,
        two_means=two_means,
        censoring_on=column_names(censoring_on),
        terms=column_names(terms),
        outcome_terms=column_names(outcome_terms),
        ignore=column_names(ignore),
        categorical=column_names(categorical),
        by=by,
        within=column_names(within),
        weight=weight,
        tailor=tailor,
        impute=impute,
        complete_cases=complete_cases,
        bootstrap=bootstrap,
        seed=seed,
    )
    request.check()
    unit = unit_of(time_unit, "", [request.model.time_unit] if request.model else [])
    read = Populations(source, target, request)
    try:
        with threadpool_limits(1):
            if isinstance(read.target, TargetSummary):
                result = transport_to_summary(read.source, read.target, read.plan)
            else:
                result = transport_to_rows(read.source, read.target, read.plan)
    except NotEstimableError as reason:
        raise InputError([f"Nothing can be estimated: {reason}.", *read.notices]) from None
    result = replace(
        result,
        horizon=request.risk_horizon,
        time_unit=unit,
        model_name=request.model.name if request.model and not tailor else "",
        subject=read.subject,
        notices=[*read.notices, *result.notices],
        fingerprint=fingerprint(_columns(read.source), _columns(read.target)),
        files=[Path(each).name for each in (source, target) if isinstance(each, str | PathLike)],
    )
    if report is not None:
        result.write_report(report)
    return result


def _columns(people: PersonRows | TargetSummary) -> list[ArrayLike]:
    if isinstance(people, TargetSummary):
        return [[digest(people)]]
    named = [people.columns[name] for name in sorted(people.columns)]
    return [
        *named,
        people.outcome,
        people.weight,
        *([] if people.time is None else [people.time, *people.of_loss]),
    ]
