import json
import math
import shutil

import numpy as np
import pandas as pd
import pytest
from pytest import approx  # noqa: PT013
from statsmodels.stats.meta_analysis import combine_effects
from typer.testing import CliRunner

import ohdsi_lite
from ohdsi_lite.cli.main import app
from ohdsi_lite.io.progress import Progress
from ohdsi_lite.network.pooling import pool_bundles
from ohdsi_lite.results.store import open_results
from testbed.sites import site, write
from tests.network.sharing import elsewhere

pytestmark = pytest.mark.slow


def controls(bias=1.0):
    return {f"control {i}": (round(400 * bias * (0.93 + 0.02 * i)), 400) for i in range(8)}


def biased(name, bias, **options):
    return site(name, {"harm": (round(800 * bias), 400)}, controls(bias), **options)


def pooled(*sites, method="dl"):
    return pool_bundles(sites, method, Progress())[0]


def stages(tables, without=None):
    rows = tables["pooled_estimate"]
    absent = rows.get("without_site", pd.Series(None, rows.index))
    return rows[absent == without if without else absent.isna()].set_index("stage")


def command(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_calibration_reconciles_sites_with_different_biases():
    sites = [biased(name, bias) for name, bias in zip("abc", (0.9, 1.2, 1.6), strict=True)]
    plain, at_sites, last = stages(pooled(*sites)).itertuples()
    own = pd.concat([each.tables["estimate"][:1] for each in sites])
    second = combine_effects(own.log_rr.to_numpy(), own.se_log_rr.to_numpy() ** 2, method_re="dl")
    assert (plain.log_rr, plain.i2) == approx((second.mean_effect_re, second.i2))
    assert plain.i2 > 0.9
    assert at_sites.i2 == 0
    assert (at_sites.rr, last.rr) == approx((2, 2), abs=0.02)


def test_a_bias_that_all_sites_share_is_not_averaged_away():
    shared = np.exp(np.linspace(-0.3, 0.3, 9))
    events = {f"control {i}": (round(2000 * bias), 2000) for i, bias in enumerate(shared)}
    sites = [site(name, {"nothing": (2500, 2000)}, events) for name in "abcdefgh"]
    _, at_sites, last = stages(pooled(*sites)).itertuples()
    assert last.ci_95_lb < 1 < at_sites.ci_95_lb


def test_failing_and_waiting_sites_change_no_pooled_number():
    sound = [biased("a", 1.0), biased("b", 1.2)]
    others = [
        biased("c", 3, verdict="sealed"),
        biased("d", 3, verdict="sealed", state="overridden"),
        biased("e", 3, state="blinded"),
    ]
    tables = pooled(*sound, *others)
    assert list(tables["pool_member"].role) == ["joins", "joins", "fails", "overridden", "waiting"]
    for name in ("estimate", "pooled_estimate", "calibration"):
        pd.testing.assert_frame_equal(tables[name], pooled(*sound)[name])


def test_leaving_a_site_out_is_combining_the_others():
    sites = [biased("a", 1.0), biased("b", 1.2), biased("c", 1.7)]
    columns = ["rr", "ci_95_lb", "i2"]
    without, others = stages(pooled(*sites), "c"), stages(pooled(*sites[:2]))
    pd.testing.assert_frame_equal(without[columns], others[columns])


def test_a_control_that_a_site_left_out_is_not_pooled_but_an_empty_arm_is():
    events = controls() | {"odd": (100, 100), "rare": (2, 2), "odd and rare": (2, 2)}
    odd = events | {"odd": (900, 100), "rare": (4, 0), "odd and rare": (4, 0)}
    tables = pooled(
        site("a", {"harm": (80, 40)}, events),
        site("b", {"harm": (80, 40)}, odd, unbalanced=["odd", "odd and rare"]),
        method="fixed",
    )
    found = tables["estimate"].set_index("question_id").rr
    assert list(found[["odd", "rare", "odd and rare"]]) == approx([1, 3, 1], abs=0.01)


def test_a_positive_control_is_pooled_only_over_its_parents_sites():
    both = controls() | {("control 0", 2.0): (800, 400)}
    one = both | {("control 1", 2.0): (800, 400)}
    rows = pooled(site("a", {"harm": (80, 40)}, both), site("b", {"harm": (80, 40)}, one))
    assert list(rows["estimate"].query("true_rr == 2").parent_id) == ["control 0"]


def test_positive_controls_of_unknown_parents_never_stand_for_other_sites():
    positives = {(f"control {i}", 2.0): (4 * n[0], 800) for i, n in enumerate(controls(2).values())}
    high = site("high", {"harm": (1600, 400)}, controls(2) | positives)
    high.tables["estimate"]["parent_id"] = None
    last = stages(pooled(high, biased("low", 1.0))).loc["calibrated_after_pooling"]
    assert last.rr == approx(2, abs=0.02)


def test_a_small_sites_profile_is_calibrated_as_cautiously_as_its_estimate():
    few = {f"control {i}": (round(400 * 1.5**i), 900) for i in range(5)}
    small = site("small", {"harm": (20, 15)}, few)
    own, at_site = small.tables["estimate"].iloc[0], stages(pooled(small)).iloc[1]
    assert at_site.method == "fixed-profiles"
    assert at_site.se_log_rr == approx(own.cal_se_log_rr, rel=0.05)


@pytest.mark.parametrize("state", ["unblinded", "overridden"])
def test_a_site_that_lacks_only_power_joins_unseen(state):
    large = site("large", {"harm": (2, 2)}, controls())
    small = site("small", {"harm": (7, 1)}, controls(), verdict="pool_only", state=state)
    tables, _, shown = pool_bundles([large, small], "fixed", Progress())
    assert list(stages(tables).rr) == approx([3, 3, 3], abs=0.05)
    assert stages(tables, without="large").empty
    assert pd.isna(tables["estimate"].target_outcomes[0])
    assert "harm" not in set(shown["likelihood_profile"].question_id)
    assert shown["estimate"].loc[0, "target_outcomes":"cal_p"].isna().all()
    alone = pooled(small)
    assert "pooled_estimate" not in alone
    assert list(alone["estimate"].loc[0, ["status", "verdict"]]) == ["blinded", "pool_only"]


def test_the_commands_work_on_a_networks_folder(tmp_path):
    sites = [
        biased("<b>a</b>", 1.0),
        biased("b", 1.5),
        biased("c", 3, verdict="sealed", state="overridden"),
        site("d", {"harm": (3, 0)}, controls(), verdict="pool_only"),
    ]
    files, out = [write(s, tmp_path / f"{i}.zip") for i, s in enumerate(sites)], tmp_path / "out"
    [question] = json.loads(command("combine", *files, "--out", out, "--json"))["questions"]
    assert question["cal_ci_95_lb"] < 2 < question["cal_ci_95_ub"]
    rows, page = json.loads(command("results", out, "--json")), (out / "report.html").read_text()
    assert (rows[0], len(rows)) == (question, 9)
    assert "Higher risk with new" in page
    assert "c is left out, as it fails <a" in page
    assert "<b>a</b>" not in page
    assert "Sites: <b>a</b>, b, c, d" in command("status", out)
    assert "5" in command("query", out, "SELECT count(DISTINCT site) FROM estimate")
    command("combine", *files[::-1], "--out", out)
    assert (out / "report.html").read_text() == page


def test_a_blinded_network_is_reviewed_and_no_run_is_written_over(small_run, tmp_path):
    files = [elsewhere(ohdsi_lite.export_bundle(small_run, n, tmp_path / f"{n}.zip")) for n in "ab"]
    page = ohdsi_lite.combine(files, out=tmp_path / "network").report.read_text()
    assert "Blinded, and ready for review" in page
    assert "Negative controls by estimate and standard error" in page
    rows = ohdsi_lite.read_results(tmp_path / "network")
    assert set(rows.status[rows.true_rr.isna()]) == {"blinded"}
    assert rows.cal_rr[rows.true_rr == 1].notna().sum() >= 12

    (copy := tmp_path / "copy").mkdir()
    before = shutil.copy(small_run / "results.duckdb", copy)
    for folder in (small_run, copy):
        with pytest.raises(ohdsi_lite.InputError, match="own run"):
            ohdsi_lite.combine(files, out=folder)
    assert (small_run / "results.duckdb").read_bytes() == (tmp_path / before).read_bytes()


def test_an_export_of_hades_combines(shared, tmp_path):
    ohdsi_lite.combine([shared / "workload/hades/small/hades_export.zip"], out=tmp_path)
    with open_results(tmp_path) as results:
        rows = (
            results["estimate"].query("true_rr.isna()").set_index(["site", "analysis", "outcome"])
        )
    ours, theirs = rows.loc["pooled"], rows.loc["small"]
    assert ours.rr.equals(theirs.rr)
    assert list(ours.cal_log_rr) == approx(list(theirs.cal_log_rr), abs=math.log(1.05))


def test_a_pooled_answer_names_the_site_whose_check_is_inconclusive(tmp_path):
    sites = [biased(name, 1.0) for name in ("North", "South")]
    sites[1].tables["diagnostic"]["status"] = "inconclusive"
    files = [write(each, tmp_path / f"{each.site}.zip") for each in sites]
    assert "Inconclusive checks at South (" in command("combine", *files, "--out", tmp_path / "out")
    assert "inconclusive at South:" in (tmp_path / "out" / "report.html").read_text()


def test_a_pool_with_an_empty_arm_is_a_calibrated_finding(tmp_path):
    files = [write(site(n, {"harm": (65, 0)}, controls()), tmp_path / f"{n}.zip") for n in "ab"]
    [row] = json.loads(command("combine", *files, "--out", tmp_path / "out", "--json"))["questions"]
    assert (row["status"], row["rr"], row["cal_ci_95_ub"]) == ("estimated", None, None)
    assert row["ci_95_lb"] == approx(1 / (0.025 ** (-1 / 130) - 1), rel=0.1)
    assert 20 < row["cal_ci_95_lb"] <= row["ci_95_lb"] * 1.05
    assert "Higher risk" in (tmp_path / "out" / "report.html").read_text()
