"""Trimming, matching, stratifying and weighting on a propensity score, and the balance achieved."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.sparse import csc_array
from scipy.special import expit, logit, ndtr, ndtri

from ohdsi_lite.core import Flags, Floats, Integers
from ohdsi_lite.stats.compiled import kernel
from ohdsi_lite.stats.intervals import quantiles_of_sorted

Estimand = Literal["att", "ate", "overlap"]
CaliperScale = Literal["logit_sd", "sd", "score", "logit_sd_on_score"]

UNMATCHED = -1
# Scores of exactly 0 or 1 would make the logit, and so the caliper, infinite.
_EDGE = 1e-10
FEWEST_VALUES = 10  # in each arm, as an effective size, of a number that some rows lack
_NO_VARIANCE = 1e-12
_ROUNDING = 1e-13
_FEW_CUTS = 32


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
    logits: Floats | None = None,
    ranked: bool = True,
) -> Integers:
    """Each person's matched set, or UNMATCHED.

    Greedy and without replacement: each round gives every set at most one more comparator, closest
    pair first. A caliper of 0 means none. A set lies within one of the `groups`, which all have
    the caliper of everyone together. `logits` are the scores', if they are at hand. Sets
    that are `ranked` are numbered from the closest first pair, as in HADES.
    """
    logits = score_logit(score) if logits is None else logits
    position = logits if scale == "logit_sd" else score
    measured = logits if scale == "logit_sd_on_score" else position
    spread = measured.std(ddof=1) if measured.size > 1 else 0.0
    unit = 1.0 if scale == "score" else spread
    # Where all scores are equal, every pair is as good as any other.
    reach = caliper * unit if caliper > 0 and spread > 1e-12 else np.inf
    if groups is None and (position[:-1] <= position[1:]).all():
        return _match_sorted(position, treated, max_ratio, reach, ranked)
    order = np.argsort(position, kind="stable")
    parts = [order]
    if groups is not None:
        order = order[np.argsort(groups[order], kind="stable")]
        parts = np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)
    sets, made = np.empty(score.size, np.int64), 0
    for rows in parts:
        found = _match_sorted(position[rows], treated[rows], max_ratio, reach, ranked)
        sets[rows] = np.where(found == UNMATCHED, UNMATCHED, found + made)
        made += found.max(initial=UNMATCHED) + 1
    return sets


def stratify(
    score: Floats, count: int, base: Flags | None = None, *, ordered: Floats | None = None
) -> Integers:
    """Strata from 0, cut at the distinct quantiles of the `base` rows and closed on the right.

    `ordered` has those rows' scores, sorted, if they are at hand.
    """
    if ordered is None:
        ordered = np.sort(score if base is None else score[base])
    if not ordered.size:
        return np.zeros(score.size, np.int64)
    cuts = np.unique(quantiles_of_sorted(ordered, np.arange(1, count) / count))
    if cuts.size > _FEW_CUTS:
        return np.searchsorted(cuts, score, side="left")
    return (score > cuts[:, None]).view(np.uint8).sum(axis=0, dtype=np.uint8).astype(np.int64)


def evenly_spaced(treated: Flags, most: int) -> Flags:
    """At most `most` rows of each arm, from its first to its last."""
    kept = np.zeros(treated.size, bool)
    for arm in (np.flatnonzero(treated), np.flatnonzero(~treated)):
        count = min(most, arm.size)
        kept[arm[np.arange(count) * (arm.size - 1) // max(count - 1, 1)]] = True
    return kept


class StratumArms:
    """The two arms within each stratum."""

    def __init__(self, strata: Integers, treated: Flags) -> None:
        self._cell = 2 * strata + treated
        self._size = np.bincount(self._cell, minlength=2 * (strata.max(initial=0) + 1))

    def weights(self, *, to_target: bool = False) -> Floats:
        """Weights that give both arms the same mix of strata.

        Every stratum counts the same, or with `to_target` as much as its treated people.
        """
        size = self._size
        shares: Floats = (size[1::2].repeat(2) if to_target else 1.0) / np.maximum(size, 1)
        return shares[self._cell]

    def has_both_arms(self) -> Flags:
        """For each row, whether its stratum does."""
        both = (self._size[::2] > 0) & (self._size[1::2] > 0)
        return np.ones(self._cell.size, bool) if both.all() else both.repeat(2)[self._cell]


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


def _match_sorted(
    position: Floats, treated: Flags, max_ratio: int, reach: float, ranked: bool
) -> Integers:
    sets, gaps, rights = np.empty(position.size, np.int64), *np.empty((2, position.size))
    made = _match_rounds(position, treated, max_ratio, float(reach), sets, gaps, rights)
    if not ranked:
        return sets
    order = np.argsort(gaps[:made])
    if (gaps[order[1:]] == gaps[order[:-1]]).any():
        order = np.lexsort((rights[:made], gaps[:made]))
    number = np.full(made + 1, UNMATCHED)
    number[order] = np.arange(made)
    return number[sets]


@kernel()
def _match_rounds(
    position: Floats,
    treated: Flags,
    max_ratio: int,
    reach: float,
    sets: Integers,
    gaps: Floats,
    rights: Floats,
) -> int:
    """Fill in the sets, and for each the gap and right end of its first pair. Return how many."""
    count, made = position.size, 0
    waiting, place, arm = np.arange(count), position.copy(), treated.copy()
    pairs, served = np.empty((count // 2 + 1, 2), np.int32), np.empty(count, np.bool_)
    sets[:] = UNMATCHED
    for _ in range(max_ratio):
        served[:count] = False
        found = _closest_pairs(place[:count], arm, reach, served, pairs)
        if not found:
            break
        for k in range(found):
            left, right = waiting[pairs[k, 0]], waiting[pairs[k, 1]]
            known = sets[left] if sets[left] > sets[right] else sets[right]
            if known == UNMATCHED:
                gaps[made], rights[made] = position[right] - position[left], right
                known, made = made, made + 1
            sets[left] = sets[right] = known
        # A target that found nobody in this round will find nobody in the next.
        kept = 0
        for i in range(count):
            stays = arm[i] == served[i]
            waiting[kept], place[kept], arm[kept] = waiting[i], place[i], arm[i]
            kept += stays
        count = kept
    return made


@kernel()
def _closest_pairs(place: Floats, arm: Flags, reach: float, served: Flags, pairs: Integers) -> int:
    """The pairs that taking the closest first gives, the leftmost of equals, in linear time.

    The closest pair is always of neighbours on the line. It is certain to be taken once no pair to
    its right can come closer, so the `undecided` ones form a stack with ever smaller gaps.
    """
    count, found = place.size, 0
    before, after = np.empty(count + 1, np.int32), np.empty(count + 1, np.int32)
    # Each pair is known by its left end. The leftmost of those `ahead` is on top.
    ahead, undecided = np.empty(count + 1, np.int32), np.empty(count + 1, np.int32)
    to_come = held = 0
    for i in range(count):
        before[i], after[i] = i - 1, i + 1
    for i in range(count - 2, -1, -1):
        ahead[to_come] = i
        to_come += (arm[i] != arm[i + 1]) & (place[i + 1] - place[i] < reach)
    while to_come or held:
        left = undecided[held - 1] if held else 0
        right = after[left]
        if not held or (
            to_come and place[after[ahead[to_come - 1]]] - place[right] < place[right] - place[left]
        ):
            undecided[held] = ahead[to_come - 1]
            held, to_come = held + 1, to_come - 1
            continue
        served[left] = served[right] = True
        pairs[found, 0], pairs[found, 1] = left, right
        found, held = found + 1, held - 1
        if to_come and ahead[to_come - 1] == right:
            to_come -= 1
        left, right = before[left], after[right]
        if held and undecided[held - 1] == left:
            held -= 1
        before[right] = left
        if left >= 0:
            after[left] = right
            if right < count and arm[left] != arm[right] and place[right] - place[left] < reach:
                ahead[to_come] = left
                to_come += 1
    return found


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
    # How many times larger it is for a number that some rows lack. NaN where too few have it to
    # be compared, and then so are `sdm` and `z`.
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
    by_arm = np.column_stack([target, comparator]).astype(np.float64, copy=False)
    sums, squares = weighted_sums(covariates, by_arm)
    measured = np.flatnonzero((sums != squares).any(axis=(0, 1)))
    return from_sums(sums, measured, squares[:, :, measured], by_arm, missing)


def weighted_sums(covariates: csc_array, by_arm: Floats) -> Floats:
    """The sums of x and then of x^2: by arm, under the weights and their squares, by column."""
    # Unsigned indices spare the kernel a test for negative ones.
    starts, rows = (a.view(f"u{a.itemsize}") for a in (covariates.indptr, covariates.indices))
    sums = np.empty((2, 2, 2, covariates.shape[1]))
    _weighted_sums(starts, rows, covariates.data, by_arm, sums)
    return sums


def from_sums(
    sums: Floats,
    measured: Integers,
    squares: Floats,
    by_arm: Floats,
    missing: Integers | None = None,
) -> Balance:
    """From `weighted_sums`. Only the `measured` columns have `squares` that are not their `sums`.

    `by_arm` has each row's weight in the target and in the comparator.
    """
    totals = np.empty((2, 2))
    is_weighted = _totals(by_arm, totals)

    def differences(own: Floats, squared: Floats, known: Floats) -> tuple[Floats, float]:
        found = np.empty((4, own.shape[2]))
        own, squared = np.ascontiguousarray(own), np.ascontiguousarray(squared)
        return found, _differences(own, squared, known, is_weighted, found)

    found, se = differences(sums, sums, totals)
    found[:, measured] = differences(sums[:, :, measured], squares, totals)[0]
    if missing is None or missing.max(initial=-1) < 0:
        return Balance(found[0], found[1], found[2], found[3], se)
    thinning = np.ones(sums.shape[2])
    for column in np.flatnonzero(missing >= 0):
        known, own = totals - sums[:, :, missing[column]], sums[:, :, [column]]
        known[known[:, 0] < _NO_VARIANCE * totals[:, 0]] = np.nan
        squared = squares[:, :, measured == column] if column in measured else own
        found[:, [column]], own_se = differences(own, squared, known)
        thinning[column] = own_se / se
        # A few values would set the figure by chance, and it would tell of them.
        if not (known[:, 0] ** 2 > (FEWEST_VALUES - 0.5) * known[:, 1]).all():
            found[2:, column] = thinning[column] = np.nan
    return Balance(found[0], found[1], found[2], found[3], se, thinning)


@kernel()
def _totals(by_arm: Floats, totals: Floats) -> bool:
    """Fill in each arm's sum of weights and of their squares, and tell whether they vary."""
    t_total = c_total = t_squares = c_squares = heaviest = 0.0
    lightest = math.inf
    for i in range(len(by_arm)):
        t, c = by_arm[i, 0], by_arm[i, 1]
        t_total, t_squares = t_total + t, t_squares + t * t
        c_total, c_squares = c_total + c, c_squares + c * c
        heaviest = max(heaviest, max(t, c))
        lightest = min(lightest, min(t if t > 0 else math.inf, c if c > 0 else math.inf))
    totals[0, 0], totals[0, 1], totals[1, 0], totals[1, 1] = t_total, t_squares, c_total, c_squares
    return lightest < heaviest


@kernel(error_model="numpy")
def _differences(
    sums: Floats, squares: Floats, totals: Floats, is_weighted: bool, found: Floats
) -> float:
    """Fill in both means, the standardized difference and z, and return the standard error."""
    t_unit, c_unit = 1 / totals[0, 0], 1 / totals[1, 0]
    t_w2, c_w2 = totals[0, 1] * t_unit**2, totals[1, 1] * c_unit**2
    t_more = c_more = 1.0
    if is_weighted:  # HADES corrects only a weighted variance for its size
        t_more, c_more = 1 / max(1 - t_w2, _NO_VARIANCE), 1 / max(1 - c_w2, _NO_VARIANCE)
    w2 = t_w2 + c_w2
    t_share, c_share = c_w2 / w2, t_w2 / w2
    for j in range(sums.shape[2]):
        t_mean, t_square = sums[0, 0, j] * t_unit, squares[0, 0, j] * t_unit
        c_mean, c_square = sums[1, 0, j] * c_unit, squares[1, 0, j] * c_unit
        t_variance, c_variance = t_square - t_mean**2, c_square - c_mean**2
        # Rounding must not pass for a variance, which the correction could then make large.
        t_variance = t_variance if t_variance > _ROUNDING * max(t_square, 1.0) else 0.0
        c_variance = c_variance if c_variance > _ROUNDING * max(c_square, 1.0) else 0.0
        pooled, difference = (t_variance * t_more + c_variance * c_more) / 2, t_mean - c_mean
        pooled = 0.0 if pooled < _NO_VARIANCE else pooled
        difference = 0.0 if (pooled == 0) & (abs(difference) < 1e-9) else difference
        # A rare covariate can fool either form of the variance, though not both at once.
        own = (squares[0, 1, j] - 2 * t_mean * sums[0, 1, j]) * t_unit**2 + t_mean**2 * t_w2
        own += (squares[1, 1, j] - 2 * c_mean * sums[1, 1, j]) * c_unit**2 + c_mean**2 * c_w2
        mean = t_mean * t_share + c_mean * c_share
        common = (t_square * t_share + c_square * c_share - mean**2) * w2
        found[0, j], found[1, j] = t_mean, c_mean
        found[2, j] = difference / np.sqrt(pooled)
        found[3, j] = difference / np.sqrt(max(own, common))
    return math.sqrt(w2)


@kernel()
def _weighted_sums(
    starts: Integers, rows: Integers, values: Floats, weights: Floats, sums: Floats
) -> None:
    for column in range(sums.shape[3]):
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
        sums[0, 0, 0, column], sums[1, 0, 0, column] = t0, t1
        sums[0, 0, 1, column], sums[1, 0, 1, column] = t2, t3
        sums[0, 1, 0, column], sums[1, 1, 0, column] = c0, c1
        sums[0, 1, 1, column], sums[1, 1, 1, column] = c2, c3
