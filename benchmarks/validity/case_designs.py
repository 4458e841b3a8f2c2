"""Coverage and diagnostics of the designs without a comparator, other than the case series.

    python -m benchmarks.validity.case_designs [--replicates 1000] [--seed 1] [--design NAME ...]

People, eras and outcomes are drawn in memory, with a true rate ratio of 1 or 2 during an era.
"""

import argparse
import time

import numpy as np
import pandas as pd

from testbed.case_worlds import RUNS, VARIANTS, measure

# A planted bias is plain in far fewer estimates than it takes to measure coverage.
PLANTED_SHARE = 10


def rows(replicates: int, seed: int, designs: list[str]) -> list[dict]:
    planted = max(replicates // PLANTED_SHARE, 1)
    return [
        measure(run, planted if run[3] else replicates, np.random.default_rng([seed, number]))
        for number, run in enumerate(RUNS)
        if run[0] in designs
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--replicates", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--design", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    arguments = parser.parse_args()
    table = pd.DataFrame(rows(arguments.replicates, arguments.seed, arguments.design))
    print(table.to_string(index=False, float_format="{:.1%}".format))
    print(f"{time.process_time():.0f} CPU seconds")


if __name__ == "__main__":
    main()
