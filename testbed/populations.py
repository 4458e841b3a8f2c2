"""Two simulated populations whose true Brier score and AUC are known."""

import numpy as np
import pandas as pd
from scipy.special import expit

from ohdsi_lite.prediction.transport.stats.sample import PersonRows

# By quadrature.
TARGET_BRIER, TARGET_AUC = 0.1895, 0.7914
HORIZON = 5


def population(rng, size, x1=0.0, x2=0.0, x3=0.3):
    x = pd.DataFrame(
        {
            "x1": rng.normal(x1, 1, size),
            "x2": rng.normal(x2, 1, size),
            "x3": rng.binomial(1, x3, size),
        }
    )
    truth = expit(-1.6 + 0.9 * x.x1 + 0.5 * x.x2 + 0.6 * x.x3 + 0.3 * x.x1**2)
    risk = expit(-1.3 + 0.8 * x.x1 + 0.6 * x.x2 + 0.3 * x.x3)
    return x.assign(risk=risk, outcome=rng.binomial(1, truth))


def followed(rng, size, shift=0.0, *, stepped=False, deaths=False):
    """People followed in time. The higher x1, the sooner they have the event, die or are lost."""
    x1, x2 = rng.normal(shift, 1, size), rng.binomial(1, 0.3 + shift / 2, size)
    hazard = 0.06 * np.exp(0.8 * x1 + 0.5 * x2)
    either = hazard + deaths * 0.08 * np.exp(0.5 * x1)
    ends = rng.exponential(1 / either)
    lost = rng.exponential(
        1 / (np.where(x1 > 0, 0.25, 0.02) if stepped else 0.08 * np.exp(0.7 * x1))
    )
    cause = np.where(rng.random(size) < hazard / either, 1, 2)
    return pd.DataFrame(
        {
            "x1": x1,
            "x2": x2,
            "risk": expit(-1.2 + 0.9 * x1 + 0.3 * x2),
            "time": np.minimum(ends, lost),
            "event": cause * (ends <= lost),
            "true_risk": -np.expm1(-HORIZON * either) * hazard / either,
        }
    )


def pair(source_size=600, target_size=400, seed=0):
    rng = np.random.default_rng(seed)
    source = population(rng, source_size)
    return source, population(rng, target_size, 0.7, -0.3, 0.55).drop(columns="outcome")


def sample(frame, binary=(), outcome=None):
    columns = {name: frame[name].to_numpy(float) for name in frame if name != outcome}
    happened = frame[outcome].to_numpy(float) if outcome else np.full(len(frame), np.nan)
    return PersonRows(columns, dict.fromkeys(binary, ("0", "1")), np.ones(len(frame)), happened)
