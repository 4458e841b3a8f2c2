"""Trimming, matching, stratifying and weighting on a propensity score, and the balance achieved."""

import heapq
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.sparse import csc_array
from scipy.special import expit, logit, ndtr, ndtri

from ohdsi_lite.core import Flags, Floats, Integers
from ohdsi_lite.stats.compiled import kernel

Estimand = Literal["att", "ate", "overlap"]
CaliperScale = Literal["logit_sd", "sd", "score", "logit_sd_on_score"]

UNMATCHED = -1
# Scores of exactly 0 or 1 would make the logit, and so the caliper, infinite.
_EDGE = 1e-10
_NO_VARIANCE = 1e-12


def score_logit(score: Floats) -> Floats:
    return logit(np.clip(score, _EDGE, 1 - _EDGE))


def preference_score(score: Floats, treated_share: float) -> Floats:
    """The score that people would have if both arms were equally large."""
    return expit(score_logit(score) - logit(treated_share))


def match(
    score: Floats,
    treated: Flags,
    *,
    max_ratio: int,
    caliper: float,
    scale: CaliperScale = "logit_sd",
    groups: Integers | None = None,
) -> Integers:
    """Each person's matched set, or UNMATCHED.

    Greedy and without replacement: each round gives every set at most one more comparator, closest
    pair first. A caliper of 0 means none. A set lies within one of the `groups`, which all have
    the caliper of everyone together.
    """
    position = score_logit(score) if scale == "logit_sd" else score
    measured = score_logit(score) if scale == "logit_sd_on_score" else position
    spread = measured.std(ddof=1) if measured.size > 1 else 0.0
    unit = 1.0 if scale == "score" else spread
    # Where all scores are equal, every pair is as good as any other.
    reach = caliper * unit if caliper > 0 and spread > 1e-12 else np.inf
    order = np.argsort(position, kind="stable")
    parts = [order]
    if groups is not None:
        order = order[np.argsort(groups[order], kind="stable")]
        parts = np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)
    sets, made = np.empty(score.size, np.int64), 0
    for rows in parts:
        found = _match_sorted(position[rows], treated[rows], max_ratio, reach)
        sets[rows] = np.where(found == UNMATCHED, UNMATCHED, found + made)
        made += found.max(initial=UNMATCHED) + 1
    return sets


def stratify(score: Floats, count: int, base: Flags | None = None) -> Integers:
    """Strata from 0, cut at the distinct quantiles of the `base` rows and closed on the right."""
    cuts = np.unique(
        np.quantile(score if base is None else score[base], np.arange(1, count) / count)
    )
    return np.searchsorted(cuts, score, side="left")


def evenly_spaced(treated: Flags, most: int) -> Flags:
    """At most `most` rows of each arm, from its first to its last."""
    kept = np.zeros(treated.size, bool)
    for arm in (np.flatnonzero(treated), np.flatnonzero(~treated)):
        count = min(most, arm.size)
        kept[arm[np.arange(count) * (arm.size - 1) // max(count - 1, 1)]] = True
    return kept


def stratum_weights(strata: Integers, treated: Flags, *, to_target: bool = False) -> Floats:
    """Weights that give both arms the same mix of strata.

    Every stratum counts the same, or with `to_target` as much as its treated people.
    """
    cell = 2 * strata + treated
    size = np.bincount(cell, minlength=2 * (strata.max(initial=0) + 1))
    return (size[2 * strata + 1] if to_target else 1.0) / size[cell]


def score_weights(score: Floats, treated: Flags, estimand: Estimand, share: float) -> Floats:
    """Weights towards the target, everyone, or those in whom the arms overlap.

    The first two are stabilised by `share`, the treated share, so that they lie around 1.
    """
    score = np.clip(score, _EDGE, 1 - _EDGE)
    if estimand == "att":
        return np.where(treated, share, (1 - share) * score / (1 - score))
    if estimand == "ate":
        return np.where(treated, share / score, (1 - share) / (1 - score))
    return np.where(treated, 1 - score, score)


def trim_tails(
    score: Floats, treated: Flags, fraction: float, *, reverse: bool, in_range: bool = True
) -> Flags:
    """Who is kept: all but a `fraction` of each arm, among those `in_range` of both.

    It cuts the people who were least likely to be in their arm, or in `reverse` the most likely.
    """
    arms = (score[treated], score[~treated])
    kept = (score >= max(arm.min() for arm in arms)) & (score <= min(arm.max() for arm in arms))
    kept |= not in_range
    likely = np.where(treated != reverse, score, -score)
    for arm in (kept & treated, kept & ~treated):
        if arm.any():
            kept[arm] = likely[arm] >= np.quantile(likely[arm], fraction)
    return kept


@kernel()
def _match_sorted(position: Floats, treated: Flags, max_ratio: int, reach: float) -> Integers:
    sets = np.full(position.size, UNMATCHED)
    waiting = np.arange(position.size)
    created = 0
    for _ in range(max_ratio):
        count = waiting.size
        # The closest pair is always adjacent on the line, so only neighbours enter the heap.
        before, after = np.arange(-1, count - 1), np.arange(1, count + 1)
        served = np.zeros(count, np.bool_)
        heap = [
            (position[waiting[i + 1]] - position[waiting[i]], i, i + 1)
            for i in range(count - 1)
            if treated[waiting[i]] != treated[waiting[i + 1]]
        ]
        heapq.heapify(heap)
        while heap:
            distance, left, right = heapq.heappop(heap)
            if distance >= reach:
                break
            if served[left] or served[right]:
                continue
            served[left] = served[right] = True
            known = max(sets[waiting[left]], sets[waiting[right]])
            if known == UNMATCHED:
                known = created
                created += 1
            sets[waiting[left]] = sets[waiting[right]] = known
            left, right = before[left], after[right]
            if left >= 0:
                after[left] = right
            if right < count:
                before[right] = left
            if left >= 0 and right < count and treated[waiting[left]] != treated[waiting[right]]:
                gap = position[waiting[right]] - position[waiting[left]]
                heapq.heappush(heap, (gap, left, right))
        if not served.any():
            break
        # A target that found nobody in this round will find nobody in the next.
        waiting = waiting[treated[waiting] == served]
    return sets


@dataclass(frozen=True)
class Balance:
    """A value for each covariate."""

    target_mean: Floats
    comparator_mean: Floats
    # NaN where both arms are constant and equal; infinite where constant and different.
    sdm: Floats
    # The difference in means over its standard error.
    z: Floats
    # The standard error of a standardized difference, which is about the same for all.
    se: float
    # How many times larger it is for a number that some rows lack.
    thinning: Floats | float = 1.0

    def beyond_chance(self, alpha: float) -> Flags:
        """Differences that chance does not explain, by Bonferroni's rule over all covariates."""
        return np.abs(self.z) > -ndtri(alpha / (2 * self._tested))

    def beyond_limit(self, limit: float, alpha: float) -> Flags:
        """Differences that chance does not explain even if the true one is at the limit."""
        size, se = np.abs(self.sdm), self.se * self.thinning
        p = ndtr((limit - size) / se) + ndtr((-limit - size) / se)
        return p < alpha / self._tested

    @property
    def _tested(self) -> int:
        return max(int(np.count_nonzero(~np.isnan(self.sdm))), 1)


def balance(
    covariates: csc_array, treated: Flags, weights: Floats, missing: Integers | None = None
) -> Balance:
    """Compare the rows whose weight is above zero. Each arm needs one."""
    return compare(covariates, weights * treated, weights * ~treated, missing)


def compare(
    covariates: csc_array, target: Floats, comparator: Floats, missing: Integers | None = None
) -> Balance:
    """Compare two weightings of the rows. `z` holds only if no row has a weight in both.

    `missing` has for each column the one that flags the rows to leave out of it, or -1.
    """
    arms = (target, comparator)
    heaviest = max(arm.max() for arm in arms)
    is_weighted = any(((arm > 0) & (arm < heaviest)).any() for arm in arms)
    by_arm = np.column_stack([arm / arm.sum() for arm in arms])
    # Unsigned indices spare the kernel a test for negative ones.
    starts, rows = (a.view(f"u{a.itemsize}") for a in (covariates.indptr, covariates.indices))
    sums = np.empty((covariates.shape[1], 4, 2))
    _weighted_sums(starts, rows, covariates.data, by_arm, sums)
    mean, mean_square, sum_w2x, sum_w2x2 = sums.transpose(1, 0, 2)
    sum_w2 = np.array([np.square(arm).sum() / arm.sum() ** 2 for arm in arms])

    se, thinning = float(np.sqrt(sum_w2.sum())), np.ones(len(sums))
    if missing is not None and (partly := np.flatnonzero(missing >= 0)).size:
        known = 1 - mean[missing[partly]]
        known[known < _NO_VARIANCE] = np.nan
        sum_w2 = np.tile(sum_w2, (len(sums), 1))
        sum_w2[partly] -= sum_w2x[missing[partly]]
        for each, power in ((mean, 1), (mean_square, 1), (sum_w2x, 2), (sum_w2x2, 2), (sum_w2, 2)):
            each[partly] /= known**power
        thinning[partly] = np.sqrt(sum_w2[partly].sum(axis=1)) / se

    variance = np.maximum(mean_square - mean**2, 0)
    if is_weighted:  # HADES corrects only a weighted variance for its size
        variance /= np.maximum(1 - sum_w2, _NO_VARIANCE)
    pooled = variance.mean(axis=1)
    difference = mean[:, 0] - mean[:, 1]
    constant = pooled < _NO_VARIANCE
    pooled[constant] = 0
    difference[constant & (np.abs(difference) < 1e-9)] = 0

    # A rare covariate can fool either form of the variance, though not both at once.
    own = (sum_w2x2 - 2 * mean * sum_w2x + mean**2 * sum_w2).sum(axis=1)
    total = sum_w2.sum(axis=-1)
    share = sum_w2[..., ::-1] / np.expand_dims(total, -1)
    common = ((mean_square * share).sum(axis=1) - (mean * share).sum(axis=1) ** 2) * total
    with np.errstate(divide="ignore", invalid="ignore"):
        sdm = difference / np.sqrt(pooled)
        z = difference / np.sqrt(np.maximum(own, common))
    return Balance(mean[:, 0], mean[:, 1], sdm, z, se, thinning)


@kernel()
def _weighted_sums(
    starts: Integers, rows: Integers, values: Floats, weights: Floats, sums: Floats
) -> None:
    """For each column and arm, the sums of w x, w x^2, w^2 x and w^2 x^2."""
    for column in range(len(sums)):
        first, last = starts[column], starts[column + 1]
        t0 = t1 = t2 = t3 = c0 = c1 = c2 = c3 = 0.0
        is_binary = True
        for entry in range(first, last):
            is_binary &= values[entry] == 1
        if is_binary:  # nearly all are, and they need half the sums
            for entry in range(first, last):
                t, c = weights[rows[entry], 0], weights[rows[entry], 1]
                t0, t2, c0, c2 = t0 + t, t2 + t * t, c0 + c, c2 + c * c
            t1, t3, c1, c3 = t0, t2, c0, c2
        else:
            for entry in range(first, last):
                x = np.float64(values[entry])
                t, c = weights[rows[entry], 0], weights[rows[entry], 1]
                tx, cx = t * x, c * x
                t0, t1, t2, t3 = t0 + tx, t1 + tx * x, t2 + tx * t, t3 + tx * tx
                c0, c1, c2, c3 = c0 + cx, c1 + cx * x, c2 + cx * c, c3 + cx * cx
        own = sums[column]
        own[0, 0], own[1, 0], own[2, 0], own[3, 0] = t0, t1, t2, t3
        own[0, 1], own[1, 1], own[2, 1], own[3, 1] = c0, c1, c2, c3
