"""Transporting a risk model from a source with outcomes to a target without."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

from numpy.typing import ArrayLike
from threadpoolctl import threadpool_limits

from ohdsi_lite.errors import InputError, NotEstimableError
from ohdsi_lite.io.digest import digest
from ohdsi_lite.io.fingerprint import fingerprint
from ohdsi_lite.prediction.model import Document, RiskModel
from ohdsi_lite.prediction.people import Source
from ohdsi_lite.prediction.transport.populations import Populations
from ohdsi_lite.prediction.transport.request import Request
from ohdsi_lite.prediction.transport.stats.analysis import (
    TransportAnalysis,
    transport_to_rows,
    transport_to_summary,
)
from ohdsi_lite.prediction.transport.stats.sample import PersonRows
from ohdsi_lite.prediction.transport.stats.summary import TargetSummary


def transport(
    source: Source,
    target: Source | TargetSummary,
    *,
    outcome: str = "outcome",
    risk: str = "risk",
    model: RiskModel | Document | None = None,
    horizon: float | None = None,
    two_means: str | None = None,
    censoring_on: Sequence[str] = (),
    terms: Sequence[str] = (),
    outcome_terms: Sequence[str] = (),
    ignore: Sequence[str] = (),
    categorical: Sequence[str] = (),
    by: str | None = None,
    within: Sequence[str] = (),
    weight: str | None = None,
    tailor: bool = False,
    impute: int = 0,
    complete_cases: bool = False,
    bootstrap: int = 500,
    seed: int = 0,
    report: str | PathLike[str] | None = None,
) -> TransportAnalysis:
    """How the predictions in the column `risk`, or those of `model`, will do in the target.

    Both are DataFrames or CSV files, or the target is a summary. The covariates that they share
    enter as main effects, unless `terms` such as "log(age)" are given. `tailor` fits a model for
    the target, and judges it on rows that it has not seen. `by` adds subgroups, and `within` keeps
    the part of the target that lies in the source's range of those covariates. A source with a
    column `time` is judged at `horizon`, by default the model's; its event may be 2, for a death
    without the event. Loss to follow-up is modelled on the covariates and on `censoring_on`.
    """
    request = Request(
        outcome=outcome,
        risk=risk,
        model=None if model is None else RiskModel.load(model),
        horizon=horizon,
        two_means=two_means,
        censoring_on=_listed(censoring_on),
        terms=_listed(terms),
        outcome_terms=_listed(outcome_terms),
        ignore=_listed(ignore),
        categorical=_listed(categorical),
        by=by,
        within=_listed(within),
        weight=weight,
        tailor=tailor,
        impute=impute,
        complete_cases=complete_cases,
        bootstrap=bootstrap,
        seed=seed,
    )
    request.check()
    files = [Path(each) for each in (source, target) if isinstance(each, str | PathLike)]
    if report is not None:
        check_report_path(Path(report), files)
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
        notices=[*read.notices, *result.notices],
        fingerprint=fingerprint(_columns(read.source), _columns(read.target)),
    )
    if report is not None:
        from ohdsi_lite.prediction.transport.view.view import transport_page

        transport_page(result, [file.name for file in files]).write(report)
    return result


def check_report_path(report: Path, inputs: Sequence[Path]) -> None:
    if report.resolve() in [path.resolve() for path in inputs]:
        raise InputError(f"The report would overwrite {report}. Give it another name.")
    if report.is_dir() or not report.parent.is_dir():
        raise InputError(f"{report} cannot be written. Name a file in a folder that exists.")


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


def _listed(names: Sequence[str]) -> Sequence[str]:
    return [names] if isinstance(names, str) else list(names)
