"""Time the cross-validated L1 models on a synthetic matrix shaped like a study's covariates.

python benchmarks/lasso.py [--rows N] [--columns P] [--per-row M]
"""

import argparse
import resource
import time

import numpy as np
from scipy.sparse import csc_array
from scipy.special import expit

from ohdsi_lite.core import Floats
from ohdsi_lite.stats.lasso import Design, LassoFit, cross_validate

EVENTS = (100, 150, 200, 300, 500, 1000, 3000)


def covariates(rng: np.random.Generator, rows: int, columns: int, per_row: int) -> csc_array:
    """A long tail of rare codes, each third one also seen in a shorter window; and three scores."""
    prevalence = (np.arange(columns) + 5.0) ** -0.75
    prevalence *= per_row / prevalence.sum()
    members: list[np.ndarray] = []
    for column in range(columns):
        if column < 3:
            count = rows
        elif column % 3 == 2:
            members.append(members[-1][rng.random(len(members[-1])) < 0.8])
            continue
        else:
            count = int(rows * min(prevalence[column], 0.6))
        members.append(np.sort(rng.choice(rows, count, replace=False)).astype(np.int32))
    starts = np.cumsum([0, *map(len, members)], dtype=np.int32)
    values = np.ones(starts[-1], np.float32)
    values[: 3 * rows] = rng.binomial(8, 0.2, 3 * rows) / 8
    return csc_array((values, np.concatenate(members), starts), shape=(rows, columns))


def signal(rng: np.random.Generator, design: Design, causes: int, spread: float) -> Floats:
    """A linear predictor of the given spread, from columns among the commoner third."""
    coefficients = np.zeros(design.n_columns)
    pool = design.n_columns // 3
    coefficients[rng.choice(pool, min(causes, pool), replace=False)] = rng.normal(
        size=min(causes, pool)
    )
    predictor = design.times(coefficients)
    return spread * (predictor - predictor.mean()) / predictor.std()


def report(name: str, started: float, model: LassoFit) -> float:
    seconds = time.process_time() - started
    print(
        f"{name:<24}{seconds:6.2f} CPU s   penalty {model.penalty:5.1f} of "
        f"{len(model.penalties):2} tried   {np.count_nonzero(model.coefficients):4} non-zero"
    )
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=77_764)
    parser.add_argument("--columns", type=int, default=6_419)
    parser.add_argument("--per-row", type=int, default=49)
    size = parser.parse_args()
    rng = np.random.default_rng(1)
    matrix = covariates(rng, size.rows, size.columns, size.per_row)
    print(f"{size.rows:,} rows, {size.columns:,} columns, {matrix.nnz:,} entries")

    started = time.process_time()
    tiny = matrix[:50, :10]
    cross_validate(Design(tiny), np.arange(50) % 2, family="logistic", seed=1)
    print(f"{'Compiling or loading':<24}{time.process_time() - started:6.2f} CPU s")

    started = time.process_time()
    design = Design(matrix)
    print(f"{'Design':<24}{time.process_time() - started:6.2f} CPU s")

    treated = rng.random(size.rows) < expit(0.2 + signal(rng, design, 500, 0.75))
    started = time.process_time()
    report("Logistic", started, cross_validate(design, treated, family="logistic", seed=1))

    days = 1 + rng.exponential(300, size.rows)
    seconds = []
    for events in EVENTS:
        expected = days * np.exp(signal(rng, design, 30, 0.5))
        y = rng.poisson(expected * events / expected[treated].sum())
        started = time.process_time()
        model = cross_validate(
            design, y, family="poisson", seed=1, offset=np.log(days), included=treated
        )
        seconds.append(report(f"Poisson, {y[treated].sum()} events", started, model))
    print(f"{'Poisson, mean':<24}{np.mean(seconds):6.2f} CPU s")
    print(f"Peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB")


if __name__ == "__main__":
    main()
