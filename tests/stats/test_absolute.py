"""Absolute effects, Fine-Gray and E-values, against R, cases on paper and a known truth."""

import json
import math

import numpy as np
import pandas as pd
import pytest
from pytest import approx  # noqa: PT013

from ohdsi_lite.core import Z_95
from ohdsi_lite.stats import absolute
from ohdsi_lite.stats.absolute import Proportion
from ohdsi_lite.stats.e_values import as_risk_ratio, e_values
from ohdsi_lite.stats.intervals import Interval
from ohdsi_lite.stats.outcome_model import Outcomes, estimate_ratio, sandwich
from ohdsi_lite.stats.survival import Arm
from testbed.absolute_risks import FrailWorld, coverage


@pytest.fixture(scope="module")
def expected(shared):
    return json.loads((shared / "reference/competing_risks/expected.json").read_text())


def wald(name, estimate, se, back=float):
    ends = {"estimate": estimate, "lb": estimate - Z_95 * se, "ub": estimate + Z_95 * se}
    return {f"{name}.{key}": back(value) for key, value in ends.items()}


def at_horizon(arms, day):
    """R's limits are Wald's, from the variances that ours are built on."""
    found, risks, lost = {}, [], []
    for name, (time, event, died, weights) in arms.items():
        arm = Arm(time, event, died, weights)
        for key, options in {
            "risk": {},
            "death_risk": {"of_death": True},
            "rmtl": {"lost": True},
            "death_rmtl": {"of_death": True, "lost": True},
        }.items():
            (mean, variance), days = arm.mean(day, **options), day if "lost" in options else 1
            found |= {f"{name}.{key}": days * mean, f"{name}.{key}_se": days * variance**0.5}
        found[f"{name}.one_minus_km"] = Arm(time, event, died & False, weights).mean(day)[0]
        risks.append(arm.proportion(day).limits)
        lost.append(arm.time_lost(day).limits)
    for key, both, days in (("risk", risks, 1), ("rmtl", lost, day)):
        se = found[f"{key}_difference.se"] = math.hypot(*(found[f"{a}.{key}_se"] for a in arms))
        ours = absolute.difference(*both)
        found |= wald(f"{key}_difference", days * ours.estimate, se)
        assert day < 365 or days * (ours.ub - ours.lb) == approx(2 * Z_95 * se, rel=0.1)
    se = math.hypot(*(found[f"{a}.risk_se"] / found[f"{a}.risk"] for a in arms))
    ours = absolute.ratio(*risks)
    found |= wald("risk_ratio", math.log(ours.estimate), se, math.exp) | {"risk_ratio.se_log": se}
    assert day < 365 or math.log(ours.ub / ours.lb) == approx(2 * Z_95 * se, rel=0.1)
    gap = found["target.one_minus_km"] - found["comparator.one_minus_km"]
    return found | {"one_minus_km_difference": gap}


@pytest.mark.parametrize("cohort", ["cohort_ordinary", "cohort_death_differs"])
@pytest.mark.parametrize("weighting", ["unweighted", "att"])
def test_every_figure_of_two_arms_is_that_of_r(shared, expected, cohort, weighting):
    table = pd.read_csv(shared / f"reference/competing_risks/{cohort}.csv")
    time, code, treated = (table[name].to_numpy() for name in ("time", "event", "treatment"))
    weights = table.weight.to_numpy() if weighting == "att" else np.ones(time.size)
    arms = {
        name: (time[rows], code[rows] == 1, code[rows] == 2, weights[rows])
        for name, rows in (("target", treated == 1), ("comparator", treated == 0))
    }
    ours = {
        f"horizons.{day}.{key}": value
        for day in (30, 90, 365, 730)
        for key, value in at_horizon(arms, day).items()
    }
    given = weights if weighting == "att" else None
    for name, cause in (("cause_specific_event", 1), ("cause_specific_death", 2), ("fine_gray", 1)):
        events = (code == cause).astype(int)
        outcomes = Outcomes("cox", treated == 1, events, time, np.arange(time.size), weights=given)
        outcomes = outcomes.with_deaths(code == 2) if name == "fine_gray" else outcomes
        estimate = estimate_ratio(outcomes)
        information, score_variance = sandwich(outcomes, estimate.log_rr)
        figures = {"log_hr": estimate.log_rr, "hr": math.exp(estimate.log_rr)}
        figures |= {"se_robust": score_variance**0.5 / information, "se_model": information**-0.5}
        ours |= {f"{name}.{key}": value for key, value in figures.items()}
        assert estimate.se_log_rr == approx(figures["se_robust"], rel=0.05)
    prefix = f"{cohort}.{weighting}."
    wanted = [key for key in expected["figures"] if key.startswith(prefix) and "cmprsk" not in key]
    assert len(wanted) > 120
    for key in wanted:
        theirs = expected["figures"][key]
        assert ours[key.removeprefix(prefix)] == approx(theirs["value"], abs=theirs["tolerance"]), (
            key
        )


def test_e_values_are_those_of_the_published_package(expected):
    for case in expected["e_values"]:
        ratios = np.array([[case["estimate"]], [case["lb"]], [case["ub"]]], float)
        if case["rare"] is False:
            ratios = as_risk_ratio(ratios, case["measure"].removesuffix("_ratio"))
        wanted = [case[key] for key in ("risk_ratio", "e_value", "e_value_limit")]
        assert np.ravel([ratios[0], *e_values(*ratios)]) == approx(wanted, abs=case["tolerance"])


def test_an_arm_without_events_has_the_e_value_of_its_one_limit():
    own, limit = e_values(np.full(2, np.nan), np.array([1.8, 0]), np.array([np.inf, 3]))
    assert np.isnan(own).all()
    assert limit == approx([3, 1])


def test_in_strata_the_dead_stay_only_in_their_own_risk_sets():
    random = np.random.default_rng(1)
    time, code, strata = (random.integers(*span, 120) for span in ((1, 15), (0, 3), (0, 25)))
    treated, event = random.random(120) < 0.5, code == 1
    outcomes = Outcomes("cox", treated, 1 * event, time, np.arange(120), strata)
    outcomes = outcomes.with_deaths(code == 2)
    log_rr, followed, score = estimate_ratio(outcomes).log_rr, outcomes.followed, 0.0
    for i in np.flatnonzero(event):
        share = np.where(time >= time[i], 1, (code == 2) * followed[i] / followed)
        risk = share * (strata == strata[i]) * np.exp(log_rr * treated)
        score += treated[i] - risk @ treated / risk.sum()
    assert score == approx(0, abs=1e-7)
    residuals = outcomes.model().evaluate(log_rr * treated)[1]
    assert [residuals.sum(), residuals @ treated] == approx([0, 0], abs=1e-7)


@pytest.mark.parametrize("events", [(0, 0), (0, 7), (7, 0), (1, 1), (9, 2), (60, 20), (200, 190)])
@pytest.mark.parametrize("bias", [Interval(0, 0, 0), Interval(0.3, -0.1, 0.8)])
def test_a_difference_and_its_ratio_agree_on_whether_there_is_an_effect(events, bias):
    target, other = (Proportion(n / 200, 200) for n in events)
    mended = absolute.without_bias(other, bias)
    gap, times = (f(target.limits, mended) for f in (absolute.difference, absolute.ratio))
    assert -1 <= gap.lb <= gap.estimate <= gap.ub <= 1
    assert (gap.lb > 0, gap.ub < 0) == (times.lb > 1, times.ub < 1)
    assert (times.lb == 0, times.ub == math.inf) == (not events[0], not events[1])
    if not bias.ub:
        assert vars(mended) == approx(vars(other.limits), abs=1e-9)


def test_controls_without_events_in_an_arm_still_pull_the_null():
    events = np.array([(5, 5)] * 8 + [(6, 0)] * 8, float)
    fits = [
        absolute.fit_bias(each / 1e4, np.full(each.shape, 1e4), [None] * len(each), "integrated")
        for each in (events[:8], events)
    ]
    assert fits[0].null.mean == approx(0, abs=0.01)
    assert fits[1].null.mean > 0.7


def test_an_average_of_like_groups_is_as_precise_as_all_their_people():
    mean = Proportion.averaged([Proportion(0.1, 300), Proportion(0.1, 100)], np.array([3.0, 1]))
    assert (mean.value, mean.size) == approx((0.1, 400))
    assert Proportion.averaged([Proportion(0, 100)] * 2, np.ones(2)).size == approx(200)


@pytest.mark.slow
def test_calibration_restores_the_coverage_that_unmeasured_confounding_takes():
    [found] = coverage(FrailWorld(people=3000, controls=20), [(0.3, 1)], studies=100)
    assert (found[:, 0] < 0.6).all()
    assert (found[:, 1] > 0.88).all()
