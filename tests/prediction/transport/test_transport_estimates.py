"""The estimators and their intervals, against cases worked on paper and known truths."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from statsmodels.imputation.mice import MICEData

from ohdsi_lite import transport
from ohdsi_lite.prediction.transport.stats.estimation import Risks
from ohdsi_lite.prediction.transport.stats.missing import impute
from ohdsi_lite.prediction.transport.stats.sample import Clusters
from ohdsi_lite.stats.newton import Regression
from testbed.populations import TARGET_AUC, TARGET_BRIER, pair, sample

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("columns", [["risk"], ["risk", "group"]])
def test_the_brier_score_squares_risks_and_not_their_classes(columns):
    source = pd.DataFrame(
        {
            "risk": [0.2] * 80 + [0.5] * 20,
            "group": ["low"] * 80 + ["high"] * 20,
            "outcome": [1] * 16 + [0] * 64 + [1] * 10 + [0] * 10,
        }
    )
    target = pd.DataFrame({"risk": [0.2, 0.5] * 50, "group": ["low", "high"] * 50})
    found = transport(source, target[columns], bootstrap=0).estimates
    assert found["brier_source"].estimate == pytest.approx(0.178)
    for name in ("iow", "iow_normalised", "outcome_model", "doubly_robust"):
        assert found[f"brier_{name}"].estimate == pytest.approx(0.205)


def test_pairs_agree_with_counting_each_one():
    rng = np.random.default_rng(0)
    risk, weight, chance = rng.integers(8, size=60) / 8, rng.random(60), rng.random(60)
    each = np.outer(weight * chance, weight * (1 - chance)) * (1 - np.eye(60))
    ordered = (np.sign(risk[:, None] - risk) + 1) / 2
    assert Risks(risk).pairs(weight, chance) == pytest.approx([(each * ordered).sum(), each.sum()])


def test_weighted_logistic_regression_agrees_with_statsmodels_whatever_the_scale():
    source, names = pair()[0], ["x1", "x2", "x3"]
    columns, weight = source[names].to_numpy() * [1e6, 1e-4, 1] + 50, np.exp(source.x1.to_numpy())
    model = Regression(columns)
    ours = model.named(model.logistic(source.outcome.to_numpy(), weight), names)
    theirs = sm.GLM(
        source.outcome, sm.add_constant(source[names]), sm.families.Binomial(), var_weights=weight
    ).fit()
    assert np.multiply([ours[n] for n in names], [1e6, 1e-4, 1]) == pytest.approx(theirs.params[1:])


def test_redundant_columns_change_nothing():
    tables = pair()
    padded = [table.assign(twice=2 * table.x1, same=7) for table in tables]
    plain, found = (transport(*each, bootstrap=0).estimates for each in (tables, padded))
    for name, value in plain.items():
        assert found[name].estimate == pytest.approx(value.estimate, abs=1e-7)


def test_intervals_cover_the_truth():
    found = [transport(*pair(500, 300, seed), bootstrap=100).estimates for seed in range(20)]
    for name, truth in (("brier_doubly_robust", TARGET_BRIER), ("auc_iow", TARGET_AUC)):
        intervals = [each[name] for each in found]
        assert sum(each.lb < truth < each.ub for each in intervals) >= 16
        error = np.mean([each.ub - each.lb for each in intervals]) / 3.92
        assert 0.6 < error / np.std([each.estimate for each in intervals], ddof=1) < 1.6


def test_the_order_of_rows_and_columns_changes_nothing():
    source, target = pair()
    target.loc[::7, "x1"] = source.loc[::9, "x3"] = np.nan
    options = {"impute": 2, "tailor": True, "bootstrap": 100}
    shuffled = [table.sample(frac=1, random_state=1).iloc[:, ::-1] for table in (source, target)]
    first, second = (transport(*each, **options).estimates for each in ((source, target), shuffled))
    for name, value in first.items():
        assert second[name].as_record() == pytest.approx(value.as_record(), abs=1e-8)
    assert transport(source, target, **options, seed=1).estimates != first


def test_a_subgroup_is_analysed_as_if_alone_and_one_without_events_is_told():
    source, target = pair()
    result = transport(source, target, by="x3", bootstrap=0)
    alone = transport(source.query("x3 == 1"), target.query("x3 == 1"), bootstrap=0)
    for name, value in alone.estimates.items():
        assert result.subgroups["x3 = 1"].estimates[name].estimate == pytest.approx(value.estimate)
    source.loc[source.x3 == 1, "outcome"] = 0
    result = transport(source, target, by="x3", bootstrap=0)
    assert list(result.subgroups) == ["x3 = 0"]
    assert "no estimate for x3 = 1: none of the source's" in result.notices[0]


def test_poor_overlap_changes_the_headline_and_says_why():
    source, target = pair(3000, 1500)
    assert list(transport(source, target, bootstrap=0).headline) == ["brier_iow", "auc_iow"]
    narrow = source.query("x2 > -1")
    result = transport(narrow, target, bootstrap=0)
    assert list(result.headline) == ["brier_doubly_robust", "auc_doubly_robust"]
    outside = ~target.x2.between(narrow.x2.min(), narrow.x2.max())
    assert result.overall.overlap.reasons[0].startswith(
        f"{outside.mean():.0%} of the target has x2"
    )
    inside = transport(narrow, target, within="x2", bootstrap=0)
    assert inside.overall.counts["target"] == (~outside).sum()
    assert inside.overall.overlap.grade == "good"


def test_a_covariate_in_other_units_leaves_no_headline():
    source, target = pair()
    result = transport(source, target.assign(x1=target.x1 + 40), bootstrap=100)
    assert (result.headline, result.overall.overlap.grade) == ({}, "none")


def test_a_predictor_that_the_tables_lack_shows_as_unbalanced_risk():
    result = transport(*pair(3000, 1500), ignore="x1", bootstrap=0)
    assert result.overall.overlap.reasons[0].startswith("After weighting, risk still differs")


def test_survey_units_give_the_textbook_variance_even_with_two_a_stratum():
    rng = np.random.default_rng(0)
    totals = rng.normal(size=(15, 2))
    clusters = Clusters.of(np.repeat(np.arange(15), 2), np.tile([0, 1], 15))
    draws = [clusters.redraw(rng) @ totals.ravel() for _ in range(1500)]
    assert np.var(draws) == pytest.approx((np.diff(totals) ** 2).sum(), rel=0.1)


@pytest.mark.parametrize("strata", [[1, 1, 2], [1, 2, 3], [1, 1, 2, 3]])
def test_strata_of_one_unit_are_merged(strata):
    clusters = Clusters.of(np.array(strata), np.arange(len(strata)))
    assert np.bincount(clusters.stratum_of_unit).min() >= 2


def test_a_clustered_target_widens_the_interval():
    source, target = pair(3000, 600)
    clustered = target.assign(PSU=pd.qcut(target.x1, 6, labels=False))
    plain, wide = (
        transport(source, each, bootstrap=100).estimates["brier_outcome_model"]
        for each in (target, clustered)
    )
    assert wide.estimate == pytest.approx(plain.estimate)
    assert wide.ub - wide.lb > 1.5 * (plain.ub - plain.lb)


def test_imputation_mends_what_complete_cases_get_wrong_as_statsmodels_does():
    rng, size = np.random.default_rng(0), 2000
    x, z = rng.normal(size=size), rng.binomial(1, 0.4, size)
    full = pd.DataFrame({"x": x, "z": z, "y": x + z + rng.normal(size=size)})
    gappy = full.copy()
    gappy[["x", "z"]] = full[["x", "z"]].mask(
        rng.random((size, 2)) < (0.6 * (full[["y"]] > 0.5)).values
    )

    def slopes(table):
        return sm.OLS(table.y, sm.add_constant(table[["x", "z"]])).fit().params[1:].to_numpy()

    ours = [pd.DataFrame(impute(sample(gappy, ["z"]), rng).columns) for _ in range(5)]
    chain, theirs = MICEData(gappy, rng=np.random.default_rng(0)), []
    for _ in range(5):
        chain.update_all(3)
        theirs.append(slopes(chain.data))
    found = np.array([slopes(table) for table in ours])
    assert found.mean(axis=0) == pytest.approx(slopes(full), abs=0.08)
    assert found.mean(axis=0) == pytest.approx(np.mean(theirs, axis=0), abs=0.08)
    assert (slopes(full) - slopes(gappy.dropna())).min() > 0.08
    assert found.std(axis=0).min() > 0
    assert set(ours[0].z) == {0, 1}
    assert ours[0].where(gappy.notna()).equals(gappy)


def test_imputed_categories_keep_their_shares():
    rng = np.random.default_rng(0)
    source, target = pair(600, 3000)
    for table in (source, target):
        table["grade"] = rng.choice(["a", "b", "c"], len(table), p=[0.2, 0.5, 0.3])
    people = sample(target.assign(grade=pd.factorize(target.grade, sort=True)[0]))
    people.levels["grade"] = ("a", "b", "c")
    people.columns["grade"][:1500] = np.nan
    drawn = impute(people, rng).columns["grade"][:1500].astype(int)
    assert np.bincount(drawn) / 1500 == pytest.approx([0.2, 0.5, 0.3], abs=0.06)
