"""Trimming, matching, stratification and weighting on a propensity score."""

import heapq
from typing import Literal

import numpy as np
from scipy.special import expit, logit

from ohdsi_lite.core import Flags, Floats, Integers
from ohdsi_lite.stats.compiled import kernel

Estimand = Literal["att", "ate", "overlap"]

UNMATCHED = -1
# Scores of exactly 0 or 1 would make the logit, and so the caliper, infinite.
_EDGE = 1e-10


def score_logit(score: Floats) -> Floats:
    return logit(np.clip(score, _EDGE, 1 - _EDGE))


def preference_score(score: Floats, treated_share: float) -> Floats:
    """The score that people would have if both arms were equally large."""
    return expit(score_logit(score) - logit(treated_share))


def match(score: Floats, treated: Flags, *, max_ratio: int, caliper: float) -> Integers:
    """Each person's matched set, or UNMATCHED.

    Greedy and without replacement: each round gives every set at most one more comparator, closest
    pair first. The caliper is in standard deviations of the score's logit; 0 means none.
    """
    position = score_logit(score)
    spread = position.std(ddof=1) if position.size > 1 else 0.0
    # Where all scores are equal, every pair is as good as any other.
    reach = caliper * spread if caliper > 0 and spread > 1e-12 else np.inf
    order = np.argsort(position, kind="stable")
    sets = np.empty(score.size, np.int64)
    sets[order] = _match_sorted(position[order], treated[order], max_ratio, reach)
    return sets


def stratify(score: Floats, count: int) -> Integers:
    """Strata from 0, cut at the score's distinct quantiles and closed on the right."""
    cuts = np.unique(np.quantile(score, np.arange(1, count) / count))
    return np.searchsorted(cuts, score, side="left")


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


def trim_tails(score: Floats, treated: Flags, fraction: float, *, reverse: bool) -> Flags:
    """Who is kept: those in the range of both arms, less a `fraction` of each arm.

    It cuts the people who were least likely to be in their arm, or in `reverse` the most likely.
    """
    arms = (score[treated], score[~treated])
    kept = (score >= max(arm.min() for arm in arms)) & (score <= min(arm.max() for arm in arms))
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
