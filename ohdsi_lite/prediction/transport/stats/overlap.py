"""Whether the source can stand for the target, covariate by covariate and as a whole."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ohdsi_lite.core import Flags, Floats
from ohdsi_lite.prediction.transport.stats.estimation import Estimation
from ohdsi_lite.prediction.transport.stats.sample import PersonRows, mean_and_sd
from ohdsi_lite.stats.power import effective_size

BINS = 24
_TAIL = 0.002  # the outer bins take in the rest, so that one wild value cannot flatten a histogram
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
class Spread:
    """One covariate in one population. `shares` are by level, or by bin."""

    missing: int
    shares: tuple[float, ...]
    mean: float = math.nan
    sd: float = math.nan
    quartiles: tuple[float, ...] = ()


@dataclass(frozen=True)
class CovariateShift:
    """`weighted` is the source under its inverse-odds weights."""

    name: str
    levels: tuple[str, ...]
    edges: tuple[float, ...]
    source: Spread
    target: Spread
    weighted: Spread
    source_range: tuple[float, float]
    outside: int  # target rows with a value that the source does not reach
    outside_share: float
    difference: float  # standardised; of the level that differs most, for a category
    weighted_difference: float


def outside_source(name: str, source: PersonRows, target: PersonRows) -> Flags:
    seen, values = source.columns[name], target.columns[name]
    if name in source.levels:
        return ~np.isin(values, seen) & ~np.isnan(values)
    return (values < np.nanmin(seen)) | (values > np.nanmax(seen))


def compare(
    name: str, source: PersonRows, target: PersonRows, fitted: Estimation
) -> CovariateShift:
    levels = source.levels.get(name, ())
    edges = np.arange(len(levels) + 1) - 0.5 if levels else _edges(name, source, target)

    def spread(sample: PersonRows, weight: Floats) -> Spread:
        return _spread(sample.columns[name], weight, edges, numeric=not levels)

    here, there = spread(source, source.weight), spread(target, target.weight)
    weighted = spread(fitted.source, fitted.odds_weight)
    aim = spread(fitted.target, fitted.target.weight)
    if levels:
        scale = np.sqrt(
            sum(np.multiply(s.shares, np.subtract(1, s.shares)) for s in (here, there)) / 2
        )
    else:
        scale = np.sqrt([(here.sd**2 + there.sd**2) / 2])
    outside, known = outside_source(name, source, target), ~np.isnan(target.columns[name])
    return CovariateShift(
        name,
        levels,
        () if levels else tuple(edges.tolist()),
        here,
        there,
        weighted,
        (float(np.nanmin(source.columns[name])), float(np.nanmax(source.columns[name]))),
        int(outside.sum()),
        float(target.weight @ outside / (target.weight @ known)),
        _difference(here, there, scale),
        _difference(weighted, aim, scale),
    )


def _difference(first: Spread, second: Spread, scale: Floats) -> float:
    numeric = bool(first.quartiles)
    gap = np.abs(
        [first.mean - second.mean] if numeric else np.subtract(first.shares, second.shares)
    )
    differs = gap > 1e-12 * (abs(first.mean) if numeric else 1)
    with np.errstate(divide="ignore"):
        return float((gap[differs] / scale[differs]).max(initial=0))


def _edges(name: str, source: PersonRows, target: PersonRows) -> Floats:
    ends = [np.nanquantile(s.columns[name], [_TAIL, 1 - _TAIL]) for s in (source, target)]
    low, high = float(np.min(ends)), float(np.max(ends))
    values = np.append(source.columns[name], target.columns[name])
    if not (values % 1 > 0).any():  # each bin holds as many whole numbers as the next
        low, width = math.floor(low), math.ceil((high - low + 1) / BINS)
        return low - 0.5 + width * np.arange(math.ceil((high - low + 1) / width) + 1.0)
    return np.linspace(low, high, BINS + 1) if high > low else low + np.array([-0.5, 0.5])


def _spread(values: Floats, weight: Floats, edges: Floats, *, numeric: bool) -> Spread:
    known = ~np.isnan(values)
    missing, values, weight = int((~known).sum()), values[known], weight[known]
    bins = np.searchsorted(edges[1:-1], values, "right")
    shares = tuple((np.bincount(bins, weight, edges.size - 1) / weight.sum()).clip(0, 1).tolist())
    if not numeric:
        return Spread(missing, shares)
    if np.ptp(weight):
        quartiles = np.quantile(values, [0.25, 0.5, 0.75], weights=weight, method="inverted_cdf")
    else:
        quartiles = np.quantile(values, [0.25, 0.5, 0.75])
    return Spread(missing, shares, *mean_and_sd(values, weight), tuple(quartiles.tolist()))


@dataclass(frozen=True)
class OverlapCheck:
    name: str
    value: float
    low: float
    high: float
    fault: str  # what a failure means

    @property
    def passes(self) -> bool:
        return self.low <= self.value <= self.high


@dataclass(frozen=True)
class PopulationOverlap:
    checks: dict[str, OverlapCheck]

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


def judge_overlap(
    fits: Sequence[Estimation], covariates: Sequence[CovariateShift]
) -> PopulationOverlap:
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
        OverlapCheck(
            "share_outside_source",
            stray.outside_share,
            0,
            MAX_OUTSIDE,
            f"{stray.outside_share:.0%} of the target has {reach}.",
        ),
        OverlapCheck(
            "weight_sum_over_target_n",
            total,
            1 - MAX_WEIGHT_SUM_ERROR,
            1 + MAX_WEIGHT_SUM_ERROR,
            f"The weights add up to {total:.0%} of the target, which "
            f"{'pulls' if total < 1 else 'pushes'} the weighted Brier score "
            f"{'down' if total < 1 else 'up'}.",
        ),
        OverlapCheck(
            "effective_n",
            effective,
            max(MIN_EFFECTIVE_SHARE * size, HOPELESS_EFFECTIVE_N),
            math.inf,
            f"Once weighted, the source's {size:,} rows count for only {effective:,.0f}.",
        ),
        OverlapCheck(
            "max_weight_share",
            largest,
            0,
            MAX_WEIGHT_SHARE,
            f"One person carries {largest:.0%} of all the weight.",
        ),
        OverlapCheck(
            "max_weighted_difference",
            apart.weighted_difference,
            0,
            max(MAX_DIFFERENCE, 2 / math.sqrt(effective)),  # few people differ by chance
            f"After weighting, {apart.name} still differs by {apart.weighted_difference:.2f} "
            "standard deviations.",
        ),
    ]
    return PopulationOverlap({check.name: check for check in checks})


def _weight_figures(fit: Estimation) -> tuple[float, float, float]:
    odds = fit.odds_weight
    total = odds.sum()
    return total / len(fit.target), effective_size(odds), odds.max() / total
