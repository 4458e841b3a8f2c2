"""How well a method does on controls, whose true effect is known."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr

from ohdsi_lite.core import Z_95, Flags, Floats, Integers

ALPHA = 0.05
NON_ESTIMABLE_SE = 99.0
# HADES scores a missing estimate as no effect, with this standard error and upper ratio.
STAND_IN = 999.0


@dataclass(frozen=True)
class Metrics:
    """NaN marks a metric with no rows to go on."""

    n: int
    auc: float
    coverage: float
    mean_precision: float
    mse: float
    type_1_error: float
    type_2_error: float
    non_estimable: float  # always a share of all the controls


def method_metrics(
    log_rr: ArrayLike,
    se_log_rr: ArrayLike,
    true_log_rr: ArrayLike,
    *,
    log_lb: ArrayLike | None = None,
    log_ub: ArrayLike | None = None,
    p: ArrayLike | None = None,
    estimable_only: bool = False,
) -> Metrics:
    """Score the rows that have a true effect. Bounds and p-values not given are Wald's.

    By default, as in HADES, a control without an estimate counts as covered and not significant,
    and precision is exp(mean(ln(1 + 1/se^2))) - 1. `estimable_only` keeps the controls with a
    finite estimate and standard error, and takes the plain geometric mean.
    """
    estimate, se, truth = (np.asarray(x, dtype=float) for x in (log_rr, se_log_rr, true_log_rr))
    missing = ~is_usable(estimate, se)
    estimate, se = np.where(missing, 0, estimate), np.where(missing, STAND_IN, se)
    lower = np.where(missing, -np.inf, _given_or(log_lb, estimate - Z_95 * se))
    upper = np.where(missing, math.log(STAND_IN), _given_or(log_ub, estimate + Z_95 * se))
    p_value = np.where(missing, 1, _given_or(p, wald_p(estimate, se)))

    is_control = np.isfinite(truth)
    scored = is_control & ~missing if estimable_only else is_control
    if estimable_only:
        mean_precision = math.exp(-2 * _mean(np.log(se[scored])))
    else:
        mean_precision = math.expm1(_mean(np.log1p(se[scored] ** -2)))
    return Metrics(
        n=int(scored.sum()),
        auc=rank_auc(estimate[scored], truth[scored] > 0),
        coverage=_mean(((lower < truth) & (truth < upper))[scored]),
        mean_precision=mean_precision,
        mse=_mean((estimate - truth)[scored] ** 2),
        type_1_error=_mean(p_value[scored & (truth == 0)] < ALPHA),
        type_2_error=_mean(p_value[scored & (truth > 0)] >= ALPHA),
        non_estimable=_mean(se[is_control] >= NON_ESTIMABLE_SE),
    )


def is_usable(log_rr: Floats, se_log_rr: Floats) -> Flags:
    return np.isfinite(log_rr) & np.isfinite(se_log_rr) & (se_log_rr > 0)


def wald_p(log_rr: Floats, se: Floats) -> Floats:
    """Two-sided; NaN without a finite estimate and a finite, positive standard error."""
    p: Floats = 2 * ndtr(-np.abs(log_rr / np.where(is_usable(log_rr, se), se, np.nan)))
    return p


def rank_auc(scores: ArrayLike, is_positive: ArrayLike) -> float:
    """The chance that a positive outscores a negative, ties counting half. Never flipped."""
    values, positive = np.asarray(scores, dtype=float), np.asarray(is_positive, dtype=bool)
    pairs = np.count_nonzero(positive) * np.count_nonzero(~positive)
    if not pairs or np.isnan(values).any():
        return math.nan
    rank = np.unique(values, return_inverse=True)[1]
    return float(weight_below(rank, ~positive)[rank[positive]].sum() / pairs)


def weight_below(rank: Integers, weights: Floats | Flags, ranks: int = 0) -> Floats:
    """For each rank, the weight of those who score lower, ties counting half. Any AUC sums it."""
    by_rank = np.bincount(rank, weights, ranks)
    return by_rank.cumsum() - by_rank / 2


def _given_or(given: ArrayLike | None, wald: Floats) -> Floats:
    if given is None:
        return wald
    values = np.asarray(given, dtype=float)
    return np.where(np.isnan(values), wald, values)


def _mean(values: Floats | Flags) -> float:
    """Summed exactly, so that the order of the rows cannot matter."""
    return math.fsum(values.tolist()) / len(values) if len(values) else math.nan
