"""Two simulated populations whose true Brier score and AUC are known."""

import numpy as np
import pandas as pd
from scipy.special import expit

from ohdsi_lite.stats.prediction.transport.sample import Sample

# By quadrature.
TARGET_BRIER, TARGET_AUC = 0.1895, 0.7914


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


def pair(source_size=600, target_size=400, seed=0):
    rng = np.random.default_rng(seed)
    source = population(rng, source_size)
    return source, population(rng, target_size, 0.7, -0.3, 0.55).drop(columns="outcome")


def sample(frame, binary=(), outcome=None):
    columns = {name: frame[name].to_numpy(float) for name in frame if name != outcome}
    happened = frame[outcome].to_numpy(float) if outcome else np.full(len(frame), np.nan)
    return Sample(columns, dict.fromkeys(binary, ("0", "1")), np.ones(len(frame)), happened)
