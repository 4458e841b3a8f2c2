"""What every way of pooling gives."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, get_args

from ohdsi_lite.errors import InputError
from ohdsi_lite.stats.meta.heterogeneity import UNKNOWN, Heterogeneity, Span

if TYPE_CHECKING:
    from ohdsi_lite.stats.meta.bayesian import Posterior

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
    heterogeneity: Heterogeneity = Heterogeneity()  # noqa: RUF009  (it is frozen)
    prediction: Span = UNKNOWN  # of the true effect at a further site
    weights: tuple[float, ...] = ()  # shares, where the estimate is a weighted mean
    posterior: "Posterior | None" = None
    reason: str | None = None

    @property
    def bounded(self) -> bool:
        return any(map(math.isfinite, self.interval))


def check_method(method: str) -> None:
    if method not in get_args(Method):
        raise InputError(f"There is no method {method!r}. Give {', '.join(get_args(Method))}.")
