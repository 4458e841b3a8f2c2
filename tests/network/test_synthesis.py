"""Pooling as an evidence-synthesis file says, and the checks of a pool itself."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

from ohdsi_lite import InputError, check_study, combine, meta
from ohdsi_lite.io.progress import watching
from ohdsi_lite.network.pooling import pool_bundles
from ohdsi_lite.network.rules import synthesised
from ohdsi_lite.network.typed_csv import as_results
from ohdsi_lite.stats.meta import Evidence, Prior, pool
from ohdsi_lite.stats.meta.sites import pool_columns, pool_estimates
from ohdsi_lite.study.strategus.synthesis import read_syntheses
from testbed import sites
from testbed.commands import as_json
from testbed.specifications import small_specification

pytestmark = pytest.mark.slow

CONTROLS = {f"control {n}": (95 + 2 * n, 100) for n in range(6)}
AGREEING, DISAGREEING = [(200, 100), (190, 100), (105, 50)], [(400, 100), (100, 100), (50, 200)]
SOURCE = "evidenceSynthesisSource"


def network(events):
    return [
        sites.site(name, {"bleed": pair}, {k: (a + n, b) for k, (a, b) in CONTROLS.items()})
        for n, (name, pair) in enumerate(zip("abc", events, strict=True))
    ]


def analysis(number, kind, approximation="normal", source={}, **more):  # noqa: B006
    source = {"sourceMethod": "CohortMethod", "likelihoodApproximation": approximation} | source
    ids = {"evidenceSynthesisAnalysisId": number, "attr_class": [f"{kind}MetaAnalysis", "Other"]}
    return ids | {SOURCE: source} | more


def file_of(folder, *analyses, **thresholds):
    settings = {"evidenceSynthesisAnalysisList": analyses, "esDiagnosticThresholds": thresholds}
    module = {"module": "EvidenceSynthesisModule", "settings": settings}
    (folder / "es.json").write_text(json.dumps({"moduleSpecifications": [module]}))
    return folder / "es.json"


def pooled(bundles, file=None):
    rules = None
    if file:
        bundles, rules, _ = synthesised(bundles, read_syntheses(file)[0])
    with watching(None) as progress:
        tables = as_results(pool_bundles(bundles, "bayesian", progress, rules)[0])
    return tables["estimate"].query("true_rr.isna()"), tables


def failed(tables):
    return set(tables["pool_diagnostic"].query("status == 'fail'").name)


def changed(bundles, table, change):
    return [replace(b, tables=as_results(b.tables | {table: change(b)})) for b in bundles]


def test_each_synthesis_has_its_own_method_sites_and_rows(tmp_path):
    bundles = network([(260, 100), (190, 100), (105, 50)])
    file = file_of(
        tmp_path,
        analysis(1, "FixedEffects", source={"databaseIds": ["a", "c"]}),
        analysis(2, "RandomEffects"),
        analysis(3, "Bayesian", source={"analysisIds": 7}),
        i2Threshold=0.99,
    )
    rows = pooled(bundles, file)[0].set_index("analysis").log_rr
    given = pd.concat([b.tables["estimate"][:1] for b in bundles])[["site", "log_rr", "se_log_rr"]]
    assert rows.to_dict() == pytest.approx(
        {
            "main, synthesis 1": meta(given[given.site != "b"], method="fixed").log_rr,
            "main, synthesis 2": meta(given, method="reml").log_rr,
        }
    )


def test_check_vets_the_file_and_its_faults_do_not_stop_a_site(tmp_path):
    file = file_of(tmp_path, analysis(1, "Bayesian", robust=True))
    assert "robust" in as_json("check", file, exit_code=2)["faults"][0]
    whole = small_specification()
    whole["moduleSpecifications"] += json.loads(file.read_text())["moduleSpecifications"]
    assert any("robust" in each for each in check_study(whole).warnings)


def test_a_normal_approximation_leaves_out_an_empty_arm_and_a_grid_does_not(tmp_path):
    file = file_of(
        tmp_path, analysis(1, "FixedEffects"), analysis(2, "FixedEffects", "adaptive grid")
    )
    rows, _ = pooled(network([(200, 100), (100, 50), (0, 30)]), file)
    assert rows.rr.tolist() == pytest.approx([2, 300 / 180], rel=0.01)


@pytest.mark.parametrize("prior", [(2, 0.5), (0.1, 0.05), (10, 2), (0.1, 2), (10, 0.05)])
def test_any_allowed_prior_gives_the_posterior_of_a_plain_grid(prior):
    log_rr, se = np.array([0.9, 0.1, 0.5]), np.array([0.1, 0.2, 0.15])
    mu, tau = np.linspace(-12, 12, 6001)[:, None], (np.arange(400) + 0.5) / 400 * 5 * prior[1]
    density = norm.pdf(mu, 0, prior[0]) * norm.pdf(tau, 0, prior[1])
    for x, error in zip(log_rr, se, strict=True):
        density = density * norm.pdf(x, mu, np.hypot(error, tau))
    mass = density.sum(axis=1) / density.sum()
    expected = np.interp([0.025, 0.5, 0.975], mass.cumsum() - mass / 2, mu[:, 0])
    found = pool(list(map(Evidence, log_rr, se)), "bayesian", Prior(*prior))
    assert [found.interval[0], found.log_rr, found.interval[1]] == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    ("kind", "events", "thresholds", "failing"),
    [
        ("RandomEffects", AGREEING, {}, set()),
        ("RandomEffects", DISAGREEING, {}, {"i2"}),
        ("Bayesian", DISAGREEING, {}, {"tau"}),
        ("FixedEffects", DISAGREEING, {}, set()),
        (
            "FixedEffects",
            AGREEING,
            {"mdrrThreshold": 1.1, "easeThreshold": 0.001},
            {"mdrr", "ease"},
        ),
    ],
)
def test_a_pool_that_fails_a_threshold_is_withheld(tmp_path, kind, events, thresholds, failing):
    rows, tables = pooled(network(events), file_of(tmp_path, analysis(1, kind), **thresholds))
    assert failed(tables) == failing
    assert rows.rr.isna().all() == tables["pooled_estimate"].empty == bool(failing)


@pytest.mark.parametrize(("key", "check"), [("max_i2", "i2"), ("max_tau", "tau")])
def test_a_study_file_limits_its_pools_too(key, check):
    protocol = json.dumps(sites.PROTOCOL | {"pooling": {key: 0.5}})
    for events, failing in ((AGREEING, set()), (DISAGREEING, {check})):
        bundles = changed(
            network(events), "study", lambda b: b.tables["study"].assign(protocol=protocol)
        )
        rows, tables = pooled(bundles)
        assert (failed(tables), rows.rr.isna().all()) == (failing, bool(failing))


@pytest.mark.parametrize(("shared_difference", "failing"), [(0, set()), (0.25, {"balance"})])
def test_a_difference_that_no_site_can_tell_from_chance_fails_the_network(
    shared_difference, failing
):
    rng = np.random.default_rng(1)

    def balance(bundle):
        sdm = np.r_[shared_difference, rng.normal(0, 0.1, 199)]
        rows = pd.DataFrame({"covariate_id": range(200), "sdm_after": sdm, "se_after": 0.1})
        return rows.assign(site=bundle.site, **sites.IDS)

    def limited(bundle):
        row = sites.IDS | {"name": "shared_balance", "status": "pass", "threshold": 0.1}
        return pd.DataFrame([row])

    bundles = changed(
        changed(network(AGREEING), "covariate_balance", balance), "diagnostic", limited
    )
    assert 0.25 / 0.1 < -norm.ppf(0.05 / 400) < 0.25 / 0.1 * np.sqrt(3)
    rows, tables = pooled(bundles)
    assert (failed(tables), rows.rr.isna().all()) == (failing, bool(failing))


def test_many_quantities_are_pooled_as_one_is():
    values = np.array([[0.1, 0.5], [0.9, np.nan], [0.3, 0.52]])
    se = np.array([[0.1, 0.2], [0.2, np.nan], [0.3, 0.1]])
    for column, found in enumerate(zip(*pool_columns(values, se), strict=True)):
        known = ~np.isnan(values[:, column])
        one = pool_estimates(values[known, column], se[known, column], "dl")
        assert found == pytest.approx((one.log_rr, one.se_log_rr))


@pytest.mark.parametrize(
    ("given", "key"),
    [
        (analysis(1, "Bayesian", robust=True), "robust"),
        (analysis(1, "Bayesian", alpha=0.1), "alpha"),
        (analysis(1, "Bayesian", priorSd=[2, 50]), "priorSd"),
        (analysis(1, "Bayesian", somethingNew=3), "somethingNew"),
        (analysis(1, "Other"), "attr_class"),
        (analysis(1, "RandomEffects", "adaptive grid"), "likelihoodApproximation"),
        (analysis(1, "Bayesian", source={"sourceMethod": "Other"}), "sourceMethod"),
        (analysis(1, "Bayesian", source={"databaseIds": "z"}), "databaseIds"),
        (analysis(1, "Bayesian", controlType="exposure"), "controlType"),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(tmp_path, given, key):
    with pytest.raises(InputError, match=key):
        pooled(network(AGREEING), file_of(tmp_path, given))


def test_the_published_file_lets_a_site_of_hades_join_on_its_flags(shared, tmp_path):
    file = shared / "strategus" / "specs" / "template_synthesis.json"
    real = shared / "strategus" / "gibleed" / "operators_v6" / "results"
    as_json("combine", real, file, "--out", tmp_path)
    checks = as_json("query", tmp_path, "SELECT name, status FROM pool_diagnostic")
    roles = as_json("query", tmp_path, "SELECT role FROM pool_member WHERE role = 'joins'")
    assert len(roles) == 1
    assert {"name": "mdrr", "status": "fail"} in checks
    with pytest.raises(InputError, match="--method"):
        combine([real], out=tmp_path, synthesis=file, method="dl")
