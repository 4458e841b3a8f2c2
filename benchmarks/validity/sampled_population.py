"""The designs without a comparator on a sample of the population, beside the same on everybody.

    python -m benchmarks.validity.sampled_population [--worlds 10] [--outcomes 20] [--seed 1]

Each world has 200,000 people, of whom about 1% are users, and one in 8 is drawn. The true rate
ratio is 1 or 2. Where users are sicker, the designs that compare people are biased on everybody
too, and the sample must have the same bias.
"""

import argparse

import numpy as np
import pandas as pd

from ohdsi_lite.designs.common.checks import exact_ends
from testbed.case_worlds import FEW_SICK_USERS, FEW_USERS, SAMPLED_ANALYSES, World, prepare

PEOPLE, ONE_IN = 200_000, 8


def trials(scenario, worlds, outcomes, rng):
    for _ in range(worlds):
        world = World(scenario, rng, PEOPLE)
        data = world.data(world.end)
        drawn = [(1 + n % 2, world.outcome(1 + n % 2)) for n in range(outcomes)]
        for name, settings in SAMPLED_ANALYSES.items():
            both = [prepare(data, one_in=one_in, **settings) for one_in in (None, ONE_IN)]
            for rr, events in drawn:
                whole, part = (p.sample(events).estimate(detailed=False).estimate for p in both)
                row = {"scenario": scenario.name, "analysis": name}
                for key, estimate in (("covers, all", whole), ("covers, sample", part)):
                    lower, upper = exact_ends(estimate)
                    row[key] = lower < np.log(rr) < upper
                row["log difference"] = part.log_rr - whole.log_rr
                yield row | {"ratio of errors": part.se_log_rr / whole.se_log_rr}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in (("worlds", 10), ("outcomes", 20), ("seed", 1)):
        parser.add_argument(f"--{name}", type=int, default=default)
    asked = parser.parse_args()
    rng = np.random.default_rng(asked.seed)
    scenarios = FEW_USERS, FEW_SICK_USERS
    rows = pd.DataFrame(r for s in scenarios for r in trials(s, asked.worlds, asked.outcomes, rng))
    groups = rows.groupby(["scenario", "analysis"], sort=False)
    table = groups.mean().assign(**{"its error": groups["log difference"].sem()})
    print(table.to_string(float_format="{:.3f}".format))


if __name__ == "__main__":
    main()
