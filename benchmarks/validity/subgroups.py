"""Coverage in subgroups, and the error of the test of interaction, under unmeasured confounding.

python -m benchmarks.validity.subgroups [STUDIES]

Each study has two subgroups. An unrecorded frailty drives the treatment, every outcome and death,
which ends follow-up. Each estimate is a cause-specific rate ratio, as a Poisson model gives it.
"""

import sys

import numpy as np
import pandas as pd
from scipy.special import expit

from ohdsi_lite.calibration.interaction import contrasts, tested
from ohdsi_lite.core import Z_95
from ohdsi_lite.stats.calibration import fit_calibration

CONTROLS = 40
# The true ratios in the two subgroups, of each study's three questions.
TRUTHS = np.array([[1.0, 1.0], [2.0, 2.0], [3.0, 1.0]])
# People in a subgroup, the yearly rate of an outcome, and frailty's pull on treatment in each.
WORLDS = {
    "the same confounding": (3000, 0.08, (0.6, 0.6)),
    "confounding in one only": (3000, 0.08, (0.8, 0.0)),
    "few events": (800, 0.04, (0.8, 0.0)),
}


def estimates(
    rng: np.random.Generator,
    people: int,
    rates: np.ndarray,
    pulls: np.ndarray,
    choice: float,
    side: int,
) -> pd.DataFrame:
    """The questions, and then the controls."""
    frailty = rng.standard_normal(people)
    treated = rng.random(people) < expit(choice * frailty)
    death = rng.exponential(1 / (0.15 * np.exp(0.7 * frailty + 0.3 * treated)))
    end = np.minimum(death, rng.uniform(0.5, 2, people))[:, None]
    ratios = np.r_[TRUTHS[:, side], np.ones(CONTROLS)]
    hazard = rates * np.exp(np.outer(frailty, pulls) + np.outer(treated, np.log(ratios)))
    onset = rng.standard_exponential(hazard.shape) / hazard
    arms = np.array([treated, ~treated], float)
    events, years = arms @ (onset < end), arms @ np.minimum(onset, end)
    with np.errstate(divide="ignore", invalid="ignore"):
        log_rr, se = np.subtract(*np.log(events / years)), np.sqrt((1 / events).sum(axis=0))
    return pd.DataFrame({"log_rr": log_rr, "se_log_rr": se})


def study(
    rng: np.random.Generator, people: int, rate: float, choices: tuple[float, float]
) -> np.ndarray:
    """For each question: whether each subgroup's interval covers, and whether the test rejects."""
    asked = len(TRUTHS)
    rates = rate * np.exp(rng.normal(0, 0.4, asked + CONTROLS))
    pulls = rng.normal(0.35, 0.2, asked + CONTROLS)
    sides = [estimates(rng, people, rates, pulls, each, n) for n, each in enumerate(choices)]
    found = []
    for rows, truth in zip(sides, np.log(TRUTHS.T), strict=True):
        log_rr, se = rows.to_numpy()[:asked].T
        fitted = fit_calibration(rows[asked:].assign(true_log_rr=0.0, family=None))
        _, _, lower, upper, _ = fitted.apply(log_rr, se).to_numpy().T
        covers = abs(log_rr - truth) <= Z_95 * se, (lower <= truth) & (truth <= upper)
        found += [np.where(np.isfinite(se), each, np.nan) for each in covers]
    both = contrasts(*sides)
    p = tested(both[:asked], both[asked:], "integrated")[["p", "cal_p"]].to_numpy().T
    return np.array([*found, *np.where(np.isnan(p), np.nan, p < 0.05)]).T


def main(studies: int) -> None:
    print("Uncalibrated, then calibrated.")
    print("world | true ratios | first covers | second covers | interaction found | tested")
    for seed, (name, world) in enumerate(WORLDS.items()):
        rng = np.random.default_rng(seed)
        found = np.array([study(rng, *world) for _ in range(studies)])
        for truth, each in zip(TRUTHS, found.transpose(1, 0, 2), strict=True):
            shares = [f"{a:.1%}, {b:.1%}" for a, b in np.nanmean(each, axis=0).reshape(-1, 2)]
            cells = name, "{:g} and {:g}".format(*truth), *shares, np.isfinite(each[:, -1]).sum()
            print(*cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1000)
