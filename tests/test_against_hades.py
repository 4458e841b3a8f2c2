"""Whole studies, against what CohortMethod 6.0.2 gives on the same data."""

import numpy as np
import pandas as pd
import pytest

import ohdsi_lite
from ohdsi_lite.designs.cohort_method import comparison
from ohdsi_lite.results.rows import estimate_columns
from ohdsi_lite.run.folder import select
from ohdsi_lite.stats.outcome_model import Outcomes, estimate_ratio
from ohdsi_lite.stats.power import minimum_detectable_ratio
from testbed.outputs import undrawn

pytestmark = pytest.mark.slow

COUNTS = {
    "target_subjects": "targetSubjects",
    "comparator_subjects": "comparatorSubjects",
    "target_outcomes": "targetOutcomes",
    "comparator_outcomes": "comparatorOutcomes",
    "target_days": "targetDays",
    "comparator_days": "comparatorDays",
}
OF_INTEREST = {"gi_bleed": 192671, "angioedema": 432791, "myocardial_infarction": 4329847}


def opened(study, cdm, out):
    with undrawn():
        ohdsi_lite.run_study(study, cdm=cdm, out=out)
    ohdsi_lite.unblind(out, reason="A test", override=True)
    return out


def table(out, sql, private=False):
    return select(out, sql, private=private).to_pandas()


def beside_hades(out, path):
    ours = ohdsi_lite.read_results(out)
    ours = ours[ours.parent_id.isna()]
    concept = ours.outcome_concept_id.fillna(ours.outcome.map(OF_INTEREST))
    hades = pd.read_csv(path)
    both = ours.assign(outcomeId=concept, adjustment=ours.analysis).merge(
        hades, on=["outcomeId", "adjustment"], suffixes=("", "_hades"), validate="1:1"
    )
    assert len(both) == len(hades)
    return both


def assert_same_estimates(rows):
    for ours, theirs in COUNTS.items():
        assert rows[ours].tolist() == rows[theirs].tolist(), ours
    # Where one arm has no event, HADES reports an arbitrary large number or nothing.
    usable = (rows.seLogRr < 5) & (rows.logRr.abs() < 10)
    np.testing.assert_allclose(rows.log_rr[usable], rows.logRr[usable], atol=1e-3, rtol=0)
    np.testing.assert_allclose(rows.se_log_rr[usable], rows.seLogRr[usable], atol=1e-3, rtol=0)
    return rows[~usable]


@pytest.fixture(scope="module")
def gibleed(shared, tmp_path_factory):
    study = shared / "cdm" / "gibleed_study"
    out = opened(study / "study.toml", shared / "cdm" / "gibleed", tmp_path_factory.mktemp("out"))
    return beside_hades(out, study / "hades_estimates.csv")


def test_gibleed_crude_rows_equal_hades(gibleed):
    unusable = assert_same_estimates(gibleed[gibleed.analysis == "crude"])
    assert unusable[["outcome", "status"]].to_numpy().tolist() == [
        ["Osteoporosis", "not_estimable"]
    ]


def test_gibleed_stratified_ratio_is_near_hades(gibleed):
    row = gibleed[(gibleed.analysis == "stratified") & (gibleed.outcome == "gi_bleed")]
    assert row.rr.item() == pytest.approx(1.08, abs=0.02)


@pytest.fixture(scope="module")
def reference(shared):
    return shared / "workload" / "hades" / "small"


@pytest.fixture(scope="module")
@undrawn()
def with_hades_scores(shared, reference, small_workload, tmp_path_factory):
    scores = pd.read_csv(reference / "persons.csv").propensityScore
    fit = comparison.fit_propensity
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            comparison,
            "fit_propensity",
            lambda *given: fit(*given) | {"rows": pd.DataFrame({"score": scores})},
        )
        study = shared / "workload" / "study.toml"
        return opened(study, small_workload, tmp_path_factory.mktemp("out"))


def test_workload_estimates_equal_hades_given_its_scores(with_hades_scores, reference):
    unusable = assert_same_estimates(beside_hades(with_hades_scores, reference / "estimates.csv"))
    assert len(unusable) == 6
    # HADES fails on a likelihood that peaks at exactly 0; the other five have no finite estimate.
    (finite,) = unusable[unusable.rr.notna()].itertuples()
    assert finite.outcomeId == 2009000470
    bounds = np.log([finite.rr, finite.ci_95_lb, finite.ci_95_ub])
    np.testing.assert_allclose(bounds, [0, -1.045, 1.007], atol=1e-3)


def test_workload_sets_and_strata_equal_hades(with_hades_scores, reference):
    hades = pd.read_csv(reference / "persons.csv")
    sql = "SELECT * FROM propensity_score ORDER BY subject_id"
    ours = dict(list(table(with_hades_scores, sql, private=True).groupby("analysis")))
    assert ours["matched"].subject_id.tolist() == hades.subjectId.tolist()
    assert ours["matched"].treated.tolist() == (hades.treatment == 1).tolist()
    assert (ours["stratified"].stratum + 1).tolist() == hades.psStratumId.tolist()
    # Sets are compared by their members: equal distances can number them in another order.
    our_sets, their_sets = (
        pd.factorize(s)[0] for s in (ours["matched"].stratum, hades.matchStratumId)
    )
    assert our_sets.tolist() == their_sets.tolist()


@pytest.mark.parametrize("analysis", ["matched", "stratified"])
def test_workload_balance_equals_hades(with_hades_scores, reference, analysis):
    hades = pd.read_csv(reference / f"balance_{analysis}.csv.gz")
    sql = f"SELECT * FROM covariate_balance WHERE analysis = '{analysis}' ORDER BY covariate_id"
    ours = table(with_hades_scores, sql)
    assert ours.covariate_id.tolist() == hades.covariateId.tolist()
    # For a covariate that everybody has, HADES divides one rounding error by another.
    constant = hades.beforeMatchingStdDiff.isna()
    for when in ("before", "after"):
        expected = hades[f"{when}MatchingStdDiff"].mask(constant)
        np.testing.assert_allclose(ours[f"sdm_{when}"], expected, atol=1e-9)


def test_workload_attrition_and_power_equal_hades(with_hades_scores, reference):
    sql = "FROM attrition JOIN estimate e USING (analysis, question_id) SELECT attrition.*, outcome"
    ours = table(with_hades_scores, sql).sort_values("step")
    ours = ours[(ours.analysis == "matched") & (ours.outcome == "angioedema")]
    hades = pd.read_csv(reference / "attrition_by_outcome.csv").query("outcomeId == 432791")
    assert ours.target_subjects.tolist() == hades.targetPersons.tolist()
    assert ours.comparator_subjects.tolist() == hades.comparatorPersons.tolist()
    power = table(with_hades_scores, "SELECT * FROM diagnostic WHERE name = 'mdrr'")
    rows = beside_hades(with_hades_scores, reference / "estimates.csv")
    rows = rows.merge(power, on=["analysis", "question_id"])
    # HADES's formula takes all events to inform, and follow-up to be as long in both arms.
    share = rows.target_subjects / (rows.target_subjects + rows.comparator_subjects)
    events = rows.target_outcomes + rows.comparator_outcomes
    np.testing.assert_allclose(list(map(minimum_detectable_ratio, events, share)), rows.mdrr, 1e-6)
    ample, ratio = events >= 100, np.log(rows.value) / np.log(rows.mdrr)
    assert ratio[ample & (rows.analysis == "crude")].to_numpy() == pytest.approx(1, abs=0.05)
    assert (ratio[ample & (rows.analysis == "matched")] > 1.1).all()


@pytest.fixture(scope="module")
@undrawn()
def with_own_scores(shared, small_workload, tmp_path_factory):
    study = shared / "workload" / "study.toml"
    return opened(study, small_workload, tmp_path_factory.mktemp("out"))


def covers_the_truth(out, analysis):
    rows = ohdsi_lite.read_results(out)
    rows = rows[(rows.analysis == analysis) & rows.cal_rr.notna()]
    truth = rows.true_rr.fillna(rows.outcome.map({"angioedema": 3, "myocardial_infarction": 1}))
    return rows.assign(covered=(rows.cal_ci_95_lb < truth) & (truth < rows.cal_ci_95_ub))


@pytest.mark.parametrize("analysis", ["crude", "matched", "stratified"])
def test_workload_calibrated_intervals_cover_the_controls(with_own_scores, analysis):
    rows = covers_the_truth(with_own_scores, analysis)
    assert 0.90 <= rows.covered[rows.true_rr.notna()].mean() <= 0.99


def test_workload_matched_sets_cover_a_rare_outcome_over_many_draws(with_own_scores):
    """Angioedema's true ratio and 56 events, on the workload's own sets."""
    sql = "SELECT * FROM propensity_score WHERE analysis = 'matched' AND stratum IS NOT NULL"
    people = table(with_own_scores, f"{sql} ORDER BY subject_id", private=True)
    treated, sets = people.treated.to_numpy(bool), people.stratum.to_numpy(np.int64)
    random, covered = np.random.default_rng(1), []
    hazard = np.where(treated, 3, 1) * np.exp(people.score.to_numpy())
    for _ in range(1000):
        days = np.ceil(random.exponential(200, sets.size))
        day = np.ceil(random.exponential((hazard @ days) / (56 * hazard)))
        given = (treated, 1 * (day <= days), np.minimum(day, days), sets, sets)
        row = estimate_columns(estimate_ratio(Outcomes("cox", *given)))
        covered.append(row["ci_95_lb"] < 3 < row["ci_95_ub"])
    assert 0.93 <= np.mean(covered) <= 0.98


@pytest.mark.parametrize(
    ("analysis", "outcome"),
    [
        ("crude", "angioedema"),
        ("stratified", "angioedema"),
        ("crude", "myocardial_infarction"),
        ("matched", "myocardial_infarction"),
        ("stratified", "myocardial_infarction"),
    ],
)
def test_workload_calibrated_intervals_cover_the_questions(with_own_scores, analysis, outcome):
    rows = covers_the_truth(with_own_scores, analysis)
    assert rows.covered[rows.outcome == outcome].tolist() == [True]


def test_workload_propensity_model_is_like_hades(with_own_scores, reference):
    ours = table(with_own_scores, "SELECT * FROM propensity_summary").iloc[0]
    hades = pd.read_csv(reference / "ps_summary.csv").iloc[0]
    assert ours.covariates == hades.covariatesExtracted
    assert ours.covariates_in_model == hades.covariatesInModel
    # The folds differ, and neighbours on our grid of penalties are a factor of 1.43 apart.
    assert 1 / 1.5 < ours.penalty / hades["lambda"] < 1.5


def test_workload_overlap_equals_hades_given_its_scores(with_hades_scores, reference):
    ours = table(with_hades_scores, "SELECT * FROM propensity_summary").iloc[0]
    hades = pd.read_csv(reference / "ps_summary.csv").iloc[0]
    assert (ours.auc, ours.equipoise) == pytest.approx((hades.auc, hades.equipoise), abs=1e-9)
