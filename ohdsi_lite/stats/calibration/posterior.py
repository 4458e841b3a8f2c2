"""What the negative controls leave plausible for the null's mean and SD, by quadrature."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from ohdsi_lite.core import Floats
from ohdsi_lite.stats.calibration.controls import Controls
from ohdsi_lite.stats.calibration.model import Null
from ohdsi_lite.stats.compiled import kernel

NODES = 48
NEGLIGIBLE_LOG_DENSITY = 20.0  # below the peak
GAMMA_SHAPE = GAMMA_RATE = 1e-4

LogPrior = Callable[[Floats], Floats]


def gamma_on_precision(sds: Floats) -> Floats:
    """EmpiricalCalibration's prior, as a log density of the SD. It favours tiny SDs."""
    return -(2 * GAMMA_SHAPE + 1) * np.log(sds) - GAMMA_RATE / sds**2


@dataclass(frozen=True)
class NullPosterior:
    """The mean's prior is flat, so at each node's SD the mean's posterior is exactly normal."""

    weights: Floats
    sds: Floats
    sd_edges: Floats  # of the nodes' cells
    means: Floats
    mean_variances: Floats
    summary: Null  # the posterior mean of the mean, and median of the SD

    @classmethod
    def of(cls, negatives: Controls, nodes: int = NODES, log_prior: LogPrior | None = None) -> Self:
        """The SD's prior is flat unless one is given."""
        # With SD = unit * sinh(x) the density is smooth and even in x, which suits the midpoint
        # rule. Each pass narrows the range to where the mass is.
        log_rr, variances = negatives.log_rr, negatives.se**2
        unit = float(negatives.se.min())
        beyond_all = 1000 * max(log_rr.max() - log_rr.min(), negatives.se.max())
        low, high = 0.0, math.asinh(beyond_all / unit)
        while True:
            edges = low + (high - low) / nodes * np.arange(nodes + 1)
            x = (edges[:-1] + edges[1:]) / 2
            sds = unit * np.sinh(x)
            log_likelihood, means, mean_variances = _integrate_out_mean(log_rr, variances, sds)
            log_density = log_likelihood + np.log(np.cosh(x))
            if log_prior:
                log_density += log_prior(sds)
            log_density -= log_density.max()
            kept = (log_density > -NEGLIGIBLE_LOG_DENSITY).nonzero()[0]
            if kept[-1] - kept[0] > nodes / 2:
                break
            low, high = edges[max(kept[0] - 1, 0)], edges[min(kept[-1] + 2, nodes)]
        weights = np.exp(log_density)
        weights /= weights.sum()
        median = unit * math.sinh(np.interp(0.5, np.append(0, weights.cumsum()), edges))
        summary = Null(float(weights @ means), median)
        return cls(weights, sds, unit * np.sinh(edges), means, mean_variances, summary)


@kernel(error_model="numpy")
def _integrate_out_mean(
    log_rr: Floats, variances: Floats, sds: Floats
) -> tuple[Floats, Floats, Floats]:
    """At each SD: the marginal log likelihood, and the posterior mean and variance of the mean."""
    count = len(sds)
    log_likelihood, means, mean_variances = np.empty(count), np.empty(count), np.empty(count)
    precision = np.empty(len(log_rr))
    for k in range(count):
        total = weighted = 0.0
        for i in range(len(log_rr)):
            precision[i] = 1 / (sds[k] * sds[k] + variances[i])
            total += precision[i]
            weighted += precision[i] * log_rr[i]
        mean = weighted / total
        terms, product = 0.0, 1 / total  # one logarithm serves many rows
        for i in range(len(log_rr)):
            terms -= precision[i] * (log_rr[i] - mean) ** 2
            product *= precision[i]
            if not 1e-100 < product < 1e100:
                terms += math.log(product)
                product = 1.0
        log_likelihood[k] = (terms + math.log(product)) / 2
        means[k], mean_variances[k] = mean, 1 / total
    return log_likelihood, means, mean_variances
