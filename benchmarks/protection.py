"""How often the default pool of protected likelihoods holds the truth, and what protection costs.

Run from the project's root: python -m benchmarks.protection [networks in a cell]
"""

import itertools
import math
import sys
from functools import cache

import numpy as np
from scipy.special import expit, log_expit

from ohdsi_lite.stats.meta import Curve, Evidence, pool
from ohdsi_lite.stats.profile import maximise
from ohdsi_lite.stats.protection import Binomial, released_estimate, told

MINIMUM, TRUE_RR = 5, 2.0
LEAST_COVERAGE, MOST_BIAS, MOST_WIDTH, MOST_FALSE_HARM = 0.93, 0.1, 1.15, 0.04
EVENTS = ((0.5, 0.5), (0.5, 3), (2, 10), (10, 30))


def evidence(estimate):
    curve = estimate.profile and Curve.through(*vars(estimate.profile).values())
    return Evidence(estimate.log_rr, estimate.se_log_rr, curve)


@cache
def exact(a, b, offset):
    def likelihood(log_rr):
        x = log_rr + offset
        return a * log_expit(x) + b * log_expit(-x), a * expit(-x) - b * expit(x)

    return evidence(maximise(likelihood))


@cache
def released(a, b, offset):
    return evidence(released_estimate(Binomial(a, b, offset), MINIMUM))


def protected(a, b, offset, rng):
    if min(a, b) >= MINIMUM:
        return exact(a, b, offset)
    blurred = Binomial(a, b, offset).blurred(MINIMUM, rng.random()).offset
    return released(*(told(count, MINIMUM, rng.random()) for count in (a, b)), blurred)


def networks(rng, runs, sites, arms, tau, events, rr):
    """`events` are those that the comparator expects, and `arms` the target's size against it."""
    expected = rng.uniform(*events, (runs, sites))
    ratios = rr * np.exp(rng.normal(0, tau, expected.shape))
    counts = np.stack([rng.poisson(expected * arms * ratios), rng.poisson(expected)], axis=-1)
    return [[(a, b, math.log(arms)) for a, b in network] for network in counts.tolist()]


def figures(pools):
    """A one-sided answer counts as an infinite error on its open side, and no answer as none."""
    rows = np.array([(each.log_rr, *each.interval) for each in pools])
    lower, upper = np.nan_to_num(rows[:, 1], nan=-np.inf), np.nan_to_num(rows[:, 2], nan=np.inf)
    lower, upper = np.maximum(lower, -1e3), np.minimum(upper, 1e3)
    return np.where(np.isnan(rows[:, 0]), lower + upper, rows[:, 0]), lower, upper


def protection(runs):
    holds, truth = True, math.log(TRUE_RR)
    print("| Events | Sites | Arms | Tau | Coverage | Median bias | Power | Width against exact |")
    cells = itertools.product(EVENTS, (3, 8, 20), (1, 0.25, 3), (0, 0.2))
    for seed, (events, sites, arms, tau) in enumerate(cells):
        rng = np.random.default_rng(seed)
        enough, width = sites * np.mean(events) * min(1, arms * TRUE_RR) >= 10, math.nan
        # The median of so wide an estimate needs more networks.
        drawn = networks(
            rng, runs * (2 if enough and events[0] < 1 else 1), sites, arms, tau, events, TRUE_RR
        )
        centre, lower, upper = figures(pool([protected(*s, rng) for s in n]) for n in drawn)
        coverage, bias = np.mean((lower < truth) & (truth < upper)), np.median(centre) - truth
        if events == (2, 10):
            _, low, high = figures(pool([exact(*s) for s in n]) for n in drawn)
            width = np.median((upper - lower) / (high - low))
        met = coverage >= LEAST_COVERAGE and not (enough and abs(bias) >= MOST_BIAS)
        holds &= (met := met and not width > MOST_WIDTH)
        print(
            f"| {events} | {sites} | {arms} | {tau} | {coverage:.1%} | "
            f"{f'{bias:.2f}' if enough else ''} | {np.mean(lower > 0):.0%} | {width:.2f} |",
            "" if met else "not met",
            flush=True,
        )
    return holds


def few_sites(runs):
    """Where an arm has few events every method pools the likelihoods, so dl is not run there."""
    holds = True
    print("| Events | Sites | Coverage | False harm | Power | Coverage of dl | Power of dl-hk |")
    for seed, (events, sites) in enumerate(itertools.product((10, 40, 200, 2000), (2, 3, 5, 10))):
        rng = np.random.default_rng(seed)
        null, harm = (
            [
                [protected(*site, rng) for site in network]
                for network in networks(rng, runs, sites, 1, 0.2, (events / 2,) * 2, rr)
            ]
            for rr in (1, TRUE_RR)
        )
        shares = [*sides(null, "bayesian"), sides(harm, "bayesian")[1]]
        if events >= 200:
            shares += [sides(null, "dl")[0], sides(harm, "dl-hk")[1]]
        print(f"| {events} | {sites} |", *(f"{share:.1%} |" for share in shares), flush=True)
        holds &= shares[0] >= LEAST_COVERAGE and shares[1] <= MOST_FALSE_HARM
    return holds


def sides(drawn, method):
    """The shares of intervals that hold 1, and that lie above it."""
    _, lower, upper = figures(pool(network, method) for network in drawn)
    return np.mean((lower < 0) & (upper > 0)), np.mean(lower > 0)


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 1000
    sys.exit(not all([protection(count), few_sites(count)]))
