"""Does calibration hold with related controls, few controls, few events and heavy tails?

Prints a table of each scenario, and exits with 1 if a cell misses a target.
"""

import argparse
import sys
import time
from collections import Counter
from contextlib import suppress
from functools import cache
from itertools import product

import numpy as np
import pandas as pd
from calibration import draw_expected_events, estimate, print_header, print_row, profiles_of

from ohdsi_lite.calibration.error_model import ease_diagnostic
from ohdsi_lite.core import Check
from ohdsi_lite.designs.settings import DiagnosticThresholds
from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.results.rows import empty_arms, estimate_columns
from ohdsi_lite.stats.calibration import Null, fit_calibration
from ohdsi_lite.stats.ratios import Discordant

MIN_COVERAGE, MAX_FALSE_HARM = 0.93, 0.04
MEAN_BIAS, REPEATS = 0.1, 3
# Controls, their clusters, the share of the bias's variance that is the cluster's, and its SD.
CONTROLS = [
    *((50, 50, 0, 0.2), (50, 10, 0.8, 0.2), (50, 5, 0.8, 0.2), (50, 3, 0.8, 0.2)),
    *((50, 5, 0, 0.2), (10, 10, 0, 0.2), (5, 5, 0, 0.2), (50, 5, 0.8, 0.3), (10, 10, 0, 0.4)),
]
# The events expected in target and comparator: with no effect, and with one.
EVENTS = {
    **{f"{n} events": [(n / 2, n / 2), (2 * n / 3, n / 3)] for n in (10, 40, 200)},
    "Empty arm": [(2, 2), (24, 2)],
}
EXPECTED = np.array(list(EVENTS.values()))[..., None].repeat(REPEATS, axis=-1)
TRUTH = np.log(EXPECTED[:, :, 0] / EXPECTED[:, :, 1])


def draw_fit(rng, count, clusters, shared, sd):
    cluster = np.arange(count) % clusters
    common, own = rng.normal(size=clusters)[cluster], rng.normal(size=count)
    bias = MEAN_BIAS + sd * (np.sqrt(shared) * common + np.sqrt(1 - shared) * own)
    expected = draw_expected_events("small", rng, count) * 4
    counts = rng.poisson(expected * np.exp(bias[:, None])), rng.poisson(expected)
    log_rr, se = estimate(*counts)
    frame = {"log_rr": log_rr, "se_log_rr": se, "true_log_rr": 0.0, "family": None}
    return fit_calibration(
        pd.DataFrame(frame | {"cluster": cluster}), profiles=profiles_of(*counts)
    )


@cache
def row_of(target, comparator):
    """An estimate as a study stores it, with its empty arm if it has one."""
    row = estimate_columns(Discordant(target, comparator).odds_ratio())
    row |= {"target_outcomes": target, "comparator_outcomes": comparator}
    arm = None if target * comparator else empty_arms(pd.DataFrame([row])).get(0)
    return row["log_rr"], row["se_log_rr"], arm


def draw_limits(fit, rng, sd):
    target = rng.poisson(EXPECTED[:, :, 0] * np.exp(rng.normal(MEAN_BIAS, sd, TRUTH.shape)))
    counts = target.ravel().tolist(), rng.poisson(EXPECTED[:, :, 1]).ravel().tolist()
    log_rr, se, arms = zip(*map(row_of, *counts), strict=True)
    limits = fit.apply(log_rr, se).to_numpy(copy=True)[:, 2:4]
    for row, arm in enumerate(arms):
        if arm:
            found = fit.with_empty_arm(arm)
            limits[row] = found["cal_log_lb"], found["cal_log_ub"]
    return limits.T.reshape(2, *TRUTH.shape)


def run_cell(cell, studies, rng):
    """Draws until `studies` do not fail the check of systematic error, and scores those."""
    states, limits = Counter(), []
    while len(limits) < studies:
        with suppress(NotEstimableError):
            fit = draw_fit(rng, *cell)
            fails = fit.ease >= DiagnosticThresholds().max_ease  # spares the credible interval
            states[
                Check.FAIL
                if fails
                else ease_diagnostic(fit, DiagnosticThresholds().max_ease).status
            ] += 1
            if not fails:
                limits.append(draw_limits(fit, rng, cell[-1]))
    lower, upper = np.stack(limits, axis=1)
    answers = lower < upper  # not without any event
    covered, harm = (
        each.sum(axis=(0, 3)) / answers.sum(axis=(0, 3))
        for each in ((lower < TRUTH) & (upper > TRUTH), lower > 0)
    )
    figures = np.column_stack([covered.min(axis=1), harm])
    shares = (states[state] / states.total() for state in (Check.PASS, Check.INCONCLUSIVE))
    cells = (" / ".join(f"{100 * value:.1f}" for value in each) for each in figures)
    print_row(*cell, *(f"{100 * share:.0f}" for share in shares), *cells)
    if Null(MEAN_BIAS, cell[-1]).ease >= DiagnosticThresholds().max_ease:
        # Such a study opens only when its controls mislead, so no interval can cover given that.
        return figures[:, 1].max() * studies / states.total() <= MAX_FALSE_HARM
    return figures[:, 0].min() >= MIN_COVERAGE and figures[:, 1].max() <= MAX_FALSE_HARM


def print_tails(studies, rng):
    levels = (0.05, 0.01, 0.001)
    print_header("Bias", "Standard error", *(f"At {100 * level:g}%" for level in levels))
    for se, degrees in product((0.1, 0.4), (np.inf, 7, 4)):
        controls = pd.DataFrame({"se_log_rr": [se] * 50, "true_log_rr": 0.0, "family": None})
        p = {"integrated": [], "ml": []}
        for _ in range(studies):
            y = rng.normal(0.2 * rng.standard_t(min(degrees, 1e9), 150), se)
            for method, found in p.items():
                fit = fit_calibration(controls.assign(log_rr=y[:50]), method=method)
                found.extend(2 * fit.one_sided(y[50:], np.full(100, se)).to_numpy().min(axis=1))
        rates = ([100 * np.mean(np.less(each, level)) for each in p.values()] for level in levels)
        name = "normal" if np.isinf(degrees) else f"t, {degrees} degrees of freedom"
        print_row(name, se, *("{:.2f} ({:.2f})".format(*pair) for pair in rates))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=1000, help="that open, in each cell")
    studies, rng = parser.parse_args().studies, np.random.default_rng(0)
    print_header("Controls", "Clusters", "Shared", "Bias SD", "Pass", "Inconclusive", *EVENTS)
    missed = [cell for cell in CONTROLS if not run_cell(cell, studies, rng)]
    print_tails(studies, rng)
    print(f"\nIn all: {time.process_time():.0f} CPU s")
    if missed:
        sys.exit(f"Targets missed in {missed}")


if __name__ == "__main__":
    main()
