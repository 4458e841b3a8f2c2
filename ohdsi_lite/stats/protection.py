"""Randomised counts of events, and the likelihood of what is released in their place.

A count under the minimum is told only as "fewer" or "more", and a larger one with noise. Given all
events, the exposed ones are binomial, with log odds of the log ratio plus an offset.
"""

import math
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import scipy
from scipy.sparse import csr_array
from scipy.special import expit, gammaln, log_expit, ndtr, ndtri, xlogy

from ohdsi_lite.core import Estimate, Floats, Integers, LikelihoodProfile
from ohdsi_lite.stats.calibration.empty_arm import EXACT_DROP
from ohdsi_lite.stats.profile import DROP_95, GRID, maximise

FEWER, MORE = -2, -1  # what is told of a count under the minimum
NOISE_SD = 2.0
_LOG_ODDS = np.linspace(-20, 20, 321)
# Beside a large count, the curve can lie beyond the usual grid.
_POINTS: Floats = np.r_[-10:-3:0.5, GRID, 3.5:10.1:0.5]
_RIDGE = 1e-3
_TOO_FEW = "It rests on too few events to give a ratio."


@dataclass(frozen=True)
class Binomial:
    """An estimate's likelihood, as that of two counts raised to the power `scale`.

    The scale is under 1 where weights or unlike strata make the events worth less.
    """

    exposed: int
    unexposed: int
    offset: float
    scale: float = 1.0

    @classmethod
    def fitted(cls, exposed: int, unexposed: int, profile: LikelihoodProfile) -> "Binomial":
        """It follows the profile most closely where that is high, and the ratio plausible."""
        x, total = profile.log_rr, exposed + unexposed
        weights = np.exp(-x * x / 8) / (1 + np.abs(profile.log_likelihood))

        def misfit(given: Floats) -> Floats:
            return weights * (given[1] * (exposed - total * expit(x + given[0])) - profile.slope)

        share = np.clip((exposed - np.interp(0, x, profile.slope)) / total, 0.001, 0.999)
        start = [math.log(share / (1 - share)), 0.9]
        found = scipy.optimize.least_squares(
            misfit, start, bounds=([-12, 0.02], [12, 1.1]), x_scale="jac"
        )
        return cls(exposed, unexposed, *found.x.tolist())

    def blurred(self, minimum: int, draw: float) -> "Binomial":
        """With a lone event, the offset would be that person's own share of exposure."""
        small = (self.exposed < minimum) + (self.unexposed < minimum)
        step, sd = ((0.01, 0), (0.05, 0.05), (0.2, 0.3))[small]
        offset = step * round((self.offset + sd * float(ndtri(draw))) / step)
        scale = min(math.exp(round(math.log(self.scale), 1)), 1)
        return replace(self, offset=offset, scale=scale)


def chance_of_more(count: Integers | int) -> Floats:
    """Most of what is told is whether there was any event, which is what thin pools need."""
    return 0.03 + 0.94 * (1 - 0.45 ** np.asarray(count))


def told(count: int, minimum: int, draw: float) -> int:
    """What is released of a count, given a uniform draw that stays secret."""
    if count < minimum:
        return MORE if draw < chance_of_more(count) else FEWER
    return max(count + round(NOISE_SD * float(ndtri(draw))), minimum)


def released_estimate(sent: Binomial, minimum: int) -> Estimate:
    """Of counts as `told` gives them. It depends on nothing else, so it discloses nothing more."""
    if min(sent.exposed, sent.unexposed) >= 0:
        return _of_noisy_counts(sent)
    # Far above the minimum, a larger count only moves the curve.
    scores, most = _scores(minimum), _largest_tabled(minimum)
    large, side = max((sent.exposed, -1), (sent.unexposed, 1))
    offset = sent.offset + (side * math.log(large / most) if large > most else 0)
    row = MORE - FEWER + 1 + min(large, most) - minimum if large >= 0 else large - FEWER
    small = min(sent.exposed, sent.unexposed) - FEWER
    slope = sent.scale * (scores[:, row, small] if side < 0 else -scores[::-1, row, small])
    return _of_slopes(_LOG_ODDS - offset, slope)


def _of_noisy_counts(sent: Binomial) -> Estimate:
    a, b = sent.exposed, sent.unexposed
    scale = sent.scale / (1 + NOISE_SD**2 * (a**-2 + b**-2) / (1 / a + 1 / b))

    def likelihood(log_rr: float) -> tuple[float, float]:
        x = log_rr + sent.offset
        return scale * (a * log_expit(x) + b * log_expit(-x)), scale * (a - (a + b) * expit(x))

    return maximise(likelihood)


def _of_slopes(x: Floats, slope: Floats) -> Estimate:
    """Such a likelihood levels off, so its interval may be open on one side or on both."""
    values = scipy.integrate.cumulative_trapezoid(slope[::-1], x[::-1], initial=0)[::-1]
    values -= values.max()
    profile = LikelihoodProfile(
        _POINTS, np.interp(_POINTS, x, values), np.interp(_POINTS, x, slope)
    )

    def crossing(heights: Floats, level: float, below: int, above: int) -> float:
        return float(np.interp(level, heights[[below, above]], x[[below, above]]))

    def interval(drop: float) -> tuple[float, float]:
        first, last = np.flatnonzero(values > -drop)[[0, -1]]
        lower = crossing(values, -drop, first - 1, first) if first else -math.inf
        return lower, crossing(values, -drop, last + 1, last) if last + 1 < x.size else math.inf

    if np.isfinite(ends := interval(DROP_95)).all():
        peak = int(values.argmax())
        return Estimate(crossing(slope, 0, peak + 1, peak - 1), *ends, profile)
    return Estimate(math.nan, *interval(EXACT_DROP), profile, _TOO_FEW)


def _largest_tabled(minimum: int) -> int:
    return 3 * minimum + 25


@cache
def _scores(minimum: int) -> Floats:
    """The slope of the log-likelihood, by log odds, what is told of the exposed count (fewer, more,
    the minimum, and up), and whether the other is told as fewer or more.

    The expected total is unknown. Averaging over it would bias a pool of many small sites, so the
    slope is then moved as little as makes its mean zero whatever that total: the efficient score.
    """
    top = _largest_tabled(minimum) * 1.5 + 30
    totals = np.r_[np.geomspace(0.1, 9, 20)[:-1], np.arange(3, math.sqrt(top), 0.4) ** 2]
    prior = np.gradient(np.log(totals))
    prior /= prior.sum()
    counts = np.arange(int(top + 6 * math.sqrt(top)))
    channel = csr_array(_channel(counts, minimum))

    def chances(means: Floats) -> tuple[Floats, Floats]:
        """Of each thing told, by total; and the same, times the count."""
        logs = xlogy(counts, means[:, None]) - means[:, None] - gammaln(counts + 1)
        poisson = np.exp(np.maximum(logs, -200))  # products near underflow are very slow
        return poisson @ channel, (poisson * counts) @ channel

    def joint(exposed: Floats, unexposed: Floats) -> Floats:
        """Of all that is told where a count is small. Otherwise the exact slope is released."""
        both = exposed[:, :, None] * unexposed[:, None, :2]
        mirrored = exposed[:, None, :2] * unexposed[:, 2:, None]
        return np.concatenate([both, mirrored], axis=1).reshape(len(totals), -1)

    scores = []
    for share, rest in zip(expit(_LOG_ODDS), expit(-_LOG_ODDS), strict=True):
        (f, f_count), (g, g_count) = chances(totals * share), chances(totals * rest)
        chance, pull = joint(f, g), rest * joint(f_count, g) - share * joint(f, g_count)
        overall = prior @ chance
        averaged, relative = prior @ pull / overall, chance / overall
        drift = chance @ averaged - pull.sum(axis=1)
        moves = np.linalg.solve(relative @ chance.T + np.diag(_RIDGE / prior), -drift)
        scores.append((averaged + moves @ relative).reshape(-1, 2)[: channel.shape[1]])
    return np.array(scores)


def _channel(counts: Integers, minimum: int) -> Floats:
    """For each count, the chance of each thing that can be told of it."""
    small, more = (counts < minimum)[:, None], chance_of_more(counts)
    up_to = ndtr((counts[minimum:] + 0.5 - counts[:, None]) / NOISE_SD)
    noisy = np.diff(up_to, prepend=0).round(30)
    return np.hstack([small * np.c_[1 - more, more], ~small * noisy])
