"""Coverage and diagnostics of the self-controlled cohort, case-control and case-crossover designs.

    python -m benchmarks.validity.case_designs [--replicates 1000] [--seed 1]

People, eras and outcomes are drawn in memory, with a true rate ratio of 1 or 2 during an era.
"""

import argparse
import time

import numpy as np
import pandas as pd

from testbed.case_worlds import RUNS, measure

# A planted bias is plain in far fewer estimates than it takes to measure coverage.
PLANTED_SHARE = 10


def rows(replicates: int, seed: int) -> list[dict]:
    planted = max(replicates // PLANTED_SHARE, 1)
    return [
        measure(run, planted if run[3] else replicates, np.random.default_rng([seed, number]))
        for number, run in enumerate(RUNS)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--replicates", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    table = pd.DataFrame(rows(arguments.replicates, arguments.seed))
    print(table.to_string(index=False, float_format="{:.1%}".format))
    print(f"{time.process_time():.0f} CPU seconds")


if __name__ == "__main__":
    main()
