"""Pooling what the sites give: their estimates, or where counts are small their likelihoods."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import brentq

from ohdsi_lite.core import Z_95, Estimate
from ohdsi_lite.stats.calibration.empty_arm import EXACT_DROP
from ohdsi_lite.stats.meta.bayesian import Posterior
from ohdsi_lite.stats.meta.curves import Curve, packed, together
from ohdsi_lite.stats.meta.heterogeneity import Heterogeneity
from ohdsi_lite.stats.meta.normal import pool_estimates
from ohdsi_lite.stats.meta.pooled import Method, Pooled
from ohdsi_lite.stats.profile import DROP_95, Likelihood, maximise

FEW_EVENTS_SE = 0.3  # about 20 events in each arm
# Beyond these, a number is where some fit stopped and no estimate.
LARGEST_LOG_RR, SMALLEST_SE, LARGEST_SE = 30.0, 1e-6, 1e6
_SCANNED = np.sinh(np.linspace(-4.2, 4.2, 29))
_ONE_SIDED = "One arm has no events, or too few to tell from none, so only one bound is finite."
_TOO_FEW = "The sites have too few events between them to rule out any ratio."


@dataclass(frozen=True)
class Evidence:
    """One site's estimate, its likelihood, or both."""

    log_rr: float = math.nan
    se: float = math.nan
    curve: Curve | None = None

    @property
    def estimated(self) -> bool:
        return abs(self.log_rr) <= LARGEST_LOG_RR and SMALLEST_SE <= self.se <= LARGEST_SE

    @property
    def informative(self) -> bool:
        return self.estimated or self.curve is not None

    @property
    def needs_profile(self) -> bool:
        return self.curve is not None and (not self.estimated or self.se > FEW_EVENTS_SE)

    @property
    def likelihood(self) -> Curve:
        return self.curve or Curve.normal(self.log_rr, self.se)


def pool(sites: Sequence[Evidence], method: Method = "bayesian") -> Pooled:
    """Sites that are not informative take no part.

    If any site has few events, likelihoods are pooled: summed for a fixed effect, and by the
    Bayesian model for every method of random effects.
    """
    used = [site for site in sites if site.informative]
    if not used:
        return Pooled(method, 0, reason="No site has an estimate or a likelihood to pool.")
    if len(used) == 1 and used[0].estimated:
        log_rr, reach = used[0].log_rr, Z_95 * used[0].se
        return _of(Estimate(log_rr, log_rr - reach, log_rr + reach), "single", 1)
    if any(site.needs_profile for site in used):
        return _pool_likelihoods([site.likelihood for site in used], fixed=method == "fixed")
    log_rr, se = np.array([(site.log_rr, site.se) for site in used]).T
    if method != "bayesian":
        return pool_estimates(log_rr, se, method)
    curves = [Curve.normal(site.log_rr, site.se) for site in used]
    return _bayesian(curves, method, pool_estimates(log_rr, se, "fixed").heterogeneity)


def _pool_likelihoods(curves: list[Curve], *, fixed: bool) -> Pooled:
    knots, starts = packed(curves)
    estimate = _summed(lambda x: together(knots, starts, x, 0.0)[:2])
    summed = _of(estimate, "fixed-profiles", len(curves))
    if estimate.reason and summed.bounded:  # the likelihood is then the exact one-sided p
        fall = together(knots, starts, 0.0, 0.0)[0] - max(
            together(knots, starts, x, 0.0)[0] for x in _SCANNED.tolist()
        )
        summed = replace(summed, p=min(2 * math.exp(fall), 1.0))
    # With every event on one side, a Bayesian estimate would be that of the prior.
    if estimate.reason or len(curves) == 1:
        return summed
    # The likelihood ratio against one common effect is Cochran's Q where likelihoods are normal.
    q = 2 * (sum(c.peak for c in curves) - together(knots, starts, estimate.log_rr, 0.0)[0])
    heterogeneity = Heterogeneity(max(q, 0.0), len(curves) - 1)
    if fixed:
        return replace(summed, tau2=0.0, heterogeneity=heterogeneity)
    return _bayesian(curves, "bayesian-profiles", heterogeneity)


def _summed(likelihood: Likelihood) -> Estimate:
    """Protected likelihoods level off, so their sum may rule out one end, both or neither."""
    values = np.array([likelihood(x)[0] for x in _SCANNED.tolist()])
    best = float(_SCANNED[values.argmax()])
    if max(values[0], values[-1]) < values.max() - DROP_95:
        found = maximise(lambda x: likelihood(best + x))
        return Estimate(best + found.log_rr, best + found.log_lb, best + found.log_ub)
    held, ends = np.flatnonzero(values > values.max() - EXACT_DROP), [-math.inf, math.inf]
    for end, inside, outside in ((0, held[0], held[0] - 1), (1, held[-1], held[-1] + 1)):
        if 0 <= outside < _SCANNED.size:
            around = _SCANNED[[inside, outside]]
            ends[end] = brentq(lambda x: likelihood(x)[0] - values.max() + EXACT_DROP, *around)
    lower, upper = ends
    return Estimate(math.nan, lower, upper, reason=_TOO_FEW if lower == -upper else _ONE_SIDED)


def _of(estimate: Estimate, method: str, n_sites: int) -> Pooled:
    figures = estimate.log_rr, estimate.se_log_rr, (estimate.log_lb, estimate.log_ub), estimate.p
    return Pooled(method, n_sites, *figures, reason=estimate.reason)


def _bayesian(curves: list[Curve], method: str, heterogeneity: Heterogeneity) -> Pooled:
    posterior = Posterior(curves)
    mu = posterior.mu
    return Pooled(
        method,
        len(curves),
        mu.median if method == "bayesian" else posterior.mode,
        mu.sd,
        mu.equal_tailed,
        mu.p,
        posterior.tau.median**2,
        heterogeneity,
        posterior.prediction,
        posterior=posterior,
    )
