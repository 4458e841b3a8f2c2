"""The analyses of a table. Each gives its workflow's result, with figures and a display added."""

import functools
from collections.abc import Callable
from dataclasses import fields
from typing import Any, ParamSpec, TypeVar

from ohdsi_lite.prediction import results, summaries
from ohdsi_lite.prediction.develop import workflow as developing
from ohdsi_lite.prediction.thresholds import results as threshold_results
from ohdsi_lite.prediction.thresholds import workflow as thresholding
from ohdsi_lite.prediction.transport import workflow as transporting
from ohdsi_lite.prediction.transport.stats.analysis import TransportAnalysis
from ohdsi_lite.prediction.validate import workflow as validating
from ohdsi_lite.report.blocks import Reported

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Validation(Reported, results.Validation):
    _blocks = summaries.validation_blocks


class Development(Reported, results.Development):
    _blocks = summaries.development_blocks


class Thresholds(Reported, threshold_results.Thresholds):
    _blocks = summaries.threshold_blocks


class Transport(Reported, TransportAnalysis):
    _blocks = summaries.transport_blocks


def _giving(kind: type[Result], workflow: Callable[Arguments, Any]) -> Callable[Arguments, Result]:
    """The workflows' own types sit below the reports, and so cannot draw or describe themselves."""

    @functools.wraps(workflow)
    def analyse(*args: Arguments.args, **options: Arguments.kwargs) -> Result:
        return _as(kind, workflow(*args, **options))

    return analyse


def _as(kind: type[Result], plain: Any) -> Result:
    parts = {field.name: getattr(plain, field.name) for field in fields(plain)}
    if kind is Development:
        parts["apparent"] = _as(Validation, plain.apparent)
    return kind(**parts)


validate = _giving(Validation, validating.validate)
develop = _giving(Development, developing.develop)
thresholds = _giving(Thresholds, thresholding.thresholds)
transport = _giving(Transport, transporting.transport)
