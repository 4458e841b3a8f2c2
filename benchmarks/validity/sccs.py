"""Does the case series cover a known truth, and do its diagnostics catch planted biases?

python -m benchmarks.validity.sccs [--replicates 1000] [--seed 1]
"""

import argparse
import math

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from testbed.series_worlds import PLANTED, UNBIASED, trials_of

PLANTED_SHARE = 0.25


def rows(replicates: int, seed: int) -> list[dict]:
    """`fails` is the share of estimates that fail the diagnostic; `bias` is on the log scale."""
    table = []
    with threadpool_limits(1):
        for scenario in (UNBIASED, *PLANTED):
            count = replicates if scenario is UNBIASED else math.ceil(replicates * PLANTED_SHARE)
            for variant in scenario.variants:
                trials = np.array(list(trials_of(scenario, variant, count, seed)))
                bias, coverage, fails, passes = trials.mean(axis=0).tolist()
                table.append(
                    {
                        "design": "sccs",
                        "variant": variant,
                        "scenario": scenario.name,
                        "estimates": count,
                        "coverage": coverage,
                        "diagnostic": scenario.diagnostic,
                        "fails": fails,
                        "passes": passes,
                        "bias": bias,
                    }
                )
    return table


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    print(pd.DataFrame(rows(options.replicates, options.seed)).round(3).to_string(index=False))


if __name__ == "__main__":
    main()
