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
from scipy.optimize import brentq
from scipy.sparse import csc_array
from scipy.special import expit
from scipy.stats import spearmanr
from threadpoolctl import threadpool_limits

from benchmarks.validity.cohort_thin_data import ADJUSTMENTS
from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.cdm.covariates.matrix import Covariates
from ohdsi_lite.core import Check, Cohort, Exposure
from ohdsi_lite.designs.cohort_method import DESIGN
from ohdsi_lite.designs.contract import while_blinded
from ohdsi_lite.designs.inputs import StudyData
from ohdsi_lite.designs.settings import Limits
from ohdsi_lite.io.digest import digest
from ohdsi_lite.io.progress import Progress
from ohdsi_lite.stats.events import Events
from ohdsi_lite.stats.power import Power

OUTCOMES_A_POPULATION = 10
EXPOSURE = Exposure("1", Cohort(1, "target", "target"), Cohort(2, "comparator", "comparator"))


class MemoryCache:
    """Holds steps in memory, and answers for the CDM when covariates are asked for."""

    def __init__(self, covariates):
        self._covariates, self._steps = covariates.to_tables(), {}

    def step(self, name, inputs, compute):
        if name == "covariates":
            return self._covariates
        key = digest(name, inputs)
        if key not in self._steps:
            self._steps[key] = compute()
        return self._steps[key]


class Population:
    """New users with 30 covariates. Six steer the treatment, and four of those the outcome."""

    def __init__(self, random, people=4000, steering=0.7, **limits):
        self.random, self.person = random, np.arange(people)
        self.covariates = random.random((people, 30)) < 0.3
        steer = steering * (self.covariates[:, :6].sum(axis=1) - 1.5)
        self.treated = random.random(people) < expit(steer - 0.6)
        self.log_risk = 0.4 * (self.covariates[:, 2:8].sum(axis=1) - 1.8)
        self.days = random.integers(100, 600, people)
        entries = pd.DataFrame({"subject_id": self.person, "start_day": 0})
        entries = entries.assign(cohort_definition_id=2 - self.treated, end_day=self.days - 1)
        periods = pd.DataFrame({"person_id": self.person, "start_day": -999, "end_day": 999})
        ids = np.arange(30)
        reference = pd.DataFrame({"covariate_id": ids, "covariate_name": ids.astype(str)})
        reference = reference.assign(analysis_id=210, concept_id=ids + 1, is_binary=True)
        self.data = StudyData(
            {"cohort": entries, "observation": periods.assign(birth_day=0, gender_concept_id=0)},
            {arm.id: CohortDefinition(drugs=[arm.id]) for arm in EXPOSURE.arms},
            cdm=None,
            cache=MemoryCache(Covariates(csc_array(self.covariates, dtype=np.float32), reference)),
            limits=Limits(**limits),
            seed=1,
            progress=Progress(),
        )

    def analysis(self, **settings):
        settings = DESIGN.settings.model_validate({"design": "cohort_method"} | settings)
        return DESIGN.prepare(self.data, settings, EXPOSURE)

    def outcome(self, model, rr, early_rr=None, yearly=0.04):
        """Events whose odds, for a logistic model, or else whose rate the target multiplies.

        `early_rr` takes the place of `rr` for the first 90 days.
        """
        expected = yearly * np.exp(self.log_risk) * self.days / 365
        peak = max(rr, early_rr or rr)
        expected *= np.where(self.treated, peak, 1)
        if model == "logistic":
            counts = self.random.binomial(1, expected / (1 + expected))
        else:
            counts = self.random.poisson(expected)
        person = np.repeat(self.person, counts)
        day = self.random.integers(self.days[person])
        ratio = np.where(day < 90, early_rr or rr, rr)
        kept = ~self.treated[person] | (self.random.random(day.size) < ratio / peak)
        return Events.of(person[kept], day[kept])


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


def events_behind(mdrr, share):
    return brentq(lambda events: Power(events, share).at(math.log(mdrr)) - 0.8, 1, 1e5, xtol=0.01)


def hint(random, studies, *, blinded):
    """The rank correlation of the true ratio with a guess from the power of two analyses.

    Matching drops mostly comparators, so the more of all events it keeps, the higher the ratio.
    """
    population = Population(random)
    analyses = [population.analysis(adjustment={"method": each}) for each in ("none", "match")]
    share = population.treated.mean()
    ratios, guesses = np.exp(random.uniform(-math.log(4), math.log(4), studies)), []
    for rr in ratios:
        events = population.outcome("cox", rr, yearly=math.exp(random.uniform(-5.5, -2)))
        powers = [each.sample(events).diagnose(detailed=True).diagnostics[1] for each in analyses]
        whole, matched = (min((while_blinded(p) if blinded else p).value, 99) for p in powers)
        guesses.append(events_behind(matched, 0.5) / events_behind(whole, share))
    return float(spearmanr(ratios, guesses).statistic)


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
