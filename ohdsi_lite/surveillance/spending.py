"""One look of a series, given those before it.

A look spends the chance of a first signal there, under the bias that is plausible by then. Its
boundary depends on nothing that comes later, so these chances add up to the overall alpha however
the null, the pace of events and the number of looks turn out. The plan only shares alpha out.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from ohdsi_lite.core import Flags, LikelihoodProfile
from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.stats.calibration import Calibration
from ohdsi_lite.store.tables import Record
from ohdsi_lite.surveillance.maxsprt import NO_BIAS, POISSON, BiasMixture, Schedule, llr
from ohdsi_lite.surveillance.settings import SignalRule

LEAST_ODDS, MOST_ODDS = 1e-3, 200.0  # of a case being exposed; below the first it is Poisson
LEAST_INFORMATION, LEAST_ALPHA = 1e-6, 1e-6


@dataclass(frozen=True)
class CaseCounts:
    """All that a series has seen by one look. `size` and `share` are as in `maxsprt`."""

    exposed: float
    size: float
    share: float
    llr: float

    @classmethod
    def of(cls, exposed: float, size: float, share: float = POISSON) -> Self:
        return cls(exposed, size, share, llr(float(exposed), float(size), share))

    @classmethod
    def of_profile(cls, profile: LikelihoodProfile, raised_by: float = 1.0) -> Self | None:
        """The counts whose likelihood has the slope, curvature and skew of this one at no effect.

        Binomial and Poisson counts are given back exactly. `raised_by` shifts the likelihood, as
        for an imputed positive control. None if it is level.
        """
        grid, null = profile.log_rr, -math.log(raised_by)
        at = int(np.clip(np.argmin(np.abs(grid - null)), 1, len(grid) - 2))
        left, slope, right = profile.slope[at - 1 : at + 2].tolist()
        if not min(left - slope, slope - right) > LEAST_INFORMATION:
            return None
        step, skew = math.exp(grid[at + 1] - grid[at]), (slope - right) / (left - slope)
        odds = min((step - skew) / max(skew * step - 1, 1e-9), MOST_ODDS)
        moved = math.exp(null - grid[at])
        if odds < LEAST_ODDS:
            expected = (slope - right) / (step - 1)
            exposed, size, share = slope + expected, expected * moved, POISSON
        else:
            cases = (slope - right) / (_share(odds * step) - _share(odds))
            size, share = float(max(round(cases), 1)), _share(odds * moved)
            exposed = min(max(slope + size * _share(odds), 0), size)
        if raised_by != 1:
            return cls.of(exposed, size, share)
        return cls(exposed, size, share, -float(profile.log_likelihood[at]) if slope > 0 else 0.0)

    @property
    def expected(self) -> float:
        return self.size * (self.share or 1.0)

    @property
    def information(self) -> float:
        return self.expected * (1 - self.share)

    def columns(self, look: int) -> Record:
        events = {"exposed_events": self.exposed, "expected_events": self.expected}
        return {"look": look, **events, "information": self.information, "llr": self.llr}


def _share(odds: float) -> float:
    return odds / (1 + odds)


def boundary(
    now: CaseCounts,
    past: Sequence[tuple[float, float]],
    alpha: float,
    place: tuple[int, int],
    rule: SignalRule,
    bias: BiasMixture = NO_BIAS,
) -> tuple[float, float]:
    """The critical value of look `place[0]` of `place[1]`, and how much of `alpha` it spends.

    `past` has the information and critical value of each earlier look. The value lies half an event
    below the count that signals: the same test for counts, and a fair one for other likelihoods.
    """
    if alpha < LEAST_ALPHA or now.information < LEAST_INFORMATION:
        return math.inf, 0.0
    (look, looks), past = place, [each for each in past if each[1] < math.inf]
    earlier = np.array([now.size * information / now.information for information, _ in past])
    earlier = np.minimum.accumulate(np.append(earlier, now.size)[::-1])[::-1]
    planned = now.size * max(looks / look, (rule.expected_events or 0) / now.expected)
    sizes = np.append(earlier, np.linspace(now.size, planned, looks - look + 1)[1:])
    schedule = Schedule(
        sizes.round() if now.share else sizes, now.share, bias, rule.minimum_events, rough=True
    )
    value, count, spent = schedule.next_look([value for _, value in past], alpha)
    if value == math.inf or (now.share and count > now.size):
        return math.inf, 0.0
    return llr(count - 0.5, float(now.size), now.share), spent


def take_look(
    now: CaseCounts | None,
    earlier: Sequence[Record],
    place: tuple[int, int],
    rule: SignalRule,
    bias: BiasMixture | None,
    charge: float = 1.0,
) -> Record:
    """A row of the table of looks. Without `bias`, the calibrated test waits and spends nothing.

    A test ends at its signal, and has no critical value afterwards. The look spends `charge` times
    the alpha that it would for growing counts.
    """
    tested = [each for each in earlier if each["llr"] >= 0]  # a blinded look's is NaN
    now = now or CaseCounts.of(0, 0)
    row = now.columns(place[0])
    for prefix, its_bias in (("", NO_BIAS), ("cal_", bias)):
        value, spent, signal = (
            prefix + name for name in ("critical_value", "alpha_spent", "signal")
        )
        last = tested[-1] if tested else {spent: 0.0, signal: False}
        row |= {value: math.nan, spent: last[spent], signal: bool(last[signal])}
        if its_bias and not row[signal]:
            past = [(each["information"], each[value]) for each in tested]
            left = (rule.alpha - row[spent]) / charge
            row[value], more = boundary(now, past, left, place, rule, its_bias)
            enough = now.exposed > rule.minimum_events - 0.5
            row |= {
                spent: row[spent] + charge * more,
                signal: bool(enough and now.llr > row[value]),
            }
    return row


def null_columns(fitted: Calibration | None) -> Record:
    if fitted is None:
        return {"null_mean": math.nan, "null_sd": math.nan, "n_negative": 0}
    null = fitted.null
    return {"null_mean": null.mean, "null_sd": null.sd, "n_negative": fitted.n_negative}


def bias_of(fitted: Calibration | None, relatives: Flags | None = None) -> BiasMixture | None:
    """A control is judged without its `relatives`: flags on the controls that were fitted on."""
    try:
        return BiasMixture(*fitted.bias(relatives)) if fitted else None
    except NotEstimableError:
        return None
