"""Cohorts with true propensity scores, few events and little overlap, and trials on them."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.sparse import csc_array
from scipy.special import expit

from ohdsi_lite.core import Check
from ohdsi_lite.designs.cohort_method.balance import balance_diagnostic
from ohdsi_lite.designs.cohort_method.propensity import Adjuster, Overlap
from ohdsi_lite.designs.cohort_method.settings import CohortMethodSettings
from ohdsi_lite.designs.settings import DiagnosticThresholds
from ohdsi_lite.results.rows import estimate_columns
from ohdsi_lite.stats.outcome_model import Outcomes, estimate_ratio
from ohdsi_lite.stats.propensity import balance
from ohdsi_lite.stats.survival import Arm, risk_difference

PEOPLE, OUTCOMES_A_POPULATION, HORIZON = 4000, 5, 365
LIMITS, NAMES = DiagnosticThresholds(), pd.Series(range(20))
ADJUSTMENTS = {
    "1:1 matching": {"method": "match"},
    "variable-ratio matching": {"method": "match", "max_ratio": 100},
    "weighted sets": {"method": "match", "max_ratio": 100, "conditional": False},
    "10 strata": {"method": "stratify"},
    "ATT weights": {"method": "weight", "estimand": "att"},
    "ATE weights": {"method": "weight", "estimand": "ate"},
    "overlap weights": {"method": "weight", "estimand": "overlap"},
}
# For each equipoise, how strongly the confounder steers the treatment.
STEERING = {0.22: 2.9, 0.35: 1.85, 0.6: 1.0}


@dataclass(frozen=True)
class Cell:
    events: int  # expected, among the people who are compared
    equipoise: float
    family: str = "cox"
    scenario: str = "plain"


class Compared:
    """One confounder raises the hazard by 65% for each SD. Nineteen more covariates are noise."""

    def __init__(self, random, cell, adjustment):
        self.random, self.cell = random, cell
        confounder = random.normal(size=PEOPLE)
        score = expit(STEERING[cell.equipoise] * confounder - 0.3)
        treated = random.random(PEOPLE) < score
        settings = CohortMethodSettings(design="cohort_method", adjustment=adjustment)
        self.adjusted = Adjuster(settings, treated, score, treated.mean()).adjust(np.arange(PEOPLE))
        self.confounder, self.treated = confounder[self.adjusted.rows], self.adjusted.treated
        noise = random.random((self.treated.size, NAMES.size - 1), np.float32) < 0.1
        covariates = csc_array(np.column_stack([self.confounder, noise]), dtype=np.float32)
        after = balance(covariates, self.treated, self.adjusted.balancing_weights())
        checks = (
            Overlap(score, treated).diagnostic(LIMITS),
            balance_diagnostic("balance", after, NAMES, LIMITS),
        )
        self.sound = all(check.status is not Check.FAIL for check in checks)

    def outcomes(self, rr):
        """With each person's hazard on the comparator."""
        size, family, adjusted = self.treated.size, self.cell.family, self.adjusted
        days = np.full(size, 400) if family == "logistic" else self.random.integers(100, 600, size)
        if self.cell.scenario == "censoring":
            days = np.ceil(days * np.exp(-0.4 * self.confounder)).astype(int)
        base, effect = np.exp(0.5 * self.confounder), np.where(self.treated, rr, 1)
        base *= self.cell.events / ((base * effect) @ days)
        if family == "poisson":
            events = self.random.poisson(base * effect * days)
        elif family == "logistic":
            events = self.random.random(size) < expit(np.log(base * effect * days))
        else:
            day = np.ceil(self.random.exponential(1 / (base * effect))).astype(int)
            events, days = day <= days, np.minimum(day, days)
        cluster = np.arange(size) if adjusted.sets is None else adjusted.sets
        given = (self.treated, events.astype(int), days, cluster, adjusted.strata, adjusted.weights)
        return Outcomes(family, *given), base

    def run(self, rr):
        outcomes, base = self.outcomes(rr)
        power = outcomes.power()
        mdrr = power.detectable_ratio()
        if not self.sound or mdrr >= LIMITS.max_mdrr:
            return {"opens": False}
        row = estimate_columns(estimate_ratio(outcomes))
        found = {
            "opens": True,
            "mdrr": mdrr,
            "covers": row["ci_95_lb"] <= rr <= row["ci_95_ub"],
            "harm": row["ci_95_lb"] > 1,
            "stated": power.at(math.log(rr)),
            "empty": math.isnan(row["rr"]),
        }
        if outcomes.weights is not None and outcomes.family == "cox":
            found["risk_covers"] = self._risk_covers(outcomes, base, rr)
        return found

    def _risk_covers(self, outcomes, base, rr):
        event, weights, treated = outcomes.events > 0, outcomes.weights, self.treated
        nobody = np.zeros_like(event)
        arms = [Arm(outcomes.days[a], event[a], nobody[a], weights[a]) for a in (treated, ~treated)]
        found = risk_difference(*arms, HORIZON)
        excess = np.exp(-base * HORIZON) - np.exp(-rr * base * HORIZON)
        return found["lb"] <= np.average(excess, weights=weights * treated) <= found["ub"]


def measure(cell, adjustment, runs, seed):
    """`runs` studies without an effect, then half as many at the ratio that they said to detect."""
    random = np.random.default_rng(seed)
    count = math.ceil(runs / OUTCOMES_A_POPULATION)
    populations = [Compared(random, cell, ADJUSTMENTS[adjustment]) for _ in range(count)]

    def studies(rr, among):
        found = [each.run(rr) for each in among for _ in range(OUTCOMES_A_POPULATION)]
        opened = defaultdict(list)
        for study in found:
            for key, value in study.items() if study["opens"] else ():
                opened[key].append(value)
        means = defaultdict(lambda: math.nan, {key: np.mean(v) for key, v in opened.items()})
        return means | {"opens": len(opened["opens"]) / len(found), "mdrr": opened["mdrr"]}

    null = studies(1, populations)
    rr = float(np.median(null["mdrr"])) if null["mdrr"] else LIMITS.max_mdrr
    if cell.scenario == "empty arm":  # the comparator expects about one event
        rr, populations = 25, 2 * populations
    raised = studies(rr, populations[: len(populations) // 2])
    return vars(cell) | {
        "adjustment": adjustment,
        "opens": null["opens"],
        "coverage": null["covers"],
        "false_harm": null["harm"],
        "risk_coverage": null["risk_covers"],
        "ratio": rr,
        "then_opens": raised["opens"],
        "then_coverage": raised["covers"],
        "then_risk_coverage": raised["risk_covers"],
        "empty_arm": raised["empty"],
        "stated_power": raised["stated"],
        "power": raised["harm"],
    }
