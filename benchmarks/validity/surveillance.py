"""False signals, power and time to detection over ten looks with biased controls.

    python -m benchmarks.validity.surveillance [SETS]

Each set of controls is new, and judges 25 series with no effect and 25 with a ratio of 2. Every
outcome has its own bias from N(0.2, 0.2). Standard errors are those between sets.
"""

import sys

import numpy as np

from ohdsi_lite.surveillance.counts import calibration_of
from ohdsi_lite.surveillance.maxsprt import NO_BIAS, BiasMixture, Schedule
from ohdsi_lite.surveillance.settings import SignalRule
from ohdsi_lite.surveillance.spending import CaseCounts, bias_of, boundary

MEAN, SD, SERIES, LOOKS = 0.2, 0.2, 25, 10
RULE = SignalRule(expected_events=50)
# The model's share, and what each look adds, where the plan is 1. A look that adds 0 is missed.
PLANS = {
    "binomial, as planned": (0.5, [1] * 10),
    "Poisson, late and 2.5 times the events": (0.0, [0.4, 0, 0, 3, 2, 0, 5.6, 4, 0, 10]),
}


def counts(rng, added, share, ratio):
    """Cumulative, with a row for each series."""
    odds = ratio * np.exp(rng.normal(MEAN, SD, (len(added), 1)))
    drawn = rng.binomial(added, odds / (1 + odds)) if share else rng.poisson(added * odds)
    return drawn.cumsum(axis=1)


def signal_counts(sizes, share, looks, biases):
    """The least count that signals at each look. It does not depend on a series' own counts."""
    past, spent, least = [], 0.0, np.full(LOOKS, np.inf)
    for look, bias in zip(looks, biases, strict=True):
        if bias:
            now = CaseCounts.of(0, sizes[look], share)
            value, more = boundary(now, past, RULE.alpha - spent, (look + 1, LOOKS), RULE, bias)
            past, spent = [*past, (now.information, value)], spent + more
            if value < np.inf:
                least[look] = Schedule(sizes[[look]], share).signal_counts([value])[0]
    return least


def cell(rng, share, pace, controls, sets):
    looks, added = np.flatnonzero(pace), np.array(pace) * (10 if share else 5)
    sizes, truth = added.cumsum().astype(float), BiasMixture.normal(MEAN, SD)
    known = Schedule(sizes[looks], share, truth)
    tests = {"uncalibrated": signal_counts(sizes, share, looks, [NO_BIAS] * len(looks))}
    tests["true null"] = np.full(LOOKS, np.inf)
    tests["true null"][looks] = known.signal_counts([known.critical_value(0.05)] * len(looks))
    first = {name: [] for name in (*tests, "calibrated")}
    for _ in range(sets):
        theirs = added * np.exp(rng.normal(0, 0.7, (controls, 1)))
        theirs = rng.poisson(theirs) if share else theirs
        exposed, totals = counts(rng, theirs, share, 1), theirs.cumsum(axis=1)
        seen = [(exposed[n > 0, k], n[n > 0]) for k in looks for n in [totals[:, k]]]
        fits = [calibration_of(c * 1.0, n * 1.0, np.full(len(n), share)) for c, n in seen]
        tests["calibrated"] = signal_counts(sizes, share, looks, list(map(bias_of, fits)))
        series = np.stack([counts(rng, np.tile(added, (SERIES, 1)), share, rr) for rr in (1, 2)])
        for name, least in tests.items():
            above = series >= least
            first[name].append(np.where(above.any(axis=2), above.argmax(axis=2) + 1, np.inf))
    for name, found in first.items():
        null, effect = np.moveaxis(np.array(found), 1, 0)
        rates = 100 * np.isfinite(null).mean(axis=1)
        print(
            f"  {name:13} type 1 {rates.mean():.1f}% (SE {rates.std() / sets**0.5:.2f}), "
            f"power {np.isfinite(effect).mean():.1%}, half by look {np.median(effect):g}",
            flush=True,
        )


if __name__ == "__main__":
    sets, rng = int(sys.argv[1]) if sys.argv[1:] else 300, np.random.default_rng(1)
    for title, (share, pace) in PLANS.items():
        for controls in (20, 75):
            print(f"{title}, {controls} controls, {sets * SERIES:,} series")
            cell(rng, share, pace, controls, sets)
