"""The settings that published case series use: samples of cases, shrunken splines, and cuts."""

import math

import numpy as np
import pytest
from scipy.optimize import minimize

from ohdsi_lite.stats.events import Events
from ohdsi_lite.stats.factor_lasso import ShrunkenTerms
from ohdsi_lite.stats.factor_poisson import Factor, FactorFit, FactorPoisson
from tests.designs.sccs.series import events, from_spans, prepare, simulated


def effect(data, outcome, **settings):
    return prepare(data, **settings).sample(outcome).estimate(detailed=True)


def series(seed, strength, strata=300, months=12):
    """Rows of months, with an exposure that gathers in the later ones."""
    rng = np.random.default_rng(seed)
    stratum, month = np.divmod(np.arange(strata * months), months)
    exposed = (rng.random(month.size) < 0.05 + 0.03 * month).astype(np.int64)
    basis = np.column_stack([np.cos(k * np.arange(months) / 4) for k in range(1, 6)])
    counts = rng.poisson(0.3 * np.exp(0.5 * exposed + strength * basis[month, 0]))
    factors = [Factor(exposed, np.array([[0.0], [1.0]])), Factor(month, basis)]
    return (stratum, counts, np.ones(month.size)), factors


@pytest.mark.parametrize("penalty", [0.5, 20, 5000])
def test_shrunken_terms_are_those_that_a_general_optimiser_finds(penalty):
    rows, factors = series(0, 0.4)
    x = np.hstack([factor.terms[factor.level] for factor in factors]).reshape(300, 12, 6)
    counts = rows[1].reshape(300, 12)

    def loss(split):  # each penalised term is a positive part less a negative one
        eta = x @ np.append(split[0], split[1:6] - split[6:])
        share = eta - np.log(np.exp(eta).sum(axis=1, keepdims=True))
        return penalty * split[1:].sum() - (counts * share).sum()

    bounds = [(None, None)] + [(0, None)] * 10
    best = minimize(loss, np.zeros(11), method="SLSQP", bounds=bounds, tol=1e-12).x
    terms = ShrunkenTerms(*rows, factors)
    expected = np.append(best[0], best[1:6] - best[6:])
    assert terms.coefficients(penalty) == pytest.approx(expected, abs=2e-4)
    refitted = FactorFit(FactorPoisson(*rows, terms.at(penalty)))
    assert refitted.estimate(0, with_profile=False).log_rr == pytest.approx(best[0], abs=2e-4)


def test_cross_validation_keeps_a_real_trend_and_shrinks_noise_away():
    def fitted(seed, strength):
        rows, factors = series(seed, strength)
        terms = ShrunkenTerms(*rows, factors)
        return terms.coefficients(terms.choose_penalty(seed))

    real, noise = (np.array([fitted(seed, each) for seed in range(10)]) for each in (0.8, 0))
    assert real[:, :2].mean(axis=0) == pytest.approx([0.5, 0.8], abs=0.08)
    assert (noise[:, 1:] == 0).mean() > 0.7


def test_a_wide_prior_gives_the_plain_splines_and_a_narrow_one_none():
    periods, eras, happened = simulated(1, shape=lambda day, _: np.exp(day / 400))
    data, outcome = from_spans(periods, eras), Events.of(*np.nonzero(happened))
    splines = {"splines": ["calendar_time"]}
    for variance, like in ((1e9, splines), (1e-9, {})):
        shrunk = effect(data, outcome, spline_penalty="lasso", spline_variance=variance, **splines)
        plain = effect(data, outcome, **like).estimate
        assert (shrunk.estimate.log_rr, shrunk.estimate.log_ub) == pytest.approx(
            (plain.log_rr, plain.log_ub), abs=1e-3
        )


def test_samples_are_of_whole_cases_and_thinning_spares_the_exposed():
    periods, eras, happened = simulated(2)
    data, outcome = from_spans(periods, eras[:100]), Events.of(*np.nonzero(happened))
    exposed, cases = happened[:100].any(axis=1).sum(), happened.any(axis=1).sum()
    sampled = effect(data, outcome, max_cases=120)
    assert sampled.counts["comparator_subjects"] == 120
    assert [row["cases"] for row in sampled.tables["sccs_attrition"][-2:]] == [cases, 120]
    thinned = effect(data, outcome, splines=["season"], spline_cases=50).counts
    assert thinned["target_subjects"] == exposed
    assert exposed + 20 < thinned["comparator_subjects"] <= exposed + 50
    roomy = effect(data, outcome, max_cases=1000, spline_cases=50)
    assert roomy.counts == effect(data, outcome).counts


def test_time_is_cut_to_the_target_s_use_to_rounded_ages_and_to_a_known_sex():
    periods, eras = [(0, 0, 999), (1, 0, 999)], [(0, 100, 199), (1, 500, 599)]
    data, outcome = from_spans(periods, eras, birth_day=-6500), events((0, 150), (0, 300))

    def days(**settings):
        counts = effect(data, outcome, **settings).counts
        return counts["target_days"] + counts["comparator_days"]

    assert days(exposure_period=True) == 500
    assert days(exposure_period=True, study_end="1971-01-01") == 266
    # 18 years are 6574.5 days, which R rounds to the even number.
    assert (days(min_age=18), days(min_age=18, rounded_ages=True)) == (925, 926)
    assert days(known_sex=True) == 1000
    data.periods.loc[0, "gender_concept_id"] = 0
    assert prepare(data, known_sex=True).sample(outcome).diagnose(detailed=False).not_estimable
    assert math.isfinite(effect(data, outcome).estimate.log_rr)
