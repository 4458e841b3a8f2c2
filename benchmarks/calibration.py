"""Does calibration keep its promise with few controls? A simulation from event counts.

Prints the tables of docs/calibration.md, and exits with 1 if the default misses a target.
"""

import argparse
import itertools
import sys
import time
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ohdsi_lite.stats.calibration import fit_calibration, leave_family_out

METHODS = ("integrated", "ml")
RATIOS = np.array([1, 1.5, 2, 4])
EFFECTS = np.log(RATIOS)
MEAN_BIAS = 0.2
EXPECTED_EVENTS = {"large": (100, 2000), "small": (5, 100)}  # in the comparator arm; log-uniform
MIN_EVENTS_TO_INJECT = 25
QUESTIONS_PER_EFFECT = 5

MAX_TYPE_1, MIN_COVERAGE, MAX_WIDTH_AT_100 = 0.065, 0.935, 1.15


@dataclass(frozen=True)
class Cell:
    counts: str
    bias_sd: float
    negatives: int
    twist: str = "none"

    def draw_bias(self, rng, size):
        """The bias of `size` outcomes, with a column for each true effect."""
        skewed = self.twist == "skewed bias"
        standard = rng.exponential(size=(size, 1)) - 1 if skewed else rng.normal(size=(size, 1))
        drift = rng.normal(-0.1, 0.15, (size, 1)) if self.twist == "drifting bias" else 0
        return MEAN_BIAS + self.bias_sd * standard + drift * EFFECTS

    def draw_expected_events(self, rng, size):
        return np.exp(rng.uniform(*np.log(EXPECTED_EVENTS[self.counts]), (size, 1)))


def estimate(target, comparator):
    """The log rate ratio and its standard error, for arms of equal person-time."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.log(target / comparator).ravel(), np.sqrt(1 / target + 1 / comparator).ravel()


def draw_controls(cell, rng):
    """Positive controls keep their parent's events, and get more in the target arm."""
    expected = cell.draw_expected_events(rng, cell.negatives)
    bias = cell.draw_bias(rng, cell.negatives)
    comparator, target = rng.poisson(expected), rng.poisson(expected * np.exp(bias[:, :1]))
    extra = np.maximum(RATIOS * np.exp(bias - bias[:, :1]) - 1, 0)
    if cell.twist == "free injection":
        injected = rng.poisson(expected * np.exp(bias[:, :1]) * extra)
    else:  # synthesis aims at a multiple of the observed count
        injected = np.round(target * extra)
    log_rr, se = estimate(target + injected, comparator)
    family, effect = np.repeat(np.arange(cell.negatives), len(RATIOS)), np.resize(EFFECTS, len(se))
    kept = (effect == 0) | (target[family, 0] > MIN_EVENTS_TO_INJECT)
    columns = {"log_rr": log_rr, "se_log_rr": se, "true_log_rr": effect, "family": family}
    return pd.DataFrame({name: column[kept] for name, column in columns.items()})


def draw_questions(cell, rng):
    """Outcomes with a real effect, and with the same kind of bias as the controls."""
    expected = cell.draw_expected_events(rng, QUESTIONS_PER_EFFECT)
    bias = cell.draw_bias(rng, QUESTIONS_PER_EFFECT)
    target = rng.poisson(expected * RATIOS * np.exp(bias))
    return estimate(target, rng.poisson(expected, target.shape))


def run_cell(cell, studies, rng):
    """A row of figures for each method, both on the same studies."""
    results = {method: [] for method in METHODS}
    for _ in range(studies):
        controls, questions = draw_controls(cell, rng), draw_questions(cell, rng)
        for method, rows in results.items():
            rows.append(fit_calibration(controls, method=method).apply(*questions).to_numpy())
    return pd.DataFrame({m: summarise(np.concatenate(rows)) for m, rows in results.items()}).T


def summarise(rows):
    truth = np.resize(EFFECTS, len(rows))
    estimable = ~np.isnan(rows[:, 0])
    (_, _, lower, upper, p), truth = rows[estimable].T, truth[estimable]
    covered = (lower < truth) & (truth < upper)
    return {
        "type_1": np.mean(p[truth == 0] < 0.05),
        "coverage": covered.mean(),
        "worst_coverage": min(covered[truth == effect].mean() for effect in EFFECTS),
        "power": np.mean(p[truth == EFFECTS[2]] < 0.05),
        "width": np.median(upper - lower),
    }


def print_table(cells, studies, rng):
    """Returns the cells in which the default misses a target."""
    print(
        "\n| Twist | Counts | Bias SD | Negatives | Type 1 | Coverage | At the worst ratio "
        "| Power at 2 | Width |\n|---|---|--:|--:|--:|--:|--:|--:|--:|"
    )
    missed = []
    for cell in cells:
        figures = run_cell(cell, studies, rng)
        default, ml = figures.loc["integrated"], figures.loc["ml"]
        pairs = [f"{100 * default[k]:.1f} ({100 * ml[k]:.1f})" for k in figures.columns[:-1]]
        width = default.width / ml.width
        fields = [cell.twist, cell.counts, cell.bias_sd, cell.negatives, *pairs, f"{width:.2f}"]
        print("|", " | ".join(map(str, fields)), "|", flush=True)
        too_wide = cell.negatives == 100 and width > MAX_WIDTH_AT_100
        if default.type_1 > MAX_TYPE_1 or default.worst_coverage < MIN_COVERAGE or too_wide:
            missed.append(cell)
    return missed


def print_timings(rng):
    controls = draw_controls(Cell("large", 0.3, 100), rng)
    print()
    for method in METHODS:
        start = time.process_time()
        leave_family_out(controls, method=method)
        seconds = time.process_time() - start
        print(f"leave_family_out, {len(controls)} controls, {method}: {seconds:.2f} CPU s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=2000, help="in each cell")
    studies, rng = parser.parse_args().studies, np.random.default_rng(0)
    grid = itertools.product(EXPECTED_EVENTS, (0, 0.1, 0.3), (10, 20, 50, 100))
    missed = print_table([Cell(*values) for values in grid], studies, rng)
    twists = [("skewed bias", 0.3), ("drifting bias", 0.1), ("free injection", 0.1)]
    twisted = [
        Cell(counts, sd, negatives, twist)
        for (twist, sd), counts, negatives in itertools.product(twists, EXPECTED_EVENTS, (10, 100))
    ]
    print_table(twisted, studies, rng)  # shown, but not held to the targets
    print_timings(rng)
    print(f"In all: {time.process_time():.0f} CPU s")
    if missed:
        sys.exit(f"Targets missed in {missed}")


if __name__ == "__main__":
    main()
