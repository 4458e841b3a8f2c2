"""Do the cohort method's answers hold with few events and little overlap, and is its power true?

    python -m benchmarks.validity.cohort_thin_data [--runs 1000] [--seed 1]

People are arrays with their true propensity scores. They go through the design's own adjustments,
diagnostics and models, and only the answers that would open without an override are scored.
"""

import argparse
import time

import pandas as pd
from threadpoolctl import threadpool_limits

from testbed.thin_cohorts import ADJUSTMENTS, STEERING, Cell, measure

CELLS = [
    *(Cell(events, equipoise) for events in (10, 40, 200) for equipoise in STEERING),
    Cell(40, 0.6, scenario="empty arm"),
    Cell(200, 0.35, scenario="censoring"),
    Cell(200, 0.35, "poisson"),
    Cell(200, 0.35, "logistic"),
]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--adjustments", nargs="+", choices=ADJUSTMENTS, default=ADJUSTMENTS)
    given = parser.parse_args()
    with threadpool_limits(1):
        for adjustment in given.adjustments:
            weighted = "weight" in adjustment
            rows = [
                measure(cell, adjustment, given.runs, [given.seed, number])
                for number, cell in enumerate(CELLS)
                if weighted or cell.family == "cox"
            ]
            print(pd.DataFrame(rows).to_string(index=False, float_format="%.3f"), flush=True)
    print(f"{time.process_time():.0f} CPU seconds")


if __name__ == "__main__":
    main()
