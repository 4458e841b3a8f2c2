import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

from ohdsi_lite.core import LikelihoodProfile
from ohdsi_lite.stats.calibration import cross_validate, fit_calibration
from ohdsi_lite.stats.profile import GRID
from tests.stats.calibration.examples import negatives

pytestmark = pytest.mark.slow


def clustered(rng, clusters, shared, count=50, sd=0.3, se=0.1):
    cluster = np.arange(count) % clusters
    common, own = rng.normal(size=clusters)[cluster], rng.normal(size=count)
    bias = sd * (np.sqrt(shared) * common + np.sqrt(1 - shared) * own)
    return negatives(rng.normal(bias, se), se).assign(cluster=cluster)


@pytest.mark.parametrize("clusters", [3, 5, 10])
def test_relatives_with_one_bias_give_the_t_prediction_of_their_means(clusters):
    controls = clustered(np.random.default_rng(0), clusters, 1, se=1e-3)
    means = controls.groupby("cluster").log_rr.mean()
    expected = stats.t(clusters - 1, means.mean(), means.std() * np.sqrt(1 + 1 / clusters))
    found = np.ravel(fit_calibration(controls).significance_bounds(1e-3))
    assert found == pytest.approx(expected.interval(0.95), abs=0.005)


def test_the_null_agrees_with_a_plain_grid_of_multivariate_normal_likelihoods():
    rng = np.random.default_rng(0)
    controls = clustered(rng, 6, 0.5, 24).assign(se_log_rr=rng.uniform(0.05, 0.3, 24))
    controls["cluster"] = controls.cluster.where(controls.cluster < 5)
    y, se, cluster = controls[["log_rr", "se_log_rr", "cluster"]].to_numpy().T
    weights, tails = [], []
    for sd in np.arange(0.01, 2, 0.02):
        for shared in np.cos((np.arange(30) + 0.5) * np.pi / 60) ** 2:
            alike = np.maximum(shared * (cluster[:, None] == cluster), np.eye(24))
            inverse = np.linalg.inv(sd**2 * alike + np.diag(se**2))
            mean = (inverse @ y).sum() / inverse.sum()
            fit = np.linalg.slogdet(inverse)[1] - (y - mean) @ inverse @ (y - mean)
            weights.append(np.exp(fit / 2) / np.sqrt(inverse.sum()))
            tails.append(special.ndtr((mean - 0.5) / np.sqrt(sd**2 + 1 / inverse.sum() + 0.01)))
    found = fit_calibration(controls).one_sided(0.5, 0.1).cal_p_upper[0]
    assert found == pytest.approx(np.average(tails, weights=weights), rel=0.02)


@pytest.mark.parametrize("clusters", [3, 5])
def test_type_1_error_holds_only_if_the_clusters_are_known(clusters):
    rng, errors = np.random.default_rng(0), []
    for _ in range(400):
        controls = clustered(rng, clusters, 0.9)
        fits = map(fit_calibration, (controls, controls.drop(columns="cluster")))
        bounds = np.array([fit.significance_bounds(0.1) for fit in fits])[..., 0]
        errors.append(1 - np.diff(special.ndtr(bounds / np.hypot(0.3, 0.1))).ravel())
    known, unknown = np.mean(errors, axis=0)
    assert 0.02 < known < 0.06 < 0.09 < unknown


def test_a_control_is_tested_without_its_cluster_and_ml_fits_as_if_there_were_none():
    controls = clustered(np.random.default_rng(0), 5, 0.5)
    own = controls.cluster == 0
    expected = fit_calibration(controls[~own]).apply(controls.log_rr[own], controls.se_log_rr[own])
    pd.testing.assert_frame_equal(cross_validate(controls)[own][expected.columns], expected)
    fits = [fit_calibration(t, method="ml") for t in (controls, controls.drop(columns="cluster"))]
    assert fits[0] == fits[1]
    assert fits[0].credible_null()["sd"] == pytest.approx(fits[1].credible_null()["sd"])


def test_small_p_values_hold_where_bias_has_heavy_tails():
    # Under a normal model this bias gives 1.7% at 1% and 0.45% at 0.1%, much as real controls do.
    rng, p = np.random.default_rng(0), []
    for _ in range(400):
        y = rng.normal(0.2 * rng.standard_t(7, 350), 0.1)
        p.extend(fit_calibration(negatives(y[:50], 0.1)).apply(y[50:], np.full(300, 0.1)).cal_p)
    assert 0.04 < np.mean(np.less(p, 0.05)) < 0.06
    assert np.mean(np.less(p, 0.01)) < 0.01
    assert np.mean(np.less(p, 0.001)) < 0.001


@pytest.mark.parametrize("floor", [0.05, 0.5])
def test_profiles_that_level_off_give_the_null_of_their_exact_likelihoods(floor):
    rng = np.random.default_rng(0)
    exact, events = rng.normal(0.2, 0.3, 8), rng.integers(0, 4, (40, 2))

    def likelihood(x):
        share = special.expit(x)
        return floor + share ** events[:, :1] * (1 - share) ** events[:, 1:] * 4

    wide = np.linspace(-12, 12, 2401)
    values = np.log(likelihood(GRID) / likelihood(wide).max(axis=1, keepdims=True))
    slopes = np.log(likelihood(GRID + 1e-6) / likelihood(GRID)) / 1e-6
    none = np.full((8, len(GRID)), np.nan)
    profiles = LikelihoodProfile(GRID, np.vstack([none, values]), np.vstack([none, slopes]))
    controls = negatives(np.append(exact, np.full(40, np.nan)), 0.15)
    null = fit_calibration(controls, profiles=profiles).null

    means, edges, weights = np.linspace(-1, 1.5, 50), np.linspace(0, 2, 51), []
    for sd in (edges[1:] + edges[:-1]) / 2:
        bias = stats.norm.pdf(wide[:, None], means, sd)
        normal = stats.norm.pdf(exact[:, None], means, np.hypot(sd, 0.15)).prod(axis=0)
        weights.append(normal * (likelihood(wide) @ bias / bias.sum(axis=0)).prod(axis=0))
    weights = np.array(weights) / np.sum(weights)
    median = np.interp(0.5, np.append(0, weights.sum(axis=1).cumsum()), edges)
    assert (null.mean, null.sd) == pytest.approx((np.sum(weights * means), median), abs=0.03)
