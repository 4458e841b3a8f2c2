"""Each covariate in the source and the target, side by side."""

import math
from dataclasses import dataclass

import numpy as np

from ohdsi_lite.core import Flags, Floats
from ohdsi_lite.prediction.transport.stats.evaluation import Evaluation
from ohdsi_lite.prediction.transport.stats.sample import Sample
from ohdsi_lite.prediction.transport.stats.summary import mean_and_sd

BINS = 24
_TAIL = 0.002  # the outer bins take in the rest, so that one wild value cannot flatten a histogram


@dataclass(frozen=True)
class Spread:
    """One covariate in one population. `shares` are by level, or by bin."""

    missing: int
    shares: tuple[float, ...]
    mean: float = math.nan
    sd: float = math.nan
    quartiles: tuple[float, ...] = ()


@dataclass(frozen=True)
class Comparison:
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


def outside_source(name: str, source: Sample, target: Sample) -> Flags:
    seen, values = source.columns[name], target.columns[name]
    if name in source.levels:
        return ~np.isin(values, seen) & ~np.isnan(values)
    return (values < np.nanmin(seen)) | (values > np.nanmax(seen))


def compare(name: str, source: Sample, target: Sample, fitted: Evaluation) -> Comparison:
    levels = source.levels.get(name, ())
    edges = np.arange(len(levels) + 1) - 0.5 if levels else _edges(name, source, target)

    def spread(sample: Sample, weight: Floats) -> Spread:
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
    return Comparison(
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


def _edges(name: str, source: Sample, target: Sample) -> Floats:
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
