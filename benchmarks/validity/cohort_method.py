"""Do the cohort method's intervals cover a known truth, and do its diagnostics catch a bias?

    python -m benchmarks.validity.cohort_method [--replicates 1000] [--seed 1]

People are simulated in memory and go through the real design, from the population and the
propensity model to the estimate. Only the SQL is left out.
"""

import argparse
import math
import time
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from ohdsi_lite.core import Check
from testbed.cohort_worlds import Population, hint
from testbed.thin_cohorts import ADJUSTMENTS

OUTCOMES_A_POPULATION = 10


@dataclass(frozen=True)
class Trial:
    variant: str
    settings: dict
    diagnostic: str = "balance"
    early_rr: float | None = None
    # The L1-adjusted model is slow, so it takes only some of the outcomes.
    outcomes: int = OUTCOMES_A_POPULATION


MATCHED = "1:1 matching, cox"
UNBIASED = [
    *(
        Trial(f"{name}, {model}", {"adjustment": adjustment, "outcome_model": model})
        for name, adjustment in ADJUSTMENTS.items()
        if name != "weighted sets"  # measured with thin data
        for model in ("cox", "poisson", "logistic")
    ),
    Trial(
        "variable-ratio matching, L1-adjusted cox",
        {"adjustment": ADJUSTMENTS["variable-ratio matching"], "outcome_covariates": True},
        outcomes=2,
    ),
    Trial(MATCHED, {}, "equipoise", outcomes=1),
    Trial(MATCHED, {}, "proportional_hazards", outcomes=2),
]
CRUDE = Trial("no adjustment, cox", {"adjustment": {"method": "none"}}, outcomes=1)
WEIGHTED = Trial(
    "ATE weights, cox", {"adjustment": ADJUSTMENTS["ATE weights"]}, "equipoise", outcomes=1
)
DRIFTING = Trial(MATCHED, {}, "proportional_hazards", early_rr=6, outcomes=1)
# For each strength with which covariates steer the treatment, the scenarios and their trials.
SCENARIOS = {
    0.7: {
        "no bias": UNBIASED,
        "confounding left unadjusted": [CRUDE],
        "non-proportional hazards": [DRIFTING],
    },
    5.0: {"no overlap": [WEIGHTED]},
}


def run_trial(population, trial):
    """For each outcome, whether its interval holds the truth and whether the diagnostic fails."""
    analysis = population.analysis(**trial.settings)
    shared = analysis.diagnose(detailed=False).diagnostics
    checks = {each.name.removeprefix("shared_"): each.status is Check.FAIL for each in shared}
    for _ in range(trial.outcomes):
        rr = population.random.choice([1.0, 1.5, 2.0])
        sample = analysis.sample(
            population.outcome(analysis.settings.outcome_model, rr, trial.early_rr)
        )
        over_time = trial.diagnostic == "proportional_hazards"
        effect = sample.estimate(detailed=over_time)
        if over_time:
            checks[trial.diagnostic] = effect.tables["proportional_hazards"][0]["p"] < 0.05
        covers = effect.estimate.log_lb < math.log(rr) < effect.estimate.log_ub
        yield covers, checks[trial.diagnostic]


def rows(replicates: int, seed: int) -> list[dict]:
    """`coverage` is a share of the estimates, and `fails` the share whose diagnostic fails."""
    results = defaultdict(list)
    random = np.random.default_rng(seed)
    with threadpool_limits(1):
        for _ in range(math.ceil(replicates / OUTCOMES_A_POPULATION)):
            for steering, scenarios in SCENARIOS.items():
                population = Population(random, steering=steering)
                for scenario, trials in scenarios.items():
                    for trial in trials:
                        key = (trial.variant, scenario, trial.diagnostic)
                        results[key] += run_trial(population, trial)
    return [
        {
            "design": "cohort_method",
            "variant": variant,
            "scenario": scenario,
            "estimates": len(found),
            "coverage": float(np.mean([covers for covers, _ in found])),
            "diagnostic": diagnostic,
            "fails": float(np.mean([fails for _, fails in found])),
        }
        for (variant, scenario, diagnostic), found in results.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--replicates", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    given = parser.parse_args()
    table = pd.DataFrame(rows(**vars(given)))
    print(table.to_string(index=False, float_format="{:.1%}".format))
    for blinded in (False, True):
        found = hint(np.random.default_rng(given.seed), given.replicates, blinded=blinded)
        print(f"Rank correlation from {'banded' if blinded else 'exact'} power: {found:.2f}")
    print(f"{time.process_time():.0f} CPU seconds")


if __name__ == "__main__":
    main()
