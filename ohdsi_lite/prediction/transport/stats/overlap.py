"""Whether the source can stand for the target, and so which estimate to lead with."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ohdsi_lite.prediction.transport.stats.comparison import Comparison
from ohdsi_lite.prediction.transport.stats.evaluation import Evaluation

GOOD, POOR, NONE = "good", "poor", "none"

MAX_WEIGHT_SUM_ERROR = 0.05
MAX_OUTSIDE = 0.05
MIN_EFFECTIVE_SHARE = 0.1
MAX_WEIGHT_SHARE = 0.1
MAX_DIFFERENCE = 0.1
# Beyond these, any estimate would be mostly extrapolation.
HOPELESS_OUTSIDE = 0.5
HOPELESS_WEIGHT_SUM = 0.1
HOPELESS_EFFECTIVE_N = 10


@dataclass(frozen=True)
class Check:
    name: str
    value: float
    low: float
    high: float
    fault: str  # what a failure means

    @property
    def passes(self) -> bool:
        return self.low <= self.value <= self.high


@dataclass(frozen=True)
class Overlap:
    checks: dict[str, Check]

    @property
    def reasons(self) -> list[str]:
        return [check.fault for check in self.checks.values() if not check.passes]

    @property
    def grade(self) -> str:
        if (
            self.checks["share_outside_source"].value > HOPELESS_OUTSIDE
            or self.checks["weight_sum_over_target_n"].value < HOPELESS_WEIGHT_SUM
            or self.checks["effective_n"].value < HOPELESS_EFFECTIVE_N
        ):
            return NONE
        return POOR if self.reasons else GOOD

    @property
    def estimator(self) -> str | None:
        """Weights cannot reach people whom the source lacks; the outcome model extrapolates."""
        return {GOOD: "iow", POOR: "doubly_robust", NONE: None}[self.grade]


def judge_overlap(fits: Sequence[Evaluation], covariates: Sequence[Comparison]) -> Overlap:
    """The weights' figures are averaged over the fits, as the estimates are."""
    total, effective, largest = np.mean([_weight_figures(fit) for fit in fits], axis=0).tolist()
    size = len(fits[0].source)
    stray = max(covariates, key=lambda each: each.outside_share)
    apart = max(covariates, key=lambda each: each.weighted_difference)
    reach = (
        f"a level of {stray.name} that nobody in the source has"
        if stray.levels
        else "{} outside the source's range, {:.4g} to {:.4g}".format(
            stray.name, *stray.source_range
        )
    )
    checks = [
        Check(
            "share_outside_source",
            stray.outside_share,
            0,
            MAX_OUTSIDE,
            f"{stray.outside_share:.0%} of the target has {reach}.",
        ),
        Check(
            "weight_sum_over_target_n",
            total,
            1 - MAX_WEIGHT_SUM_ERROR,
            1 + MAX_WEIGHT_SUM_ERROR,
            f"The weights add up to {total:.0%} of the target, which "
            f"{'pulls' if total < 1 else 'pushes'} the weighted Brier score "
            f"{'down' if total < 1 else 'up'}.",
        ),
        Check(
            "effective_n",
            effective,
            max(MIN_EFFECTIVE_SHARE * size, HOPELESS_EFFECTIVE_N),
            math.inf,
            f"Once weighted, the source's {size:,} rows count for only {effective:,.0f}.",
        ),
        Check(
            "max_weight_share",
            largest,
            0,
            MAX_WEIGHT_SHARE,
            f"One person carries {largest:.0%} of all the weight.",
        ),
        Check(
            "max_weighted_difference",
            apart.weighted_difference,
            0,
            max(MAX_DIFFERENCE, 2 / math.sqrt(effective)),  # few people differ by chance
            f"After weighting, {apart.name} still differs by {apart.weighted_difference:.2f} "
            "standard deviations.",
        ),
    ]
    return Overlap({check.name: check for check in checks})


def _weight_figures(fit: Evaluation) -> tuple[float, float, float]:
    odds = fit.odds_weight
    total = odds.sum()
    return total / len(fit.target), total**2 / (odds @ odds), odds.max() / total
