"""Does calibration keep its promise with few controls? A simulation from event counts.

Prints a table of each scenario, and exits with 1 if the default misses a target.
"""

import argparse
import itertools
import sys
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import expit, xlogy

from ohdsi_lite.core import LikelihoodProfile
from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.stats.calibration import fit_calibration, leave_family_out
from ohdsi_lite.stats.profile import GRID

RATIOS = np.array([1, 1.5, 2, 4])
EFFECTS = np.log(RATIOS)
MEAN_BIAS = 0.2
# In the comparator arm; log-uniform. With "rare", only the controls are: questions have "small".
EXPECTED_EVENTS = {"large": (100, 2000), "small": (5, 100), "rare": (1, 10)}
MIN_EVENTS_TO_INJECT = 25
QUESTIONS_PER_EFFECT = 5

MAX_TYPE_1, MIN_COVERAGE, MAX_WIDTH_AT_100 = 0.065, 0.935, 1.15
RATES = {
    "type_1": "Type 1",
    "coverage": "Coverage",
    "worst_coverage": "At the worst ratio",
    "power": "Power at 2",
}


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


def draw_expected_events(counts, rng, size):
    return np.exp(rng.uniform(*np.log(EXPECTED_EVENTS[counts]), (size, 1)))


def profiles_of(target, comparator):
    """The binomial likelihood of how each outcome's events are split; none without events."""
    events, share = np.where(target + comparator > 0, target + comparator, np.nan), expit(GRID)
    peak = xlogy(target, target / events) + xlogy(comparator, comparator / events)
    values = target * np.log(share) + comparator * np.log1p(-share) - peak
    return LikelihoodProfile(GRID, values, target - events * share)


def estimate(target, comparator):
    """The log rate ratio and its standard error, for arms of equal person-time."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.log(target / comparator).ravel(), np.sqrt(1 / target + 1 / comparator).ravel()


def draw_controls(cell, rng):
    """Positive controls keep their parent's events, and get more in the target arm."""
    expected = draw_expected_events(cell.counts, rng, cell.negatives)
    bias = cell.draw_bias(rng, cell.negatives)
    if cell.twist == "one real effect":
        bias[0] += np.log(3)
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
    if cell.twist == "unknown families":
        columns["family"] = np.full(len(se), np.nan)
    frame = pd.DataFrame({name: column[kept] for name, column in columns.items()})
    counts = (target + injected).reshape(-1, 1)[kept], comparator[family[kept]]
    return frame, profiles_of(*counts)


def draw_questions(cell, rng):
    """Outcomes with a real effect, and with the same kind of bias as the controls."""
    counts = "small" if cell.counts == "rare" else cell.counts
    expected = draw_expected_events(counts, rng, QUESTIONS_PER_EFFECT)
    bias = cell.draw_bias(rng, QUESTIONS_PER_EFFECT)
    target = rng.poisson(expected * RATIOS * np.exp(bias))
    return estimate(target, rng.poisson(expected, target.shape))


def run_cell(cell, studies, rng):
    """A row of figures for each way to calibrate, all on the same studies."""
    results, nulls = defaultdict(list), defaultdict(list)
    while len(results["ml"]) < studies:
        (controls, profiles), questions = draw_controls(cell, rng), draw_questions(cell, rng)
        ways = {"default": {"profiles": profiles}, "ml": {"method": "ml"}}
        if cell.counts != "large" and cell.twist == "none":
            ways["no profiles"] = {}
        try:
            fits = {way: fit_calibration(controls, **options) for way, options in ways.items()}
        except NotEstimableError:
            continue
        for way, fit in fits.items():
            results[way].append(fit.apply(*questions).to_numpy())
            nulls[way].append((fit.null.mean, fit.null.sd))
    figures = pd.DataFrame({w: summarise(np.concatenate(rows)) for w, rows in results.items()}).T
    figures[["null_mean", "null_sd"]] = [np.mean(nulls[way], axis=0) for way in figures.index]
    return figures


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


def print_row(*fields):
    print("|", " | ".join(map(str, fields)), "|", flush=True)


def print_header(*names):
    print()
    print_row(*names)
    print("|" + "|".join("---" if name in ("Twist", "Counts") else "--:" for name in names) + "|")


def pairs(first, second, names, scale=100, decimals=1):
    return [f"{scale * first[n]:.{decimals}f} ({scale * second[n]:.{decimals}f})" for n in names]


def run_table(cells, studies, rng):
    """The default beside `ml`."""
    print_header("Twist", "Counts", "Bias SD", "Negatives", *RATES.values(), "Width")
    results = {}
    for cell in cells:
        results[cell] = figures = run_cell(cell, studies, rng)
        default, ml = figures.loc["default"], figures.loc["ml"]
        keys = cell.twist, cell.counts, cell.bias_sd, cell.negatives
        print_row(*keys, *pairs(default, ml, RATES), f"{default.width / ml.width:.2f}")
    return results


def print_profiles(results):
    """The default beside itself without the controls' likelihood profiles."""
    rates = {name: RATES[name] for name in ("type_1", "worst_coverage", "power")}
    print_header("Counts", "Bias SD", "Negatives", "Null mean", "Null SD", *rates.values(), "Width")
    for cell, figures in results.items():
        if "no profiles" in figures.index:
            both = figures.loc["default"], figures.loc["no profiles"]
            widths = [f"{each.width / figures.width['ml']:.2f}" for each in both]
            null = pairs(*both, ["null_mean", "null_sd"], 1, 3)
            keys = cell.counts, cell.bias_sd, cell.negatives
            print_row(*keys, *null, *pairs(*both, rates), "{} ({})".format(*widths))


def misses_a_target(cell, figures):
    ours = figures.drop("ml")
    too_wide = cell.negatives == 100 and ours.width.max() > MAX_WIDTH_AT_100 * figures.width["ml"]
    return ours.type_1.max() > MAX_TYPE_1 or ours.worst_coverage.min() < MIN_COVERAGE or too_wide


def print_flags(cells, studies, rng):
    """The share of studies in which each flag is raised."""
    print_header("Twist", "Counts", "Bias SD", "Negatives", "Outlier", "Not normal")
    for cell in cells:
        raised = []
        while len(raised) < studies:
            controls, profiles = draw_controls(cell, rng)
            with suppress(NotEstimableError):
                checks = fit_calibration(controls, profiles=profiles).checks
                raised.append((bool(checks.outliers), checks.not_normal))
        shares = (f"{100 * share:.1f}" for share in np.mean(raised, axis=0))
        print_row(cell.twist, cell.counts, cell.bias_sd, cell.negatives, *shares)


def print_timings(rng):
    controls, _ = draw_controls(Cell("large", 0.3, 100), rng)
    print()
    for method in ("integrated", "ml"):
        start = time.process_time()
        leave_family_out(controls, method=method)
        seconds = time.process_time() - start
        print(f"leave_family_out, {len(controls)} controls, {method}: {seconds:.2f} CPU s")


def cells_of(counts, sds, negatives, twist="none"):
    return [Cell(*values, twist) for values in itertools.product(counts, sds, negatives)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=2000, help="in each cell; half for flags")
    studies, rng = parser.parse_args().studies, np.random.default_rng(0)
    usual, few_and_many = ("large", "small"), (10, 100)
    held = run_table(cells_of(usual, (0, 0.1, 0.3), (10, 20, 50, 100)), studies, rng)
    twists = {"skewed bias": 0.3, "drifting bias": 0.1, "free injection": 0.1}
    twisted = [
        c for twist, sd in twists.items() for c in cells_of(usual, [sd], few_and_many, twist)
    ]
    twisted += cells_of(["large"], [0.3], few_and_many, "unknown families")
    shown = run_table(twisted + cells_of(["rare"], [0.3], (20, 100)), studies, rng)
    print_profiles(held | shown)
    flagged = cells_of(["large"], (0, 0.3), few_and_many)
    flagged += cells_of(["small", "rare"], [0.3], few_and_many)
    flagged += cells_of(["large"], [0.1], few_and_many, "one real effect")
    flagged += cells_of(["large"], [0.3], few_and_many, "skewed bias")
    print_flags(flagged, studies // 2, rng)
    print_timings(rng)
    print(f"In all: {time.process_time():.0f} CPU s")
    if missed := [cell for cell, figures in held.items() if misses_a_target(cell, figures)]:
        sys.exit(f"Targets missed in {missed}")


if __name__ == "__main__":
    main()
