"""What holds for every design without a comparator, other than the case series."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from ohdsi_lite.controls.positive import Synthesizer
from ohdsi_lite.controls.settings import ControlSettings
from ohdsi_lite.core import POWER
from ohdsi_lite.stats.events import Events
from testbed.case_worlds import (
    NO_BIAS,
    ON_EXPOSURE,
    PREVENTS,
    RUNS,
    UNEQUAL_TRENDS,
    World,
    measure,
    prepare,
)
from tests.designs.matched.tiny import data_of, events, person

pytestmark = pytest.mark.slow

ANALYSES = {
    "self-controlled cohort": {"design": "self_controlled_cohort"},
    "case-control": {"design": "case_control"},
    "case-crossover": {"design": "case_crossover", "control_days_before": 180},
    "time control": {"design": "case_crossover", "control_days_before": 180, "time_control": True},
    "historical comparator": {"design": "historical_comparator"} | ON_EXPOSURE,
    "risk interval": {"design": "self_controlled_risk_interval"} | ON_EXPOSURE,
}
every_analysis = pytest.mark.parametrize("settings", ANALYSES.values(), ids=ANALYSES)


@pytest.fixture(scope="module")
def large():
    world = World(NO_BIAS, np.random.default_rng(2), people=150_000)
    return SimpleNamespace(data=world.data(world.end), outcome=world.outcome(rr=1))


def synthesized(study, outcome, rr):
    """With a rate model that gives everybody the same rate."""

    def same_rate(model):
        return np.full(model.count.size, 1e-4), 0

    synthesizer = Synthesizer(study.time_at_risk, outcome, ControlSettings(), same_rate, seed=1)
    return outcome.plus(synthesizer.synthesize(rr).injected)


def log_rr(study, outcome):
    return study.sample(outcome).estimate(detailed=False).estimate.log_rr


@every_analysis
@pytest.mark.parametrize("first_only", [True, False])
def test_injected_events_raise_the_estimate_by_the_intended_ratio(large, settings, first_only):
    firsts = {"first_outcome_only": first_only, "first_exposure_only": first_only}
    study = prepare(large.data, **settings, **firsts)
    raised = log_rr(study, synthesized(study, large.outcome, 4)) - log_rr(study, large.outcome)
    # The others see only a part of the injected events, and so vary by chance.
    precision = 0.011 if settings["design"] == "self_controlled_cohort" else 0.1
    assert math.exp(raised) == pytest.approx(4, rel=precision)


@every_analysis
def test_no_check_of_bias_moves_with_the_effect(large, settings):
    study = prepare(large.data, **settings, first_outcome_only=False)

    def checks(outcome):
        found = study.sample(outcome).diagnose(detailed=False).diagnostics
        return {check.name: check.value for check in found if check.name != POWER}

    before, after = checks(large.outcome), checks(synthesized(study, large.outcome, 4))
    if not settings["design"].startswith("case_"):
        assert before == after
    # More cases bring more controls, and nothing else.
    assert after == pytest.approx(before, rel=0.05)
    assert before


@pytest.mark.parametrize(
    "run",
    # The checks have less power against these two, and against a trend in windows of four weeks.
    # The benchmark measures it.
    [
        run
        for run in RUNS
        if run[3]
        and run[2] not in (PREVENTS, UNEQUAL_TRENDS)
        and (run[1], run[3]) != ("control after", "time_trend")
    ],
    ids=lambda run: run[2].name,
)
def test_a_planted_bias_fails_its_diagnostic_and_a_sound_study_does_not(run):
    planted = measure(run, 12, np.random.default_rng(0))
    sound = measure((*run[:2], NO_BIAS, run[3]), 4, np.random.default_rng(0))
    assert planted["fails"] >= 0.75
    assert sound["fails"] <= 0.25


def test_a_gap_before_exposure_moves_the_pre_exposure_check_with_it():
    scenario = replace(NO_BIAS, pre_exposure_ratio=4)
    world = World(scenario, np.random.default_rng(0))
    data, outcome = world.data(world.end), world.outcome(rr=1)
    studies = [
        prepare(data, "self_controlled_cohort", unexposed_time={"gap_days": n}) for n in (0, 30)
    ]
    assert [s.checks.pre_exposure(outcome).status == "fail" for s in studies] == [True, False]


def test_a_time_control_with_unequal_trends_is_not_called_a_pass():
    run = next(run for run in RUNS if run[2] is UNEQUAL_TRENDS)
    found = measure(run, 20, np.random.default_rng(0))
    assert found["coverage"] < 0.5
    assert found["passes"] == 0


@every_analysis
def test_checks_of_a_few_events_block_nothing_and_pass_nothing(large, settings):
    few = Events(large.outcome.moments[::400])
    checks = prepare(large.data, **settings).sample(few).diagnose(detailed=False).diagnostics
    states = {check.status for check in checks if check.name not in (POWER, "rare_outcome")}
    assert states == {"inconclusive"}


@every_analysis
def test_threads_and_other_outcomes_change_nothing(large, settings):
    outcomes = [Events(large.outcome.moments[start::6]) for start in range(6)]
    study = prepare(large.data, **settings)
    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(lambda outcome: log_rr(study, outcome), outcomes))
    assert together[::-1] == [log_rr(study, outcome) for outcome in outcomes[::-1]]


@every_analysis
@pytest.mark.parametrize(
    "people", [[person()], [person((500, 600))] * 2, [person((1, 2), observed=[(0, 9)])]]
)
@pytest.mark.parametrize("outcome", [[], [(0, 5)], [(0, 1500)]])
def test_with_nothing_to_go_on_there_is_a_reason_and_no_power(settings, people, outcome):
    sample = prepare(data_of(*people), **settings).sample(events(*outcome))
    checks = sample.diagnose(detailed=True).diagnostics
    passed = {check.name for check in checks if check.status == "pass"}
    assert POWER not in passed
    assert not passed
    assert sample.estimate(detailed=True).estimate.reason
