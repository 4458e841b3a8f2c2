"""How often a matched study's negative controls signal, in whole runs of six looks.

python -m benchmarks.validity.matched_looks [SEEDS]
"""

import sys
import tempfile
from dataclasses import replace
from datetime import date
from pathlib import Path
from statistics import NormalDist

import pandas as pd
from scipy.stats import binomtest

from ohdsi_lite import open_results
from ohdsi_lite.simulation.demo_chart import SKIN, condition
from ohdsi_lite.simulation.demo_world import demo_world
from ohdsi_lite.simulation.engine import write_cdm
from ohdsi_lite.simulation.tables import concept_id
from ohdsi_lite.simulation.world import Event, Risk, spread
from testbed.changes import run_undrawn

PEOPLE, CONTROLS = 5_000, 100


def control(position):
    rate, frailty, age, sex = (spread(position, prime) for prime in (2, 3, 5, 7))
    bias = 1.43 * 1.35 ** NormalDist().inv_cdf(frailty)
    risk = Risk(age=0.95 + 0.35 * age, female=0.8 + 0.5 * sex, frailty=bias)
    return Event(condition(f"Control {position}", SKIN), 0.008 * 6**rate, risk)


def lean_world():
    world = demo_world(2, 1)
    kept = {*world.pairs[0].choice.chart, world.pairs[0].indication}
    chart = tuple(event for event in world.chart if event.code.name in kept)
    return replace(world, chart=chart, negative_controls=tuple(map(control, range(CONTROLS))))


def scores(world, seed):
    study = {
        "title": "Matched looks",
        "cohorts": {
            "t": {"drugs": [concept_id("Fictoprofen")]},
            "c": {"drugs": [concept_id("Mythoxicam")]},
            "o": {"conditions": [concept_id("Stomach bleeding")]},
        },
        "questions": [{"target": "t", "comparator": "c", "outcomes": ["o"]}],
        "controls": {
            "negative_outcomes": [concept_id(each.code.name) for each in world.negative_controls],
            "positive_effect_sizes": [],
        },
        "analyses": {
            "m": {
                "design": "cohort_method",
                "adjustment": {"method": "match"},
                "covariates": {"include": ["demographics", "procedures"]},
            }
        },
        "surveillance": {"looks": [date(year, 12, 1) for year in range(2016, 2022)]},
    }
    with tempfile.TemporaryDirectory() as folder:
        cdm, out = Path(folder, "cdm"), Path(folder, "out")
        write_cdm(world, cdm, PEOPLE, seed)
        run_undrawn(study, cdm, out)
        return open_results(out).look_scores


if __name__ == "__main__":
    seeds = range(1, 1 + int(sys.argv[1] if sys.argv[1:] else 10))
    found = pd.concat(scores(lean_world(), seed) for seed in seeds)
    for calibrated, signalled, n in (
        found.groupby("calibrated")[["signalled", "n"]].sum().itertuples()
    ):
        low, high = binomtest(signalled, n).proportion_ci()
        print(f"{calibrated=}: {signalled} of {n} ({low:.1%} to {high:.1%})")
