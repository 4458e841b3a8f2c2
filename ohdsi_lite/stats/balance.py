"""Standardized differences between two weighted arms, over sparse covariates."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csc_array
from scipy.special import ndtri

from ohdsi_lite.core import Flags, Floats, Integers
from ohdsi_lite.stats.compiled import kernel

_NO_VARIANCE = 1e-12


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

    def beyond_chance(self, alpha: float) -> Flags:
        """Differences that chance does not explain, by Bonferroni's rule over all covariates."""
        tested = max(int(np.count_nonzero(~np.isnan(self.sdm))), 1)
        return np.abs(self.z) > -ndtri(alpha / (2 * tested))


def balance(covariates: csc_array, treated: Flags, weights: Floats) -> Balance:
    """Compare the rows whose weight is above zero. Each arm needs one."""
    return compare(covariates, weights * treated, weights * ~treated)


def compare(covariates: csc_array, target: Floats, comparator: Floats) -> Balance:
    """Compare two weightings of the rows. `z` holds only if no row has a weight in both."""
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
    share = sum_w2[::-1] / sum_w2.sum()
    common = (mean_square @ share - (mean @ share) ** 2) * sum_w2.sum()
    with np.errstate(divide="ignore", invalid="ignore"):
        sdm = difference / np.sqrt(pooled)
        z = difference / np.sqrt(np.maximum(own, common))
    return Balance(mean[:, 0], mean[:, 1], sdm, z, float(np.sqrt(sum_w2.sum())))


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
