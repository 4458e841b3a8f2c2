"""Bayesian random effects by quadrature: the sites' effects are Normal(mu, tau).

The usual priors are EvidenceSynthesis's. Nothing is random.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple, Self

import numpy as np
import scipy

from ohdsi_lite.core import Floats, Integers
from ohdsi_lite.stats.compiled import kernel
from ohdsi_lite.stats.meta.curves import Curve, packed, together

Span = tuple[float, float]

_TAUS = 25
_LARGEST_TAU = 12.0
_NEGLIGIBLE = 16.0  # below the top, in log density
_Z = np.linspace(-8, 8, 13)
_FINE_Z = np.linspace(-8, 8, 321)


@cache
def _refining() -> Floats:
    """Takes values on the coarse grid to the fine one."""
    return scipy.interpolate.CubicSpline(_Z, np.eye(len(_Z)))(_FINE_Z)


class Prior(NamedTuple):
    mu_sd: float = 2.0
    tau_scale: float = 0.5  # of a half-normal


USUAL_PRIOR = Prior()


@dataclass(frozen=True)
class Marginal:
    """One parameter's posterior, on a fine grid."""

    x: Floats
    density: Floats
    below: Floats

    @classmethod
    def of(cls, x: Floats, density: Floats) -> Self:
        below = scipy.integrate.cumulative_trapezoid(density, x, initial=0)
        return cls(x, density / below[-1], below / below[-1])

    @cached_property
    def mean(self) -> float:
        return float(np.trapezoid(self.x * self.density, self.x))

    @property
    def sd(self) -> float:
        return math.sqrt(np.trapezoid((self.x - self.mean) ** 2 * self.density, self.x))

    @property
    def median(self) -> float:
        return self._quantile(0.5)

    @property
    def equal_tailed(self) -> Span:
        return self._quantile(0.025), self._quantile(0.975)

    @property
    def highest_density(self) -> Span:
        def tilt(start: float) -> float:
            ends = [self._quantile(start), self._quantile(start + 0.95)]
            return float(np.diff(np.interp(ends, self.x, self.density))[0])

        start = 0.0 if tilt(0) <= 0 else scipy.optimize.brentq(tilt, 0, 0.05)
        return self._quantile(start), self._quantile(start + 0.95)

    @property
    def p(self) -> float:
        """Twice the lesser probability of lying to one side of 0."""
        below = float(np.interp(0, self.x, self.below))
        return 2 * min(below, 1 - below)

    def _quantile(self, share: float) -> float:
        return float(np.interp(share, self.below, self.x))


class Posterior:
    """Each tau of a grid has a grid of mu of its own, laid about the mode at that tau."""

    def __init__(self, curves: Sequence[Curve], prior: Prior = USUAL_PRIOR) -> None:
        self._prior = sds = np.array(prior, np.float64)
        self._curves = knots, starts = packed(curves)
        # tau = unit sinh(u), with u evenly spaced: fine near 0, and logarithmic far from it.
        self._unit = 2 * _mode(knots, starts, sds, 0.0, 0.0)[1]
        u = np.linspace(0, math.asinh(_LARGEST_TAU / self._unit), _TAUS)
        for _ in range(4):
            self._u, self._taus = u, self._unit * np.sinh(u)
            self._centres, self._scales, heights = _modes(knots, starts, sds, self._taus)
            mass = heights + np.log(self._scales * np.cosh(u))
            held = np.flatnonzero(mass > mass.max() - _NEGLIGIBLE)
            if len(held) > 0.6 * _TAUS:
                break
            u = np.linspace(u[max(held[0] - 1, 0)], u[min(held[-1] + 1, _TAUS - 1)], _TAUS)
        mus = self._centres[:, None] + self._scales[:, None] * _Z
        joint = _log_joint(knots, starts, sds, mus, self._taus)
        # A steep tail would make the spline ring.
        joint = np.maximum(joint, heights[:, None] - 10 - 4 * _Z**2) @ _refining().T
        self._joint = joint - joint.max()
        self._tau_density = np.exp(self._joint).sum(axis=1) * self._scales
        self._steps = np.cosh(self._u) * np.r_[0.5, np.ones(_TAUS - 2), 0.5]

    @cached_property
    def mu(self) -> Marginal:
        x = self._grid(self._scales)
        z = (x - self._centres[:, None]) / self._scales[:, None]
        given_tau = [
            np.interp(places, _FINE_Z, row, -np.inf, -np.inf)
            for places, row in zip(z, self._joint, strict=True)
        ]
        return Marginal.of(x, self._steps @ np.exp(given_tau))

    @cached_property
    def tau(self) -> Marginal:
        log_density = scipy.interpolate.CubicSpline(
            self._u, np.log(np.maximum(self._tau_density, 1e-300))
        )
        u = np.linspace(self._u[0], self._u[-1], 801)
        return Marginal.of(self._unit * np.sinh(u), np.exp(log_density(u)))

    @property
    def mode(self) -> float:
        """The likeliest mu at the likeliest tau. A long tail pulls the median, but not this."""
        tau = self.tau.x[self.tau.density.argmax()]
        start = float(np.interp(tau, self._taus, self._centres))
        _, slope, bend = _log_posterior(*self._curves, self._prior, start, tau)
        return start + slope / bend

    @property
    def prediction(self) -> Span:
        """Of the effect at a further site. Given tau, mu is taken as normal."""
        given_tau = np.exp(self._joint - self._joint.max(axis=1, keepdims=True))
        given_tau /= given_tau.sum(axis=1, keepdims=True)
        shift = given_tau @ _FINE_Z
        sds = np.hypot(self._taus, self._scales * np.sqrt(given_tau @ _FINE_Z**2 - shift**2))
        x = self._grid(sds)
        z = (x - (self._centres + self._scales * shift)[:, None]) / sds[:, None]
        density = (self._steps * self._tau_density / sds) @ np.exp(-z * z / 2)
        return Marginal.of(x, density).equal_tailed

    def _grid(self, scales: Floats) -> Floats:
        likeliest = np.argmax(self._steps * self._tau_density)
        centre, scale = self._centres[likeliest], scales[likeliest]
        reach = math.asinh(np.max(np.abs(self._centres - centre) + 8 * scales) / scale)
        return centre + scale * np.sinh(np.linspace(-reach, reach, 801))


@kernel(error_model="numpy")
def _log_posterior(
    knots: Floats, starts: Integers, sds: Floats, mu: float, tau: float
) -> tuple[float, float, float]:
    value, slope, bend = together(knots, starts, mu, tau)
    prior = -((mu / sds[0]) ** 2 + (tau / sds[1]) ** 2) / 2
    return value + prior, slope - mu / sds[0] ** 2, bend + 1 / sds[0] ** 2


@kernel(error_model="numpy")
def _mode(
    knots: Floats, starts: Integers, sds: Floats, mu: float, tau: float
) -> tuple[float, float, float]:
    """The likeliest mu at this tau, its scale and its height: Newton's steps, kept in a bracket."""
    low, high = -100.0, 100.0
    for _ in range(60):
        value, slope, bend = _log_posterior(knots, starts, sds, mu, tau)
        if slope * slope < 1e-3 * bend:
            break
        low, high = (mu, high) if slope > 0 else (low, mu)
        mu += slope / bend
        mu = mu if low < mu < high else (low + high) / 2
    return mu, 1 / math.sqrt(bend), value


@kernel(error_model="numpy")
def _modes(knots: Floats, starts: Integers, sds: Floats, taus: Floats) -> Floats:
    found, mu = np.empty((3, len(taus))), 0.0
    for i in range(len(taus)):
        mu, found[1, i], found[2, i] = _mode(knots, starts, sds, mu, taus[i])
        found[0, i] = mu
    return found


@kernel(error_model="numpy")
def _log_joint(knots: Floats, starts: Integers, sds: Floats, mus: Floats, taus: Floats) -> Floats:
    values = np.empty(mus.shape)
    for i in range(len(taus)):
        for j in range(mus.shape[1]):
            values[i, j] = _log_posterior(knots, starts, sds, mus[i, j], taus[i])[0]
    return values
