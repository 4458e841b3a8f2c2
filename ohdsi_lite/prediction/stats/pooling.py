"""Pooling a risk model's measures over sites, each on the scale where it is nearest to normal."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import expit, logit

from ohdsi_lite.core import Floats
from ohdsi_lite.stats.meta import Evidence, Method, pool

SCALES = {
    "harrell_c": "logit",
    "uno_c": "logit",
    "auc": "logit",
    "oe_ratio": "log",
    "calibration_slope": "own",
}
_BACK: dict[str, Callable[[Any], Any]] = {"logit": expit, "log": np.exp, "own": np.asarray}


def pool_measure(metric: str, estimate: Floats, se: Floats, method: Method) -> dict[str, Any]:
    """On the measure's own scale. The `se` of O/E is that of its logarithm."""
    scale = SCALES[metric]
    # A site whose measure is at the end of its range has no finite value, and takes no part.
    with np.errstate(divide="ignore", invalid="ignore"):
        if scale == "logit":
            estimate, se = logit(estimate), se / (estimate * (1 - estimate))
        elif scale == "log":
            estimate = np.log(estimate)
    pooled = pool([Evidence(*site) for site in zip(estimate, se, strict=True)], method)
    with np.errstate(over="ignore"):
        figures = _BACK[scale]([pooled.log_rr, *pooled.interval, *pooled.prediction]).tolist()
    names = ("estimate", "lb", "ub", "prediction_lb", "prediction_ub")
    spread = pooled.heterogeneity
    i2 = (spread.i2, *spread.i2_interval) if pooled.n_sites > 1 else (np.nan,) * 3
    return {
        "method": pooled.method,
        "n_sites": pooled.n_sites,
        **dict(zip(names, figures, strict=True)),
        **dict(zip(("i2", "i2_lb", "i2_ub"), i2, strict=True)),
    }
