"""The fits against independent ones, and the diagnostics against planted faults."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.sparse import csc_array

from ohdsi_lite.core import Check
from ohdsi_lite.designs.inputs import DrugEras
from ohdsi_lite.stats.conditional_lasso import SparseTerms
from ohdsi_lite.stats.events import Events
from ohdsi_lite.stats.factor_poisson import Factor, FactorFit, FactorPoisson
from ohdsi_lite.stats.penalised import penalised_likelihood
from ohdsi_lite.stats.profile import maximise
from ohdsi_lite.stats.regression import ConditionalPoisson
from ohdsi_lite.stats.splines import cyclic_basis
from testbed import series_worlds
from tests.designs.sccs.series import checks, from_spans, prepare, simulated

pytestmark = pytest.mark.slow


def sample_of(periods, eras, happened, **settings):
    return prepare(from_spans(periods, eras), **settings).sample(Events.of(*np.nonzero(happened)))


def test_fit_and_profile_equal_poisson_regression_with_a_term_for_each_person():
    periods, eras, happened = simulated(1, people=30, daily=0.01)
    settings = {"pre_exposure_days": [30], "end_of_observation_days": 30}
    sample = sample_of(periods, eras, happened, splines=["season", "age"], **settings)
    found = sample.estimate(detailed=False).estimate

    person, day = np.indices(happened.shape).reshape(2, -1)
    since = day - eras[person, 1]
    days = pd.DataFrame(
        {
            "person": person,
            "month": day.astype("datetime64[D]").astype("datetime64[M]").astype(int),
            "risk": (since >= 1) & (since <= 60),
            "before": (since >= -30) & (since < 0),
            "end": day >= 470,
        }
    )
    rows = days.assign(y=happened.ravel()).groupby(list(days)).y.agg(["sum", "size"]).reset_index()
    knots = np.quantile(days.month[happened.ravel()], np.linspace(0.01, 0.99, 5))
    age = rows.month.clip(knots[0], knots[-1])
    powers = [age, age**2, *(np.maximum(age - knot, 0) ** 2 for knot in knots[1:-1])]
    season = cyclic_basis((rows.month.to_numpy() + 0.5) / 12, 5)
    others = np.column_stack([rows.before, rows.end, season, *powers, np.eye(30)[rows.person]])

    def fit(terms, log_rr=0.0):
        offset = np.log(rows["size"]) + log_rr * rows.risk
        return sm.GLM(rows["sum"].to_numpy(), terms, sm.families.Poisson(), offset=offset).fit()

    best = fit(np.column_stack([rows.risk, others]))
    assert found.log_rr == pytest.approx(best.params[0], abs=1e-5)
    for bound in (found.log_lb, found.log_ub):
        assert best.llf - fit(others, bound).llf == pytest.approx(1.920729, abs=1e-4)
    at_zero = found.profile.log_likelihood[found.profile.log_rr == 0]
    assert at_zero == pytest.approx(fit(others).llf - best.llf, abs=1e-4)


def test_season_is_smooth_across_the_new_year():
    before, at, after = cyclic_basis(np.array([1 - 1e-4, 0, 1e-4]), 5)
    assert after - at == pytest.approx(at - before, abs=1e-6)
    assert np.abs(after - at).max() > 1e-4


def test_penalised_estimate_equals_that_of_the_general_solver():
    rng = np.random.default_rng(2)
    strata, on = np.repeat(np.arange(300), 8), rng.random((2400, 12)) < 0.2
    on[:, 1] |= on[:, 0] & (rng.random(2400) < 0.6)
    size = rng.integers(5, 50, 2400).astype(float)
    events = rng.poisson(size * 0.05 * np.exp(on[:, :3] @ [0.3, 0.8, -0.6]))
    on = on.astype(float)

    def factor(columns, charge=0.0):
        return Factor(np.arange(2400), on[:, columns], charge)

    model = FactorPoisson(strata, events, size, [factor([0])])
    terms = SparseTerms(
        strata, events, model.expected(FactorFit(model).coefficients), csc_array(on), 1
    )
    penalty = terms.choose_penalty(seed=1)
    coefficients = terms.coefficients(penalty)
    kept = np.flatnonzero(coefficients)
    assert {0, 1} <= set(kept)
    factors = [factor([0]), factor(kept + 1, penalty * np.sign(coefficients[kept]))]
    found = FactorFit(FactorPoisson(strata, events, size, factors)).estimate(0, with_profile=False)
    general = ConditionalPoisson(strata, events, size)
    expected = maximise(penalised_likelihood(general, on[:, 0], csc_array(on[:, 1:]), penalty))
    assert found.log_rr == pytest.approx(expected.log_rr, abs=1e-5)
    assert (found.log_lb, found.log_ub) == pytest.approx(
        (expected.log_lb, expected.log_ub), abs=1e-3
    )


def test_other_exposures_take_over_the_effect_of_a_companion_drug():
    def companion(day, start):
        return np.where((day > start + 20) & (day <= start + 100), 4, 1)

    periods, eras, happened = simulated(3, rr=1.0, shape=companion)
    data = from_spans(periods, eras)
    own = pd.DataFrame(eras, columns=["person", "start_day", "end_day"])
    other = own.assign(start_day=own.start_day + 20, end_day=own.start_day + 100, concept_id=2)
    taken = pd.concat([own.assign(concept_id=1), other]).sort_values("person")
    data = replace(data, other_drugs=DrugEras(taken, left_out=np.array([1])))
    plain, adjusted = (
        prepare(data, other_exposures=others)
        .sample(Events.of(*np.nonzero(happened)))
        .estimate(detailed=False)
        .estimate
        for others in (False, True)
    )
    assert plain.log_lb > 0.5
    assert adjusted.log_lb < 0 < adjusted.log_ub


@pytest.mark.parametrize(
    ("shape", "failing"),
    [
        (lambda day, start: 1, set()),
        (lambda day, start: np.where((day < start) & (day >= start - 30), 3, 1), {"pre_exposure"}),
        (lambda day, start: (day >= start) | (day < start - 30), {"pre_exposure"}),
        (lambda day, start: 1 + 0.6 * np.sin(day / 58), {"time_trend"}),
    ],
    ids=["nothing", "prompts exposure", "delays exposure", "seasonal"],
)
def test_planted_fault_fails_its_diagnostic_though_the_model_lacks_the_term(shape, failing):
    found = checks(sample_of(*simulated(4, people=1000, shape=shape)))
    assert {name for name, check in found.items() if check.status is Check.FAIL} == failing


def test_season_spline_mends_a_seasonal_outcome():
    world = simulated(4, people=1000, shape=lambda day, start: 1 + 0.6 * np.sin(day / 58))
    assert checks(sample_of(*world, splines=["season"]))["time_trend"].status is Check.PASS


def test_window_checks_do_not_move_with_the_effect():
    periods, eras, weak = simulated(5, latest_start=400, rr=1.0)
    strong = simulated(5, latest_start=400, rr=8.0)[2]
    before, after = (checks(sample_of(periods, eras, happened)) for happened in (weak, strong))
    for name in ("pre_exposure", "end_of_observation"):
        assert after[name].value == pytest.approx(before[name].value)


def test_the_effect_of_a_campaign_is_not_taken_for_a_trend():
    assert checks(sample_of(*simulated(5, latest_start=10, rr=8.0)))["time_trend"].status != "fail"


def test_checks_of_a_few_events_are_inconclusive_and_splines_are_left_out():
    world = simulated(1, daily=0.00006)
    assert 5 < world[2].sum() < 20
    plain, splined = (sample_of(*world, splines=s) for s in ([], ["season", "calendar_time"]))
    found = checks(splined)
    for name in ("pre_exposure", "end_of_observation", "time_trend"):
        assert found[name].status is Check.INCONCLUSIVE
    bounds = [each.estimate(detailed=False).estimate.log_ub for each in (plain, splined)]
    assert bounds[0] == pytest.approx(bounds[1])


def test_power_allows_for_what_the_splines_take():
    world = simulated(2, latest_start=30, rr=1.0)
    plain, splined = (checks(sample_of(*world, splines=s))["mdrr"] for s in ([], ["calendar_time"]))
    found = sample_of(*world, splines=["calendar_time"]).estimate(detailed=False).estimate
    assert math.log(splined.value) > 1.3 * math.log(plain.value)
    assert math.log(splined.value) == pytest.approx(2.8 * found.se_log_rr, rel=0.1)


@pytest.mark.parametrize("within", [0, 30])
def test_a_fixed_length_of_follow_up_is_not_taken_for_the_aftermath_of_events(within):
    scenario = replace(series_worlds.PLANTED[4], fixed_length_within=within, people=40_000)
    assert scenario.kills
    trials = np.array(list(series_worlds.trials_of(scenario, "event-dependent observation", 6, 1)))
    # The standard error of this mean is about 0.025.
    assert abs(trials[:, 0].mean()) < 0.075


def test_fatal_events_fail_the_check_and_the_correction_recovers_the_effect():
    periods, eras, happened = simulated(6, people=12_000, latest_start=100, daily=0.0002)
    rng = np.random.default_rng(6)
    person, day = np.nonzero(happened)
    fatal = rng.random(day.size) < 0.6
    waits = rng.exponential(10, fatal.sum()).astype(int)
    np.minimum.at(periods[:, 2], person[fatal], day[fatal] + waits)
    plain, corrected = (
        sample_of(periods, eras, happened, event_dependent_observation=correct)
        for correct in (False, True)
    )
    assert checks(plain)["end_of_observation"].status is Check.FAIL
    assert checks(corrected)["end_of_observation"].status is Check.PASS
    assert plain.estimate(detailed=False).estimate.log_ub < math.log(2)
    found = corrected.estimate(detailed=False).estimate
    assert found.log_lb < math.log(2) < found.log_ub


def test_dropping_out_that_ignores_the_event_needs_no_correction():
    periods, eras, happened = simulated(7, people=3000, daily=0.001)
    periods[:, 2] = np.minimum(np.random.default_rng(7).geometric(1 / 300, 3000), 499)
    plain, corrected = (
        sample_of(periods, eras, happened, event_dependent_observation=correct)
        .estimate(detailed=False)
        .estimate
        for correct in (False, True)
    )
    assert corrected.log_rr == plain.log_rr
