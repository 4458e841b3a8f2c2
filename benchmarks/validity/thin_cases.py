"""The designs without a comparator, where events are few or observation ends for a reason.

    python -m benchmarks.validity.thin_cases [--replicates 1000] [--seed 1] [--design NAME]

It judges the answers that would open without an override, and fails if one misses its target.
"""

import argparse
import math
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import pandas as pd
from scipy.special import ndtr

from ohdsi_lite.core import POWER, Z_95
from ohdsi_lite.designs.common.checks import exact_ends
from ohdsi_lite.results.verdict import BLOCKING
from ohdsi_lite.stats import factor_poisson
from ohdsi_lite.stats.events import Events
from ohdsi_lite.stats.power import Z_POWER
from testbed.case_worlds import (
    A_YEAR,
    ANALYSES,
    SICK_LEAVE,
    SOUND,
    Scenario,
    World,
    prepare,
)

FATAL = replace(SOUND, name="a tenth of events are fatal", fatal_share=0.1)
RUNS_A_WORLD, PILOT_RUNS = 25, 25
LEAST_COVERAGE, MOST_FALSE_HARM, MOST_POWER_GAP = 0.93, 0.04, 0.05
# A share of fewer open answers than this is mostly chance.
ENOUGH_OPEN = 200


@dataclass(frozen=True)
class Cell:
    scenario: Scenario
    # Informative ones, on average.
    events: int
    # None is the ratio that the power diagnostic says would be detected.
    rr: float | None = 1.0


CELLS = [
    *(Cell(SOUND, events, rr) for rr in (1.0, None) for events in (10, 40, 200)),
    Cell(SOUND, 15, 40.0),
    *(Cell(scenario, events) for events in (40, 10, 200) for scenario in (SICK_LEAVE, FATAL)),
    Cell(SOUND, 40, 0.04),
]


def studies(analysis: str, cell: Cell, scale: float, rng: np.random.Generator) -> Iterator[tuple]:
    """Outcomes share a world, where a death from one ends the observation of all."""
    settings = ANALYSES[analysis]
    if cell.scenario.leaving and settings["design"] == "self_controlled_cohort":
        settings = settings | A_YEAR
    while True:
        world = World(cell.scenario, rng, people=max(2000, 50 * cell.events))
        outcomes = [world.outcome(cell.rr, scale) for _ in range(RUNS_A_WORLD)]
        end = np.min([world.deaths(outcome)[0] for outcome in outcomes], axis=0)
        prepared = prepare(world.data(end), **settings)
        for outcome in outcomes:
            yield prepared, Events(outcome.moments[outcome.day <= end[outcome.person]])


def trials(
    analysis: str, cell: Cell, scale: float, count: int, rng: np.random.Generator
) -> Iterator[dict]:
    for prepared, outcome in islice(studies(analysis, cell, scale, rng), count):
        sample = prepared.sample(outcome)
        diagnosis = sample.diagnose(detailed=False)
        checks = {check.name: check for check in diagnosis.diagnostics}
        row = {"mdrr": checks[POWER].value, "lower": math.nan, "upper": math.nan, "events": 0}
        row["open"] = not any(check.status in BLOCKING for check in checks.values())
        if not diagnosis.not_estimable:
            effect = sample.estimate(detailed=False)
            row["lower"], row["upper"] = exact_ends(effect.estimate)
            kind = "outcomes" if "time" in analysis else "informative"
            row["events"] = sum(effect.counts[f"{a}_{kind}"] for a in ("target", "comparator"))
        yield row


def measure(analysis: str, cell: Cell, replicates: int, rng: np.random.Generator) -> dict:
    """Pilot runs find the rate that gives the cell its events, and the detectable ratio."""
    scale, found = 1.0, replace(cell, rr=cell.rr or 2.0)
    for last in (False, False, False, True):
        pilot = pd.DataFrame(trials(analysis, found, scale, PILOT_RUNS, rng))
        scale *= cell.events / pilot.events.mean()
        if cell.rr is None and not last:
            shrunk = math.sqrt(pilot.events.mean() / cell.events)
            found = replace(cell, rr=min(pilot.mdrr.median() ** shrunk, 12.0))
    runs, truth = pd.DataFrame(trials(analysis, found, scale, replicates, rng)), math.log(found.rr)
    opened, detected = runs[runs.open], (runs.lower > 0) if truth >= 0 else (runs.upper < 0)
    # A run states 80% at its own detectable ratio, and so, by the normal curve, this at the truth.
    stated = ndtr((Z_95 + Z_POWER) * truth / np.log(runs.mdrr) - Z_95).mean()
    return {
        "analysis": analysis,
        "scenario": cell.scenario.name,
        "events": runs.events.mean(),
        "rr": found.rr,
        "open": len(opened),
        "empty_side": np.isinf(opened.upper - opened.lower).mean(),
        "coverage": ((opened.lower < truth) & (truth < opened.upper)).mean(),
        "false_harm": (opened.lower > 0).mean() if truth <= 0 else math.nan,
        "found_open": (detected & runs.open).mean() if truth else math.nan,
        "power": detected.mean() if cell.rr is None else math.nan,
        "stated": stated if cell.rr is None else math.nan,
    }


def misses(row: dict) -> bool:
    wrong = row["coverage"] < LEAST_COVERAGE or row["false_harm"] > MOST_FALSE_HARM
    gap = abs(row["power"] - row["stated"])
    return (wrong and row["open"] >= ENOUGH_OPEN) or gap > MOST_POWER_GAP


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--replicates", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--design", choices=ANALYSES, action="append")
    options = parser.parse_args()
    warnings.simplefilter("error", RuntimeWarning)
    # A case series' profile takes much of the time, and no interval depends on it.
    factor_poisson.GRID = np.zeros(0)
    missed = False
    for second, cell in enumerate(CELLS):
        for first, name in enumerate(ANALYSES):
            if name in (options.design or ANALYSES):
                rng = np.random.default_rng([options.seed, first, second])
                row = measure(name, cell, options.replicates, rng)
                missed |= misses(row)
                known = {key: value for key, value in row.items() if value == value}
                said = (
                    f"{k} {v:.3f}" if isinstance(v, float) else f"{k} {v}" for k, v in known.items()
                )
                print(", ".join(said), "MISSED" * bool(misses(row)), flush=True)
    print(f"{time.process_time():.0f} CPU seconds")
    raise SystemExit(int(missed))


if __name__ == "__main__":
    main()
