"""What the negative controls leave plausible for the null's mean and SD, by quadrature.

A `credible_` result has a last axis of three: the 2.5% point, the median and the 97.5% point.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.special import erf, ndtr

from ohdsi_lite.core import Z_95, Floats, Integers
from ohdsi_lite.stats.calibration.controls import Controls
from ohdsi_lite.stats.calibration.model import Null
from ohdsi_lite.stats.compiled import kernel

NODES = 48
ANGLES = 8  # nodes for how much of their bias relatives share
SCAN_STEPS, SCAN_GROWTH, IMPLAUSIBLE = 200, 1.2, 6.0
NEGLIGIBLE_LOG_DENSITY = 20.0  # below the peak
GAMMA_SHAPE = GAMMA_RATE = 1e-4
SHARES = np.array([0.025, 0.5, 0.975])
FINE_NODES = 400  # a quantile needs finer cells than a mean does
BISECTIONS = 24
REACH = 6.0  # standard deviations that hold all of a normal distribution, as good as

# The mean of |Normal(z, 1)|, which from z = 8 on is z itself.
_Z = np.append(np.linspace(0, 8, 1601), 1e30)
_FOLDED = math.sqrt(2 / math.pi) * np.exp(-(_Z**2) / 2) + _Z * erf(_Z / math.sqrt(2))


@dataclass(frozen=True)
class NullPosterior:
    """The mean's prior is flat, so at each node's SD the mean's posterior is normal: exactly,
    or with clusters nearly. The null is that of a new outcome, unrelated to the controls."""

    weights: Floats
    sds: Floats
    sd_edges: Floats  # of the nodes' cells
    means: Floats
    mean_variances: Floats
    summary: Null  # the posterior mean of the mean, and median of the SD

    @classmethod
    def of(cls, negatives: Controls, nodes: int = NODES, *, gamma_prior: bool = False) -> Self:
        """The SD's prior is flat, or else EmpiricalCalibration's, which favours tiny SDs."""
        weights, sds, edges, means, mean_variances, median = _nodes(
            negatives.log_rr, negatives.se, negatives.cluster, nodes, gamma_prior
        )
        summary = Null(float(weights @ means), median)
        return cls(weights, sds, edges, means, mean_variances, summary)


@kernel(error_model="numpy")
def _nodes(
    log_rr: Floats, se: Floats, cluster: Integers, nodes: int, gamma_prior: bool
) -> tuple[Floats, Floats, Floats, Floats, Floats, float]:
    """With SD = unit * sinh(x) the density is smooth and even in x, which suits the midpoint
    rule. Each pass narrows the range to where the mass is."""
    grouped, unit = _group(log_rr, se, cluster), se.min()
    low, high = 0.0, math.asinh(1000 * max(log_rr.max() - log_rr.min(), se.max()) / unit)
    weights, sds, edges = np.empty(nodes), np.empty(nodes), np.empty(nodes + 1)
    means, mean_variances = np.empty(nodes), np.empty(nodes)
    while True:
        width, top = (high - low) / nodes, -math.inf
        for k in range(nodes):
            sds[k] = sd = unit * math.sinh(low + (k + 0.5) * width)
            weights[k], means[k], mean_variances[k] = _integrate_out(grouped, sd)
            weights[k] += math.log(sd * sd + unit * unit) / 2
            if gamma_prior:
                weights[k] -= (2 * GAMMA_SHAPE + 1) * math.log(sd) + GAMMA_RATE / sd**2
            top = max(top, weights[k])
        first, last = nodes, 0
        for k in range(nodes):
            if not weights[k] < top - NEGLIGIBLE_LOG_DENSITY:
                first, last = min(first, k), k
            weights[k] = math.exp(weights[k] - top)
        if last - first > nodes / 2:
            break
        low, high = low + max(first - 1, 0) * width, low + min(last + 2, nodes) * width
    total, below, median = weights.sum(), 0.0, low
    for k in range(nodes + 1):
        edges[k] = unit * math.sinh(low + k * width)
    for k in range(nodes):
        weights[k] /= total
        if below < 0.5:
            median += width * min((0.5 - below) / weights[k], 1.0)
        below += weights[k]
    return weights, sds, edges, means, mean_variances, unit * math.sinh(median)


class _Grouped(NamedTuple):
    """The controls without relatives come first, and then each cluster."""

    log_rr: Floats
    variances: Floats
    starts: Integers  # of each cluster, and the end of the last
    least_within: float  # the plausible range of the SD within clusters
    most_within: float


@kernel(error_model="numpy")
def _group(log_rr: Floats, se: Floats, cluster: Integers) -> _Grouped:
    sizes = np.zeros(cluster.max() + 1, np.int64)
    for each in cluster:
        sizes[each] += 1
    # A relation that holds between all the controls sets none apart, and cannot be measured.
    starts, place = np.empty(len(sizes) + 1, np.int64), np.zeros(len(sizes), np.int64)
    count, end = 0, len(cluster)
    for c in range(len(sizes)):
        sizes[c] = sizes[c] if 1 < sizes[c] < len(cluster) else 0
        end -= sizes[c]
    starts[0] = end
    for c in range(len(sizes)):
        if sizes[c]:
            place[c], count = starts[count], count + 1
            starts[count] = place[c] + sizes[c]
    values, variances, alone = np.empty(len(cluster)), np.empty(len(cluster)), 0
    for i, c in enumerate(cluster):
        at = place[c] if sizes[c] else alone
        values[at], variances[at] = log_rr[i], se[i] * se[i]
        place[c], alone = at + 1, alone + (sizes[c] == 0)
    least = most = 0.0
    if count:
        least, most = _range_within(values, variances, starts[: count + 1], se.min() / 4)
    return _Grouped(values, variances, starts[: count + 1], least, most)


@kernel(error_model="numpy")
def _range_within(
    log_rr: Floats, variances: Floats, starts: Integers, smallest: float
) -> tuple[float, float]:
    """Where the differences between relatives leave their SD, in a scan of growing steps."""
    least, best, sd = 0.0, -math.inf, smallest
    sds, heights = np.empty(SCAN_STEPS), np.empty(SCAN_STEPS)
    for step in range(SCAN_STEPS):
        sds[step], heights[step] = sd, 0.0
        for c in range(len(starts) - 1):
            total, _, fit, product = _pooled(log_rr, variances, starts[c], starts[c + 1], sd * sd)
            heights[step] += (fit + math.log(product / total)) / 2
        best = max(best, heights[step])
        if heights[step] < best - IMPLAUSIBLE:
            break
        sd *= SCAN_GROWTH
    for step in range(SCAN_STEPS):
        if heights[step] > best - IMPLAUSIBLE:
            break
        least = sds[step]
    return least, sd


@kernel(error_model="numpy", inline="always")
def _pooled(
    log_rr: Floats, variances: Floats, start: int, end: int, bias_variance: float
) -> tuple[float, float, float, float]:
    """Some controls' total precision and weighted mean. Twice the log likelihood at that mean is
    the third result plus the log of the fourth: one logarithm then serves many rows."""
    total = weighted = fit = 0.0
    product, origin = 1.0, log_rr[(start + end) // 2]
    for i in range(start, end):
        precision, error = 1 / (bias_variance + variances[i]), log_rr[i] - origin
        total += precision
        weighted += precision * error
        fit -= precision * error * error
        product *= precision
        if not 1e-50 < product < 1e50:
            fit, product = fit + math.log(product), 1.0
    shift = weighted / total if end > start else 0.0
    return total, origin + shift, fit + weighted * shift, product


@kernel(error_model="numpy")
def _integrate_out(controls: _Grouped, sd: float) -> tuple[float, float, float]:
    """At one SD: the marginal log likelihood, and the posterior mean and variance of the mean.

    The SD within clusters is SD * sin(angle), and that between them SD * cos(angle). A flat prior
    on the angle gives Student's t on the clusters' means if relatives share all their bias.
    """
    log_rr, variances, starts, least, most = controls
    alone = _pooled(log_rr, variances, 0, starts[0], sd * sd)
    if len(starts) == 1:
        return (alone[2] + math.log(alone[3] / alone[0])) / 2, alone[1], 1 / alone[0]
    first = math.asin(min(least / sd, 0.7))
    step = (math.asin(min(most / sd, 1.0)) - first) / ANGLES
    top, mass, shift, square = -math.inf, 0.0, 0.0, 0.0
    for m in range(ANGLES):
        within = (sd * math.sin(first + (m + 0.5) * step)) ** 2
        total, weighted, fit, product = alone[0], 0.0, alone[2], alone[3]
        for c in range(len(starts) - 1):
            own, mean, more, factor = _pooled(log_rr, variances, starts[c], starts[c + 1], within)
            shrink, error = 1 / (1 + own * (sd * sd - within)), mean - alone[1]
            total += own * shrink
            weighted += own * shrink * error
            fit += more - own * shrink * error * error
            product *= factor * shrink
            if not 1e-100 < product < 1e100:
                fit, product = fit + math.log(product), 1.0
        offset = weighted / total
        height = (fit + weighted * offset + math.log(product / total)) / 2
        ratio = math.exp(-abs(height - top))
        old, new = (ratio, 1.0) if height > top else (1.0, ratio)
        top, mass, shift = max(top, height), old * mass + new, old * shift + new * offset
        square = old * square + new * (offset * offset + 1 / total)
    return top + math.log(mass * step), alone[1] + shift / mass, square / mass - (shift / mass) ** 2


def credible_mean(null: NullPosterior) -> Floats:
    return _of_normals(null.weights, null.means, np.sqrt(null.mean_variances))


def credible_sd(null: NullPosterior) -> Floats:
    return np.interp(SHARES, np.append(0, null.weights.cumsum()), null.sd_edges)


def credible_ease(null: NullPosterior) -> Floats:
    scales = np.sqrt(null.mean_variances)

    def share_below(value: Floats) -> Floats:
        largest_mean = null.sds * np.interp(value[:, None] / null.sds, _FOLDED, _Z)
        return _share_within(largest_mean, null.means, scales) @ null.weights

    most = np.max(np.abs(null.means) + REACH * scales + null.sds)
    return _invert(share_below, np.zeros(3), np.full(3, most))


def credible_p_values(null: NullPosterior, log_rr: float, se: float) -> tuple[Floats, Floats]:
    """For the two-sided p, and for the one-sided p against a raised risk."""
    total = np.hypot(null.sds, se)
    centres, scales = (log_rr - null.means) / total, np.sqrt(null.mean_variances) / total
    size = _quantiles(null.weights, centres[None], scales, True)[0]
    return 2 * ndtr(-size[::-1]), ndtr(-_of_normals(null.weights, centres, scales)[::-1])


def credible_bounds(null: NullPosterior, se: Floats) -> Floats:
    """For the lower and the upper log ratio at which p is 0.05: axes are side and `se`."""
    reach = Z_95 * np.hypot(null.sds, se[:, None])
    centres = np.stack([null.means - reach, null.means + reach])
    return _of_normals(null.weights, centres, np.sqrt(null.mean_variances))


def _of_normals(weights: Floats, centres: Floats, scales: Floats) -> Floats:
    """Quantiles of mixtures, whose components lie along the last axis of `centres`."""
    found = _quantiles(weights, centres.reshape(-1, weights.size), scales, False)
    return found.reshape(*centres.shape[:-1], SHARES.size)


@kernel(error_model="numpy")
def _quantiles(weights: Floats, centres: Floats, scales: Floats, folded: bool) -> Floats:
    """Of each row's mixture, or of its absolute value. It is what `_invert` gives, in a few steps:
    Newton's method finds the cell that bisection would end in."""
    found = np.empty((len(centres), SHARES.size))
    for row in range(len(centres)):
        least, most, mean, square = math.inf, -math.inf, 0.0, 0.0
        for k in range(weights.size):
            centre = abs(centres[row, k]) if folded else centres[row, k]
            least, most = (
                min(least, centre - REACH * scales[k]),
                max(most, centre + REACH * scales[k]),
            )
            mean, square = (
                mean + weights[k] * centre,
                square + weights[k] * (centre**2 + scales[k] ** 2),
            )
        least = 0.0 if folded else least
        cell = (most - least) / 2**BISECTIONS
        for point in range(SHARES.size):
            low, high = least, most
            x = mean + (point - 1) * Z_95 * math.sqrt(max(square - mean**2, 0.0))
            for _ in range(4 * BISECTIONS):
                x = x if low < x < high else (low + high) / 2
                share, density = _mixture(x, weights, centres[row], scales)
                if folded:
                    mirrored = _mixture(-x, weights, centres[row], scales)
                    share, density = share - mirrored[0], density + mirrored[1]
                low, high = (x, high) if share < SHARES[point] else (low, x)
                step = (SHARES[point] - share) / density
                x += step
                if abs(step) < cell:
                    break
            found[row, point] = least + (np.floor((x - least) / cell) + 0.5) * cell
    return found


@kernel(error_model="numpy")
def _mixture(x: float, weights: Floats, centres: Floats, scales: Floats) -> tuple[float, float]:
    """The share below `x`, and the density there."""
    share = density = 0.0
    for k in range(weights.size):
        z = (x - centres[k]) / (scales[k] * math.sqrt(2))
        if abs(z) > 6:  # the tail is lost in rounding
            share += weights[k] * (z > 0)
        else:
            share += weights[k] * math.erfc(-z) / 2
            density += weights[k] * math.exp(-z * z) / scales[k]
    return share, density / math.sqrt(2 * math.pi)


def _share_within(size: Floats, centres: Floats, scales: Floats) -> Floats:
    share: Floats = ndtr((size - centres) / scales) - ndtr((-size - centres) / scales)
    return share


def _invert(share_below: Callable[[Floats], Floats], low: Floats, high: Floats) -> Floats:
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        short = share_below(middle) < SHARES
        low, high = np.where(short, middle, low), np.where(short, high, middle)
    return (low + high) / 2
