"""How often `transport` covers the target's truth, when loss to follow-up depends on a covariate.

python -m benchmarks.transport_coverage RUNS [CELL...]
"""

import sys

import numpy as np
import pandas as pd

from ohdsi_lite import transport
from ohdsi_lite.prediction.transport.stats.estimation import Risks
from testbed.populations import HORIZON, followed

SOURCE, TARGET, SHIFT, RESAMPLES = 1000, 500, 0.4, 100
CELLS = {"smooth": {}, "stepped, with deaths": {"stepped": True, "deaths": True}}
MEASURES = ("brier_iow", "brier_doubly_robust", "auc_iow", "auc_doubly_robust")


def truth(options: dict[str, bool]) -> dict[str, float]:
    people = followed(np.random.default_rng(0), 2_000_000, SHIFT, **options)
    risks, chance = Risks(people.risk.to_numpy()), people.true_risk.to_numpy()
    ordered, pairs = risks.pairs(np.ones(chance.size), chance)
    return {"brier": risks.loss(chance).mean(), "auc": ordered / pairs}


def cell(runs: int, options: dict[str, bool]) -> pd.DataFrame:
    true, rows = truth(options), []
    for run in range(runs):
        rng = np.random.default_rng([1, run])
        source = followed(rng, SOURCE, **options).drop(columns="true_risk")
        target = followed(rng, TARGET, SHIFT, **options)[["x1", "x2", "risk"]]
        found = transport(source, target, horizon=HORIZON, bootstrap=RESAMPLES, seed=run)
        named = {name: found.estimates[name] for name in MEASURES}
        named |= {f"{name.split('_')[0]}_headline": each for name, each in found.headline.items()}
        for name, each in named.items():
            aim = true[name.split("_")[0]]
            rows.append((name, each.estimate - aim, each.lb <= aim <= each.ub, each.ub - each.lb))
    table = pd.DataFrame(rows, columns=["measure", "bias", "coverage", "width"]).groupby("measure")
    return table.mean().assign(runs=table.size())


if __name__ == "__main__":
    for name in sys.argv[2:] or CELLS:
        print(name, cell(int(sys.argv[1]), CELLS[name]).round(4), sep="\n", flush=True)
