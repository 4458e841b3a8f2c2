"""Against meta, metafor, Cyclops and direct integration."""

import json
import math

import numpy as np
import pandas as pd
import pytest
from pytest import approx  # noqa: PT013

from ohdsi_lite.stats.meta import Curve, Evidence, pool
from ohdsi_lite.stats.meta.sites import hartung_knapp_se, q_profile, t_interval

FILES = {
    name: name
    for name in (
        *("book_uncalibrated", "book_calibrated", "heterogeneous", "homogeneous"),
        *("two_sites", "dominant_site", "missing_sites"),
    )
} | {"small_counts": "small_counts_sites"}


@pytest.fixture(scope="module")
def folder(shared):
    return shared / "reference" / "synthesis"


@pytest.fixture(scope="module")
def expected(folder):
    return json.loads((folder / "expected.json").read_text())


def sites_of(folder, name):
    rows = pd.read_csv(folder / f"{FILES[name]}.csv")
    return [Evidence(*pair) for pair in zip(rows.log_rr, rows.se_log_rr, strict=True)]


def figures(log_rr, se, interval, **more):
    ratios = dict(zip(("rr", "ci_95_lb", "ci_95_ub"), np.exp([log_rr, *interval]), strict=True))
    logs = {"log_rr": log_rr, "se_log_rr": se, "log_lb": interval[0], "log_ub": interval[1]}
    return logs | ratios | more


def figures_of(pooled):
    return figures(pooled.log_rr, pooled.se_log_rr, pooled.interval, p=pooled.p, tau2=pooled.tau2)


def assert_has(found, wanted, tolerance):
    for key, value in wanted.items():
        close = approx(np.array(value, float), abs=tolerance, rel=1e-10, nan_ok=True)
        assert np.array(found[key]) == close, key


def assert_posterior(pooled, wanted):
    for name, summaries in wanted.items():
        marginal = getattr(pooled.posterior, name)
        found = {key: getattr(marginal, key.replace("hdi", "highest_density")) for key in summaries}
        assert_has(found, summaries, 2e-3)


def arrays(sites):
    log_rr, se = np.array([(site.log_rr, site.se) for site in sites if site.estimated]).T
    return log_rr, se**2


@pytest.mark.parametrize("name", FILES)
def test_dersimonian_laird_and_fixed_effect(folder, expected, name):
    wanted = expected[name].get("normal_approximation", expected[name])
    sites = sites_of(folder, name)
    pooled = pool(sites, "dl")
    assert (len(sites), pooled.n_sites) == (wanted["n_rows"], wanted["n_used"])
    between, spread = pooled.heterogeneity, math.sqrt(pooled.tau2 + pooled.se_log_rr**2)
    tau2_interval, i2_interval = q_profile(*arrays(sites))
    solved = {"tau2_ci_q_profile": tau2_interval, "i2_ci_q_profile": i2_interval}
    found = figures_of(pooled) | {
        "q": between.q,
        "q_df": between.df,
        "q_p": between.p,
        "i2": between.i2,
        "i2_ci_higgins_thompson": between.i2_interval,
        "log_prediction_t_k_minus_1": pooled.prediction,
        "log_prediction_t_k_minus_2": t_interval(pooled.log_rr, spread, pooled.n_sites - 2),
        "log_prediction_normal": t_interval(pooled.log_rr, spread, math.inf),
        "weights": pooled.weights,
    }
    closed = {k: v for k, v in wanted["dersimonian_laird"].items() if k not in solved}
    assert_has(found, closed, 1e-8)
    assert_has(solved, {key: wanted["dersimonian_laird"][key] for key in solved}, 1e-4)
    assert_has(figures_of(pool(sites, "fixed")), wanted["fixed_effect"], 1e-8)


@pytest.mark.parametrize("name", list(FILES)[:-1])
def test_reml_hartung_knapp_and_bayesian(folder, expected, name):
    from scipy.stats import t

    wanted, sites = expected[name], sites_of(folder, name)
    assert_has(figures_of(pool(sites, "reml")), wanted["reml"], 1e-4)
    assert_has(figures_of(pool(sites, "reml-hk")), wanted["reml_hartung_knapp_floored"], 1e-4)
    log_rr, variances = arrays(sites)
    for method, key, tolerance in (("dl", "dersimonian_laird", 1e-8), ("reml", "reml", 1e-4)):
        pooled, df = pool(sites, f"{method}-hk"), len(log_rr) - 1
        mean, se = pooled.log_rr, hartung_knapp_se(log_rr, variances + pooled.tau2)
        p = 2 * t.sf(abs(mean) / se, df)
        unfloored = figures(mean, se, t_interval(mean, se, df), p=p, tau2=pooled.tau2)
        assert_has(unfloored, wanted[f"{key}_hartung_knapp"], tolerance)
        assert pooled.se_log_rr == approx(max(se, wanted[key]["se_log_rr"]), abs=tolerance)
    assert_posterior(pool(sites, "bayesian"), wanted["bayesian"])


@pytest.mark.parametrize("name", ["book_uncalibrated", "book_calibrated"])
def test_the_books_forest_plots(folder, expected, name):
    pooled = pool(sites_of(folder, name), "dl")
    found = figures_of(pooled) | {"i2": pooled.heterogeneity.i2}
    assert_has(found, expected[name]["published"], 0.01)


@pytest.mark.parametrize("step", [1, 5], ids=["all points", "as few as a bundle holds"])
def test_profiles_give_the_pooled_datas_answer(folder, expected, step):
    rows, wanted = pd.read_csv(folder / "small_counts_profiles.csv"), expected["small_counts"]
    rows = rows if step == 1 else rows[rows.log_rr.abs() < 3.01]
    sites = [
        Evidence(curve=Curve.through(*site[["log_rr", "log_likelihood"]].to_numpy()[::step].T))
        for _, site in rows.groupby("database")
    ]
    fixed = pool(sites, "fixed")
    assert (round(fixed.log_rr, 3), fixed.n_sites) == (0.892, 9)
    assert fixed.log_rr == approx(wanted["pooled_data_log_rr_survival"], abs=2e-3)
    for key in ("pooled_data", "summed_profiles"):
        assert_has(figures_of(fixed), wanted[key], 2e-3)
    assert_has(figures_of(fixed), wanted["evidence_synthesis_grid"], 0.05)
    assert fixed.interval[0] < wanted["simulated_log_rr"] < fixed.interval[1]
    assert_posterior(pool(sites), wanted["bayesian_exact_likelihood"])


def test_normal_approximations_of_small_counts_are_biased(folder, expected):
    sites = sites_of(folder, "small_counts")
    assert round(pool(sites, "dl").log_rr, 2) == 1.21
    wanted = expected["small_counts"]["bayesian_normal_approximation"]
    assert_posterior(pool(sites, "bayesian"), wanted)
