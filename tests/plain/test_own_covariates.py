"""Numbers in the score and in balance, and a CDM's values, used and unused."""

import numpy as np
import pytest

import ohdsi_lite
from ohdsi_lite.cdm.covariates.own import from_numbers, joined
from ohdsi_lite.core import Check
from ohdsi_lite.designs.cohort_method.balance import balance_diagnostic
from ohdsi_lite.designs.cohort_method.propensity import fit_propensity
from ohdsi_lite.designs.cohort_method.settings import PropensitySettings
from ohdsi_lite.designs.inputs import Baseline
from ohdsi_lite.designs.settings import DiagnosticThresholds
from ohdsi_lite.errors import InputError
from ohdsi_lite.stats.propensity import balance
from testbed import timelines as t
from testbed.plain_worlds import EGFR, ML_A_MINUTE, as_cdm, kidney_study, kidney_tables

VALUE = {"measurements": [EGFR], "units": [ML_A_MINUTE]}


def covariates_of(**columns):
    return joined([b for name, x in columns.items() for b in from_numbers(name, 1.0 * x)])


def score_of(covariates, treated, **settings):
    baseline = Baseline(covariates, np.arange(treated.size))
    return fit_propensity(baseline, treated, 1, PropensitySettings(**settings))["rows"].score


def test_balance_of_a_number_is_that_of_the_people_who_have_it():
    rng = np.random.default_rng(0)
    treated, weights = rng.random(500) < 0.4, rng.random(500) + 0.5
    x = np.where(rng.random(500) < 0.3 + 0.3 * treated, np.nan, rng.poisson(2 + treated))
    made, known = covariates_of(x=x), ~np.isnan(x)
    found = balance(made.matrix, treated, weights, made.missing)
    alone = balance(covariates_of(x=x[known]).matrix, treated[known], weights[known])
    for key in ("target_mean", "comparator_mean", "sdm", "z"):
        assert getattr(found, key)[0] == pytest.approx(getattr(alone, key)[0])
    assert found.se * found.thinning[0] == pytest.approx(alone.se)
    number, flag = made.reference.covariate_id
    assert made.narrowed([flag], ()).reference.covariate_id.tolist() == [number, flag]


def test_the_score_follows_a_bent_curve_and_missingness_despite_an_outlier():
    rng = np.random.default_rng(1)
    z, lacking = rng.normal(size=8000), rng.random(8000) < 0.2
    chance = np.where(lacking, 0.8, 1 / (1 + np.exp(1 - 0.5 * z**2)))
    x = np.where(lacking, np.nan, np.exp(z))
    x[np.flatnonzero(~lacking)[0]] = 1e9
    score = score_of(covariates_of(x=x), rng.random(8000) < chance)
    assert np.abs(score - chance).mean() < 0.025  # A line alone leaves 0.09.


def test_forced_covariates_meet_their_score_equations_and_others_do_not():
    rng = np.random.default_rng(2)
    flags = {f"f{n}": rng.random(2000) < 0.3 for n in range(30)}
    treated = rng.random(2000) < 0.4 + 0.05 * flags["f0"] + 0.2 * flags["f1"]
    x = rng.integers(0, 50, 2000)
    made = covariates_of(x=x, **flags)
    left = treated - score_of(made, treated, force=["f0", "x"])
    assert abs(left @ flags["f0"]) < 0.05
    assert abs(left @ x / x.std()) < 0.1
    assert abs(left @ flags["f1"]) > 5


@pytest.fixture(scope="module")
def kidneys(tmp_path_factory):
    people, events = kidney_tables(2500, missing=0.1)
    timelines, cohorts = as_cdm(people, events)
    timelines.concept(8753, "millimole per liter", "Unit")
    for row in people[:250].itertuples():
        day = (row.start - people.start.min()).days - 1
        t.Person(timelines, row.person_id).measurement(
            EGFR, day, value_as_number=1, unit_concept_id=8753
        )
    cohorts |= {"asthma": {"conditions": [t.ASTHMA]}}
    return people, cohorts, timelines.write(tmp_path_factory.mktemp("kidneys"))


@pytest.mark.slow
def test_an_unused_value_that_confounds_keeps_the_answer_blinded(kidneys, tmp_path):
    people, cohorts, cdm = kidneys
    study = kidney_study() | {"cohorts": cohorts}
    own = {"values": {"egfr": VALUE}, "age": True, "cohorts": [{"cohort": "asthma"}]}
    study["analyses"] |= {
        "unjudged": {"same_as": "main", "balance": {"unused_values": False}},
        "used": {"same_as": "main", "covariates": own, "propensity": {"force": ["age", "asthma"]}},
    }
    ohdsi_lite.run_study(study, cdm=cdm, out=tmp_path, threads=1)
    results = ohdsi_lite.unblind(tmp_path, reason="A test", threads=1)
    found = results.table("estimate").query("true_rr.isna()").set_index("analysis")
    assert found.status.tolist() == ["blinded", "estimated", "estimated"]
    assert found.ci_95_lb["unjudged"] > 1
    assert found.ci_95_lb["used"] < 1 < found.ci_95_ub["used"]
    [failed] = results.table("diagnostic").query("status == 'fail'").itertuples()
    assert (failed.analysis, failed.name) == ("main", "value_balance")
    assert "eGFR" in failed.detail
    assert "did not use</summary>" in results.report.read_text("utf-8")

    lines = results.table("table_one").query("analysis == 'used'").set_index("characteristic")
    target = people[people.exposure == "new"]
    assert lines.target_before["egfr, mean"] == pytest.approx(target.egfr.mean())
    assert lines.target_before["egfr: missing"] == pytest.approx(target.egfr.isna().mean())
    assert lines.target_before.filter(like="asthma").item() == pytest.approx(target.diabetes.mean())
    model = results.table("propensity_model").query("analysis == 'used'").covariate_name
    assert model.str.match("age, ").sum() == 6
    assert model.str.endswith(": asthma").any()
    assert any("in millimole per liter (8753)" in m for m in results.table("notice").message)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"units": [1]}, r"units: no value .* 90% in milliliter per minute \(8795\)"),
        ({"between": [500, 900]}, "between: no value"),
        ({"measurements": [t.GLUCOSE]}, "no record of these"),
    ],
)
def test_a_value_that_nobody_would_have_is_refused(kidneys, change, cause):
    study = kidney_study(covariates={"values": {"egfr": VALUE | change}})
    with pytest.raises(InputError, match=cause):
        ohdsi_lite.check_study(study | {"cohorts": kidneys[1]}, cdm=kidneys[2])


@pytest.mark.parametrize(
    "analysis",
    [
        {"covariates": {"categories": ["x"]}},
        {"propensity": {"force": ["age"]}},
        {"adjustment": {"method": "weight", "column": "w"}},
    ],
)
def test_a_cdm_study_refuses_what_it_cannot_honour(kidneys, analysis):
    with pytest.raises(InputError, match=r"analyses\.main"):
        ohdsi_lite.check_study(kidney_study(**analysis) | {"cohorts": kidneys[1]})


@pytest.mark.parametrize(("having", "judged"), [(2, False), (9, False), (10, True)])
def test_a_number_that_few_people_have_is_left_out_of_balance(having, judged):
    treated, values = np.arange(4000) % 2 == 0, np.full(4000, np.nan)
    values[: 2 * having] = np.arange(2 * having) + 100 * treated[: 2 * having]
    made = joined(list(from_numbers("rare", values)))
    after = balance(made.matrix, treated, np.full(4000, 0.3), made.missing)
    found = balance_diagnostic(
        "balance", after, made.reference.covariate_name, DiagnosticThresholds()
    )
    assert (found.value > 1, found.status is Check.PASS) == (judged, not judged)
