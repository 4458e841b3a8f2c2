import json
import shutil

import numpy as np
import pandas as pd
import pytest
from pytest import approx  # noqa: PT013

from ohdsi_lite import combine, export_bundle, open_results, read_results, unblind
from ohdsi_lite.designs import DESIGNS
from ohdsi_lite.io.progress import watching
from ohdsi_lite.network.bundles import read_bundles
from ohdsi_lite.network.export.policy import OF_SUBGROUPS
from ohdsi_lite.network.export.writing import write_masked_report
from ohdsi_lite.network.pooling import pool_bundles
from ohdsi_lite.network.rules import PoolRule
from ohdsi_lite.network.typed_csv import as_results
from ohdsi_lite.run.folder import read_findings
from testbed.changes import run_undrawn
from tests.network.sharing import members_of, tables_of
from tests.subgroups import sexes

pytestmark = pytest.mark.slow
SEXES = {name: sexes.SUBGROUPS[name] for name in ("women", "men")}
COUNTS = [f"{arm}_{what}" for arm in ("target", "comparator") for what in ("subjects", "outcomes")]


@pytest.fixture(scope="module")
def site(made_once):
    def fill(folder):
        run_undrawn(sexes.study(), sexes.cdm(folder / "cdm"), folder / "blinded")
        shutil.copytree(folder / "blinded", folder / "out")
        unblind(folder / "out", reason="A test", threads=1)

    return made_once("subgroups", fill)


def asked(folder):
    rows = read_results(folder).query("true_rr.isna()")
    return rows.set_index(rows.subgroup.fillna("everyone"))


def test_an_effect_in_women_alone_is_found_there_and_by_the_test_of_interaction(site):
    rows, tests = asked(site / "out"), open_results(site / "out").table("interaction")
    assert rows.cal_ci_95_lb.women > 2
    assert rows.cal_ci_95_lb.men < 1 < rows.cal_ci_95_ub.men
    tests = tests.set_index("subgroup")
    assert tests.reference.to_dict() == {"women": "men", "asthma": "no_asthma"}
    assert tests.rr.women == approx(rows.rr.women / rows.rr.men)
    assert tests.cal_p.women < 0.05 < tests.cal_p.asthma
    page = (site / "out" / "report.html").read_text()
    assert page.count('id="subgroups-1"') == 1
    assert "differs in The women" in page


def test_halves_add_up_to_everyone_and_a_cohort_finds_whom_its_covariate_does(site):
    counts = asked(site / "out")[COUNTS].T
    for one, other in (("women", "men"), ("asthma", "no_asthma")):
        assert (counts[one] + counts[other]).tolist() == counts.everyone.tolist()
    assert counts.diagnosed.tolist() == counts.asthma.tolist()
    assert counts.old[["target_subjects", "comparator_subjects"]].sum() == 30


def test_each_has_its_own_controls_diagnostics_and_answer(site):
    results = open_results(site / "out")
    rows, models = results.table("estimate"), results.table("calibration")
    assert rows.groupby("subgroup", dropna=False).control_set.nunique().tolist() == [1] * 7
    assert models.control_set.nunique() == 7
    assert models.null_mean.nunique() >= 5
    assert set(results.diagnostics.query("name == 'shared_balance'").subgroup) == {
        None,
        *sexes.SUBGROUPS,
    }
    answers = results.answers
    assert answers.estimand.nunique() == len(answers) == 7
    assert answers.cal_q.notna().sum() == 6


def test_while_blinded_there_is_no_event_and_no_contrast(site):
    rows, tests = asked(site / "blinded"), open_results(site / "blinded").table("interaction")
    assert set(rows.status) == set(tests.status) == {"blinded"}
    assert rows.target_outcomes.isna().all()
    assert tests[["rr", "p", "cal_p"]].isna().all(axis=None)


def test_a_blinded_subgroup_beside_open_ones_is_said_to_be_implied(site):
    def implied(folder):
        return [f.scope.rows[0].subgroup for f in read_findings(folder) if f.answers[0].implied]

    assert asked(site / "out").status.old == "blinded"
    assert (implied(site / "blinded"), implied(site / "out")) == ([], ["old"])
    assert "Treat it as open" in (site / "out" / "report.html").read_text()


def test_sound_subgroups_stay_blinded_with_everyone(site, tmp_path):
    """A crude comparison is unbalanced on asthma, but not among those who have it."""
    study = sexes.study({name: sexes.SUBGROUPS[name] for name in ("asthma", "no_asthma")})
    study["analyses"]["cm"]["adjustment"] = {"method": "none"}
    run_undrawn(study, site / "cdm", tmp_path)
    checks = unblind(tmp_path, reason="A test", threads=1).diagnostics
    assert set(checks[checks.status.isin(["fail", "not_evaluated"])].subgroup) == {None}
    assert asked(tmp_path)[["status", "verdict"]].to_numpy().tolist() == [["blinded", "sealed"]] * 3


def test_in_every_design_a_subgroup_is_the_analysis_restricted_to_it(site, tmp_path):
    analyses = {name: {"design": name} for name in DESIGNS}
    analyses["cohort_method"]["adjustment"] = {"method": "none"}
    analyses |= {f"{name} in men": {"same_as": name, "sex": "male"} for name in DESIGNS}
    study = sexes.study({"men": {"sex": "male", "analyses": list(DESIGNS)}}, analyses=analyses)
    run_undrawn(study | {"blind": False, "controls": {}}, site / "cdm", tmp_path)
    rows = read_results(tmp_path).set_index("analysis")
    within = rows[rows.subgroup == "men"].loc[list(DESIGNS), [*COUNTS, "rr"]]
    restricted = rows.loc[[f"{name} in men" for name in DESIGNS], [*COUNTS, "rr"]]
    assert (within.target_subjects > 0).all()
    np.testing.assert_array_equal(within.astype(float), restricted.astype(float))


def test_subgroups_change_nothing_in_everyone_and_refit_a_score_that_does_not_balance(tmp_path):
    cdm, more = sexes.cdm(tmp_path / "cdm", opposed=True), {"blind": False, "controls": {}}
    subgroups = SEXES | {"late": {"study_start": "2000-01-01"}, "odd": {"without_covariate": 7}}
    run_undrawn(sexes.study({}, **more), cdm, tmp_path / "plain")
    run_undrawn(sexes.study(subgroups, **more), cdm, tmp_path / "out")
    rows, results = asked(tmp_path / "out"), open_results(tmp_path / "out")
    same = ["question_id", "exposure_id", "rr", *COUNTS]
    pd.testing.assert_frame_equal(rows.loc[["everyone"], same], asked(tmp_path / "plain")[same])
    assert rows.rr.late == rows.rr.everyone
    assert rows.status.odd == "not_estimable"  # nobody has a covariate that was never built
    refitted = [each for each in results.table("notice").message if "own propensity" in each]
    assert len(refitted) == 2
    balance = results.diagnostics.query("name == 'shared_balance'").set_index("subgroup")
    assert (balance.status[["women", "men"]] != "fail").all()


@pytest.fixture(scope="module")
def bundles(site, made_once):
    def fill(folder):
        cdm = sexes.cdm(folder / "cdm", seed=1)
        run_undrawn(sexes.study(), cdm, folder / "South")
        unblind(folder / "South", reason="A test", threads=1)
        for name, out in (("North", site / "out"), ("South", folder / "South")):
            export_bundle(
                shutil.copytree(out, folder / f"{name} copy"), name, folder / f"{name}.zip"
            )

    return sorted(made_once("subgroup bundles", fill).glob("*.zip"))


def test_a_bundle_has_no_exact_count_of_a_subgroup_and_only_what_pooling_needs(bundles):
    tables = tables_of(bundles[0])
    within = tables["estimate"].dropna(subset="subgroup")
    assert within.target_outcomes.notna().sum() > 40
    assert within.protected[within.target_outcomes.notna()].all()
    for name, rows in tables.items():
        about = rows.astype(str).stack().str.contains("@|, subgroup ").any() if len(rows) else False
        assert about == (name in OF_SUBGROUPS), name


def test_other_layouts_leave_subgroups_out_and_the_masked_report_has_them(site, tmp_path):
    out = shutil.copytree(site / "out", tmp_path / "out")
    path = export_bundle(out, "North", tmp_path / "h.zip", layout="hades")
    assert len(tables_of(path)["cm_result"]) == 1 + len(sexes.CONTROLS)
    assert json.loads(members_of(path)["manifest.json"])["site"] == "North"
    assert "differs in The women" in write_masked_report(out).read_text()


def test_a_network_pools_each_subgroup_and_tests_the_interaction(bundles, tmp_path):
    results = combine(bundles, out=tmp_path, method="fixed")
    rows, tests = asked(tmp_path), results.table("interaction").set_index("subgroup")
    women = results.table("estimate").query("true_rr.isna() and subgroup == 'women'")
    sites = women[women.site != "pooled"]
    mean = np.average(sites.log_rr, weights=sites.se_log_rr**-2)
    assert rows.log_rr.women == approx(mean, abs=0.02)
    assert rows.cal_ci_95_lb.men < 1 < rows.cal_ci_95_lb.women
    assert tests.rr.women == approx(rows.rr.women / rows.rr.men)
    assert tests.cal_p.women < 0.05
    assert len(results.answers) == 7
    assert "differs in The women" in results.report.read_text()


def test_a_pooled_subgroup_is_withheld_with_everyone(bundles):
    """Only everyone's estimates disagree between the sites, but women and men add up to them."""
    north, south = read_bundles(bundles)
    rows = south.tables["estimate"]
    whole = rows.subgroup.isna() & rows.true_rr.isna()
    south.tables["estimate"] = rows.assign(log_rr=rows.log_rr.mask(whole, rows.log_rr + 3))
    rules = {"cm": PoolRule("dl", limits={"i2": 0.97})}
    with watching(None) as progress:
        tables = as_results(pool_bundles([north, south], "dl", progress, rules)[0])
    failed = tables["pool_diagnostic"].query("status == 'fail'").question_id
    assert list(failed) == list(rows.question_id[whole])
    pooled = tables["estimate"].query("true_rr.isna()")
    assert len(pooled) == 1 + len(sexes.SUBGROUPS)
    for each in (pooled, tables["interaction"]):
        assert set(each.status) == {"blinded"}
        assert each.filter(regex="rr$|ci_95|_outcomes").isna().all(axis=None)
    assert tables["pooled_estimate"].empty
    assert "pooled" not in set(tables["absolute_effect"].site)
