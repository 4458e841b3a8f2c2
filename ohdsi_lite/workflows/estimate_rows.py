"""Questions and estimates as rows of the results' tables."""

import math

from ohdsi_lite.core import Estimate, Question, Status
from ohdsi_lite.store.tables import Record


def question_columns(question: Question) -> Record:
    comparator, nesting = question.exposure.comparator, question.exposure.nesting
    return {
        "control_set": question.control_set,
        "target": question.exposure.target.name,
        "comparator": comparator.name if comparator else None,
        "nesting": nesting.name if nesting else None,
        "outcome": question.outcome.name,
        "outcome_concept_id": question.outcome.concept_id,
        "true_rr": math.nan if question.true_rr is None else question.true_rr,
        "believed_effect": question.believed_effect,
        "parent_id": question.parent_id,
    }


def estimate_columns(estimate: Estimate) -> Record:
    return {
        "status": (Status.NOT_ESTIMABLE if estimate.reason else Status.ESTIMATED).value,
        "reason": estimate.reason,
        "log_rr": estimate.log_rr,
        "se_log_rr": estimate.se_log_rr,
        "rr": _ratio(estimate.log_rr),
        "ci_95_lb": _ratio(estimate.log_lb),
        "ci_95_ub": _ratio(estimate.log_ub),
        "p": estimate.p,
    }


def profile_rows(estimate: Estimate) -> list[Record]:
    if estimate.profile is None:
        return []
    columns = vars(estimate.profile)
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _ratio(log_rr: float) -> float:
    return math.inf if log_rr > 700 else math.exp(log_rr)
