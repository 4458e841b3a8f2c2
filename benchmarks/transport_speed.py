"""CPU time and memory of `transport` as the populations grow."""

import resource
import time

import numpy as np
import pandas as pd
from scipy.special import expit

from ohdsi_lite import transport

COVARIATES = 8
# Rows in each population, and bootstrap samples.
RUNS = ((10_000, 0), (10_000, 500), (100_000, 0), (1_000_000, 0))


def population(rng: np.random.Generator, size: int, shift: float) -> pd.DataFrame:
    people = pd.DataFrame(rng.normal(shift, 1, (size, COVARIATES))).add_prefix("x")
    risk = expit(0.3 * people.sum(axis=1) - 1.5)
    return people.assign(risk=risk, outcome=rng.binomial(1, risk))


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    for size, bootstrap in RUNS:
        source, target = population(rng, size, 0), population(rng, size, 0.2)
        started = time.process_time()
        transport(source, target, bootstrap=bootstrap)
        seconds = time.process_time() - started
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
        print(f"{size:>9,} rows, {bootstrap:>3} resamples: {seconds:5.2f} CPU s, {peak:,.0f} MB")
