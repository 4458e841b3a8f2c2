"""Whether sites agree: yes, no or cannot tell."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import chdtrc

from ohdsi_lite.core import Z_95, Floats
from ohdsi_lite.report.formats import p_value, percent, ratio

HIGH_I2 = 0.5  # Above it, sites are never said to agree.
ALIKE = 2.0  # the factor within which a site's ratio must be shown to lie of the others'
ANSWERS = ("No", "Cannot tell", "Yes")  # the worst first

# By site, a log ratio and its standard error.
Sites = Mapping[str, tuple[float, float]]


@dataclass(frozen=True)
class Agreement:
    answer: Literal["Yes", "No", "Cannot tell"]
    reason: str

    @property
    def sentence(self) -> str:
        return f"Do the sites agree? {self.answer}. {self.reason}"


def heterogeneity_p(i2: float, pooled: int) -> float:
    """Of Cochran's Q, which I squared gives back wherever Q is above its expected value."""
    return float(chdtrc(pooled - 1, (pooled - 1) / max(1 - i2, 1e-300))) if pooled > 1 else math.nan


def differ(i2: float, pooled: int) -> bool:
    return heterogeneity_p(i2, pooled) < 0.05


def agreement(
    sites: Sites, i2: float, pooled: int, ratios: str = "ratios", factor: float = ALIKE
) -> Agreement:
    """`i2` is of the `pooled` sites, of which `sites` has those with an estimate of their own.

    A test that finds no difference is no yes: most sites must also be shown to be near the rest.
    """
    if pooled < 2:
        return Agreement("Cannot tell", "It takes two sites, and the pool has fewer.")
    if math.isnan(i2):
        return Agreement("Cannot tell", "The sites have too few events to be compared.")
    sites = {name: each for name, each in sites.items() if math.isfinite(sum(each)) and each[1] > 0}
    (gaps, errors), one_side = _from_the_rest(sites), _one_side(sites, pooled)
    if differ(i2, pooled):
        p = p_value(heterogeneity_p(i2, pooled))
        said = f"They differ by more than chance allows (I² {percent(i2)}, p {p})."
        if len(sites) > 1:
            ordered = sorted(sites, key=sites.__getitem__)
            ends = (f"{ratio(math.exp(sites[n][0]))} at {n}" for n in (ordered[0], ordered[-1]))
            said += f" Their {ratios} run from {' to '.join(ends)}."
        return Agreement("No", said + one_side)
    near = np.count_nonzero(np.abs(gaps) + Z_95 * errors < math.log(factor))
    chance = f"Chance could explain the differences between their {ratios} (I² {percent(i2)})"
    if i2 > HIGH_I2:
        return Agreement("Cannot tell", f"{chance}, but so could a real difference.{one_side}")
    if 2 * near > pooled:
        who = "each is" if near == pooled else f"{near} of {pooled} are"
        said = f"{chance}, and {who} shown to be within a factor of {factor:.3g} of the rest."
        return Agreement("Yes", said)
    said = f"but the intervals are too wide to rule out a factor of {factor:.3g} between sites."
    return Agreement("Cannot tell", f"{chance}, {said}{one_side}")


def _one_side(sites: Sites, pooled: int) -> str:
    sides = {np.sign(log_rr) * (abs(log_rr) > Z_95 * se) for log_rr, se in sites.values()}
    if len(sites) < pooled or len(sides) > 1 or 0 in sides:
        return ""
    return f" Each site's interval lies {'above' if 1 in sides else 'below'} 1."


def _from_the_rest(sites: Sites) -> tuple[Floats, Floats]:
    """Each site's log ratio less the weighted mean of the others', and the standard error."""
    if len(sites) < 2:
        return np.empty(0), np.empty(0)
    log_rr, se = np.array(list(sites.values())).T
    weights = (1 - np.eye(len(sites))) / se**2
    total = weights.sum(axis=1)
    return log_rr - weights @ log_rr / total, np.sqrt(se**2 + 1 / total)
