"""Questions and estimates as rows of the results' tables."""

import math

import numpy as np
import pandas as pd

from ohdsi_lite.core import Estimate, Question, Status, subgroup_of
from ohdsi_lite.stats.calibration.controls import is_usable, numbers
from ohdsi_lite.stats.calibration.empty_arm import EmptyArm, exact_bound
from ohdsi_lite.store.tables import Record


def question_columns(question: Question) -> Record:
    comparator, nesting = question.exposure.comparator, question.exposure.nesting
    return {
        "control_set": question.control_set,
        "target": question.exposure.target.name,
        "comparator": comparator.name if comparator else None,
        "nesting": nesting.name if nesting else None,
        "subgroup": subgroup_of(question.id),
        "outcome": question.outcome.name,
        "outcome_concept_id": question.outcome.concept_id,
        "true_rr": math.nan if question.true_rr is None else question.true_rr,
        "believed_effect": question.believed_effect,
        "parent_id": question.parent_id,
        "cluster": cluster_of(question),
    }


def cluster_of(question: Question) -> str | None:
    return question.outcome.cluster or question.exposure.target.cluster


def estimate_columns(estimate: Estimate) -> Record:
    """With an arm without events there is no ratio, but an exact bound and p, and a reason."""
    lower, upper, p = estimate.log_lb, estimate.log_ub, estimate.p
    side = _bounded_side(lower, upper) if estimate.reason else 0
    if side and (profile := estimate.profile):
        bound = exact_bound(profile, side)
        lower, upper = min(lower, bound), max(upper, bound)
        p = min(2 * math.exp(np.interp(0, profile.log_rr, profile.log_likelihood)), 1.0)
    return {
        "status": (Status.ESTIMATED if side or not estimate.reason else Status.NOT_ESTIMABLE).value,
        "reason": estimate.reason,
        "log_rr": estimate.log_rr,
        "se_log_rr": estimate.se_log_rr,
        "rr": _ratio(estimate.log_rr),
        "ci_95_lb": _ratio(lower),
        "ci_95_ub": _ratio(upper),
        "p": p,
    }


def empty_arms(rows: pd.DataFrame) -> dict[int, EmptyArm]:
    """By position, the rows that have one finite bound and no estimate."""
    found, log_rr = {}, numbers(rows.log_rr)
    lacking = np.flatnonzero(~is_usable(log_rr, numbers(rows.se_log_rr)))
    if not lacking.size:
        return {}
    bounded = np.isfinite(numbers(rows.ci_95_ub)) | (numbers(rows.ci_95_lb) > 0)
    for position in lacking[bounded[lacking]].tolist():
        row = rows.iloc[position]
        with np.errstate(divide="ignore"):
            ends = np.log(numbers(row[["ci_95_lb", "ci_95_ub"]].infer_objects())).tolist()
        if side := _bounded_side(*ends):
            arm = "target" if side > 0 else "comparator"
            counts = (row.get(f"{arm}_{kind}") for kind in ("informative", "outcomes"))
            events = next((count for count in counts if pd.notna(count)), 1)
            events = 1 if np.isfinite(log_rr[position]) else events  # the other arm is not empty
            found[position] = EmptyArm(side, ends[side < 0], max(float(events), 1.0))
    return found


def _bounded_side(lower: float, upper: float) -> int:
    """1 if only the lower log bound is finite, -1 if only the upper is, and otherwise 0."""
    if math.isfinite(lower) and upper == math.inf:
        return 1
    return -1 if math.isfinite(upper) and lower == -math.inf else 0


def profile_rows(estimate: Estimate) -> list[Record]:
    if estimate.profile is None:
        return []
    columns = vars(estimate.profile)
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _ratio(log_rr: float) -> float:
    return math.inf if log_rr > 700 else math.exp(log_rr)
