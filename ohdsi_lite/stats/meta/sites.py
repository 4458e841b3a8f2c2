"""Pooling what the sites give: their estimates, or where counts are small their likelihoods."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

import numpy as np
import scipy
from scipy.special import chdtrc, chdtri, ndtr, stdtr, stdtrit

from ohdsi_lite.core import Z_95, Estimate, Floats
from ohdsi_lite.errors import InputError
from ohdsi_lite.stats.calibration.empty_arm import EXACT_DROP
from ohdsi_lite.stats.meta.bayesian import USUAL_PRIOR, Posterior, Prior, Span
from ohdsi_lite.stats.meta.curves import Curve, packed, together
from ohdsi_lite.stats.profile import DROP_95, Likelihood, maximise

UNKNOWN = (math.nan, math.nan)
Method = Literal["dl", "fixed", "reml", "dl-hk", "reml-hk", "bayesian"]

# With the three that the data choose.
METHOD_NAMES = {
    "dl": "DerSimonian-Laird random effects",
    "fixed": "fixed effect",
    "reml": "REML random effects",
    "dl-hk": "DerSimonian-Laird random effects with the floored Hartung-Knapp interval",
    "reml-hk": "REML random effects with the floored Hartung-Knapp interval",
    "bayesian": "Bayesian random effects",
    "bayesian-profiles": "Bayesian random effects on likelihood profiles",
    "fixed-profiles": "fixed effect on likelihood profiles",
    "single": "one site's own estimate",
}
FEW_EVENTS_SE = 0.3  # about 20 events in each arm
# Beyond these, a number is where some fit stopped and no estimate.
LARGEST_LOG_RR, SMALLEST_SE, LARGEST_SE = 10.0, 1e-6, 1e6
_SCANNED = np.sinh(np.linspace(-4.2, 4.2, 29))
_ONE_SIDED = "One arm has no events, or too few to tell from none, so only one bound is finite."
_TOO_FEW = "The sites have too few events between them to rule out any ratio."


@dataclass(frozen=True)
class Heterogeneity:
    """With one site, all is NaN."""

    q: float = math.nan
    df: int = 0

    @property
    def p(self) -> float:
        return float(chdtrc(self.df, self.q))

    @property
    def i2(self) -> float:
        return 0.0 if self.q <= self.df else 1 - self.df / self.q

    @property
    def i2_interval(self) -> Span:
        """Higgins and Thompson's, from the standard error of the logarithm of H."""
        q, k = self.q, self.df + 1
        if q > k:
            se = math.log(q / self.df) / 2 / (math.sqrt(2 * q) - math.sqrt(2 * k - 3))
        elif k > 2:
            se = math.sqrt((1 - 1 / (3 * (k - 2) ** 2)) / (2 * (k - 2)))
        else:
            return UNKNOWN
        h2, reach = max(q / self.df, 1), math.exp(2 * Z_95 * se)
        return max(1 - reach / h2, 0), 1 - 1 / (h2 * reach)


def cochran_q(log_rr: Floats, variances: Floats) -> float:
    return float(np.sum((log_rr - np.average(log_rr, weights=1 / variances)) ** 2 / variances))


def typical_variance(variances: Floats) -> float:
    weights = 1 / variances
    # Summed by pairs, since the usual difference of sums vanishes beside one dominant site.
    pairs = 2 * weights[1:] @ np.cumsum(weights)[:-1]
    return float((len(weights) - 1) * weights.sum() / pairs)


def q_profile(log_rr: Floats, variances: Floats) -> tuple[Span, Span]:
    """95% intervals of tau squared and of I squared: where the generalized Q is plausible."""

    def where_q_is(level: float) -> float:
        if cochran_q(log_rr, variances) <= level:
            return 0.0
        most = 2 * np.var(log_rr) * len(log_rr) / level
        return scipy.optimize.brentq(
            lambda t: cochran_q(log_rr, variances + t) - level, 0, most, xtol=1e-14
        )

    lower, upper = (where_q_is(chdtri(len(log_rr) - 1, tail)) for tail in (0.025, 0.975))
    typical = typical_variance(variances)
    return (lower, upper), (lower / (lower + typical), upper / (upper + typical))


@dataclass(frozen=True)
class Pooled:
    """On the log scale, with 95% intervals. Without an estimate there is a `reason`, and there
    may be one finite bound."""

    method: str
    n_sites: int
    log_rr: float = math.nan
    se_log_rr: float = math.nan
    interval: Span = UNKNOWN
    p: float = math.nan
    tau2: float = math.nan
    heterogeneity: Heterogeneity = Heterogeneity()
    prediction: Span = UNKNOWN  # of the true effect at a further site
    weights: tuple[float, ...] = ()  # shares, where the estimate is a weighted mean
    posterior: Posterior | None = None
    reason: str | None = None

    @property
    def bounded(self) -> bool:
        return any(map(math.isfinite, self.interval))


def check_method(method: str) -> None:
    if method not in get_args(Method):
        raise InputError(f"There is no method {method!r}. Give {', '.join(get_args(Method))}.")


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

    def as_normal(self) -> "Evidence":
        """Its estimate alone, which may have to be read from its likelihood."""
        if self.estimated or self.curve is None:
            return Evidence(self.log_rr, self.se)
        alone = _pool_likelihoods([self.curve], USUAL_PRIOR, fixed=True)
        return Evidence(alone.log_rr, alone.se_log_rr)


def pool(
    sites: Sequence[Evidence],
    method: Method = "bayesian",
    prior: Prior = USUAL_PRIOR,
    *,
    by_profiles: bool = False,
) -> Pooled:
    """Sites that are not informative take no part.

    If any site has few events, or `by_profiles`, likelihoods are pooled: summed for a fixed effect,
    and by the Bayesian model for every method of random effects.
    """
    used = [site for site in sites if site.informative]
    if not used:
        return Pooled(method, 0, reason="No site has an estimate or a likelihood to pool.")
    if len(used) == 1 and used[0].estimated:
        log_rr, reach = used[0].log_rr, Z_95 * used[0].se
        return _of(Estimate(log_rr, log_rr - reach, log_rr + reach), "single", 1)
    if any(site.needs_profile or (by_profiles and site.curve) for site in used):
        return _pool_likelihoods([site.likelihood for site in used], prior, fixed=method == "fixed")
    log_rr, se = np.array([(site.log_rr, site.se) for site in used]).T
    if method != "bayesian":
        return pool_estimates(log_rr, se, method)
    curves = [Curve.normal(site.log_rr, site.se) for site in used]
    return _bayesian(curves, method, pool_estimates(log_rr, se, "fixed").heterogeneity, prior)


def _pool_likelihoods(curves: list[Curve], prior: Prior, *, fixed: bool) -> Pooled:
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
    return _bayesian(curves, "bayesian-profiles", heterogeneity, prior)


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
            ends[end] = scipy.optimize.brentq(
                lambda x: likelihood(x)[0] - values.max() + EXACT_DROP, *around
            )
    lower, upper = ends
    return Estimate(math.nan, lower, upper, reason=_TOO_FEW if lower == -upper else _ONE_SIDED)


def _of(estimate: Estimate, method: str, n_sites: int) -> Pooled:
    figures = estimate.log_rr, estimate.se_log_rr, (estimate.log_lb, estimate.log_ub), estimate.p
    return Pooled(method, n_sites, *figures, reason=estimate.reason)


def _bayesian(
    curves: list[Curve], method: str, heterogeneity: Heterogeneity, prior: Prior
) -> Pooled:
    posterior = Posterior(curves, prior)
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


def pool_estimates(log_rr: Floats, se: Floats, method: Method) -> Pooled:
    """Of two sites or more, by any method but the Bayesian."""
    k, variances = len(log_rr), se**2
    heterogeneity = Heterogeneity(cochran_q(log_rr, variances), k - 1)
    if method == "fixed":
        tau2 = 0.0
    elif method.startswith("reml"):
        tau2 = _reml(log_rr, variances)
    else:
        tau2 = max(heterogeneity.q / (k - 1) - 1, 0) * typical_variance(variances)
    weights = 1 / (variances + tau2)
    mean, error = float(np.average(log_rr, weights=weights)), 1 / math.sqrt(weights.sum())
    if method.endswith("-hk"):
        # Unfloored, sites that agree by luck would give a narrower interval than a fixed effect.
        error = max(error, hartung_knapp_se(log_rr, variances + tau2))
        interval, p = t_interval(mean, error, k - 1), 2 * stdtr(k - 1, -abs(mean) / error)
    else:
        interval, p = (mean - Z_95 * error, mean + Z_95 * error), 2 * ndtr(-abs(mean) / error)
    spread = math.sqrt(tau2 + error**2)
    prediction = UNKNOWN if method == "fixed" else t_interval(mean, spread, k - 1)
    shares = tuple((weights / weights.sum()).tolist())
    return Pooled(
        method, k, mean, error, interval, float(p), tau2, heterogeneity, prediction, shares
    )


def pool_columns(values: Floats, se: Floats) -> tuple[Floats, Floats]:
    """DerSimonian and Laird's mean, and its standard error, for many quantities at once.

    A row is a site, and NaN where it lacks the quantity. Each column needs two sites.
    """
    known = ~np.isnan(values)
    values, variances = np.where(known, values, 0), np.where(known, se**2, np.inf)

    def mean(weights: Floats) -> Floats:
        return np.asarray((weights * values).sum(axis=0) / weights.sum(axis=0))

    weights = 1 / variances
    excess = (weights * (values - mean(weights)) ** 2).sum(axis=0) - (known.sum(axis=0) - 1)
    scale = weights.sum(axis=0) - (weights**2).sum(axis=0) / weights.sum(axis=0)
    weights = 1 / (variances + np.maximum(excess, 0) / np.maximum(scale, 1e-300))
    return mean(weights), 1 / np.sqrt(weights.sum(axis=0))


def hartung_knapp_se(log_rr: Floats, variances: Floats) -> float:
    return math.sqrt(cochran_q(log_rr, variances) / (len(log_rr) - 1) / np.sum(1 / variances))


def t_interval(centre: float, scale: float, df: float) -> Span:
    reach = scale * float(stdtrit(df, 0.975))
    return centre - reach, centre + reach


def _reml(log_rr: Floats, variances: Floats) -> float:
    """The likelihood can have two peaks, so a grid finds the higher one first."""

    def deviance(tau: float) -> float:
        total = variances + tau**2
        return np.log(total).sum() + np.log(np.sum(1 / total)) + cochran_q(log_rr, total)

    grid = np.append(0, np.ptp(log_rr) * np.geomspace(1e-4, 2, 60))
    best = int(np.argmin([deviance(tau) for tau in grid]))
    if best == 0:
        return 0.0
    around = grid[best - 1], grid[min(best + 1, len(grid) - 1)]
    return float(
        scipy.optimize.minimize_scalar(deviance, bounds=around, options={"xatol": 1e-10}).x ** 2
    )
