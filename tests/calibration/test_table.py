import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import ndtri
from typer.testing import CliRunner

import ohdsi_lite
from ohdsi_lite import InputError
from ohdsi_lite.calibration.view import MetricTable
from ohdsi_lite.cli.main import app
from ohdsi_lite.core import Z_95
from ohdsi_lite.stats.calibration import fit_calibration, leave_family_out
from tests.stats.calibration.examples import families

pytestmark = pytest.mark.slow

CALIBRATED = ["cal_rr", "cal_ci_95_lb", "cal_ci_95_ub", "cal_p", "loo_cal_p", "loo_cal_ci_95_ub"]


@pytest.fixture
def table():
    """Twelve families, and last an estimate of interest."""
    rows = families(np.random.default_rng(0), 12, slope=0.9)
    rows.loc[len(rows)] = 0.9, 0.1, np.nan, 99
    return rows.astype({"family": int})


def calibrated(frame, **options):
    return ohdsi_lite.calibrate(frame, **options).estimates[CALIBRATED]


def run(frame, folder, *options):
    frame.to_csv(folder / "estimates.csv", index=False)
    return CliRunner().invoke(app, ["calibrate", str(folder / "estimates.csv"), *map(str, options)])


def test_rows_keep_their_order_index_and_columns_and_get_both_fits(table):
    table = table.assign(note="x", lower=-1.0).sample(frac=1, random_state=0).rename(index=str)
    found = ohdsi_lite.calibrate(table).estimates
    pd.testing.assert_frame_equal(found[table.columns], table)
    assert_allclose(found.cal_p, fit_calibration(table).apply(table.log_rr, table.se_log_rr).cal_p)
    controls = table.dropna()
    assert_allclose(found.loo_cal_p[controls.index], leave_family_out(controls).cal_p)


def as_hades(rows):
    positive = rows.true_log_rr > 0
    return pd.DataFrame(
        {
            "targetId": 1,
            "outcomeId": np.where(positive, 1000 + rows.index, rows.family),
            "oldOutcomeId": rows.family.where(positive),
            "targetEffectSize": np.exp(rows.true_log_rr),
            "trueEffectSize": 1.1,
            "logRr": rows.log_rr,
            "seLogRr": rows.se_log_rr,
        }
    )


def as_ratios(rows):
    return pd.DataFrame(
        {
            "Name": rows.family.map("outcome {}".format),
            "Hazard ratio": np.exp(rows.log_rr),
            "Lower": np.exp(rows.log_rr - Z_95 * rows.se_log_rr),
            "Upper": np.exp(rows.log_rr + Z_95 * rows.se_log_rr),
            "true_effect_size": np.exp(rows.true_log_rr),
        }
    )


def as_exposure_controls(rows):
    return rows.rename(columns={"family": "target_id"}).assign(outcome_id=7)


@pytest.mark.parametrize("dressed", [as_hades, as_ratios, as_exposure_controls])
def test_other_tools_columns_give_the_same_numbers_from_a_frame_or_a_file(table, dressed, tmp_path):
    dressed(table).to_csv(tmp_path / "e.csv", index=False, sep=";", decimal=",", na_rep="NA")
    for source in (dressed(table), tmp_path / "e.csv"):
        assert_allclose(calibrated(source), calibrated(table), rtol=1e-7)


def test_a_name_links_a_family_whatever_its_spaces_and_a_stray_one_is_named(table):
    rows = as_ratios(table).assign(family="poisson")
    rows.loc[1, "Name"] = "outcome\N{NO-BREAK SPACE} 0"
    assert_allclose(calibrated(rows), calibrated(table), rtol=1e-7)
    rows.loc[1, "Name"] = "outcom 0"
    assert (
        "no known parent: 1, such as outcom 0" in ohdsi_lite.calibrate(rows).analyses[0].warnings[0]
    )


def test_positive_controls_without_a_family_give_a_warning_and_no_narrower_interval(table):
    found = ohdsi_lite.calibrate(table.drop(columns="family"))
    assert "Add a column `family`" in found.analyses[0].warnings[-1]
    widths = [f.estimates.cal_se_log_rr.iloc[-1] for f in (found, ohdsi_lite.calibrate(table))]
    assert widths[0] > widths[1]


@pytest.mark.parametrize("column", ["analysisId", "Database", "comparator_id", "our variant"])
def test_two_analyses_never_share_a_null_unasked(table, column):
    table = table.rename(columns={"family": "name"})
    other = table.assign(log_rr=table.log_rr + 1)
    both = pd.concat([table.assign(**{column: 1}), other.assign(**{column: 2})]).sort_index(
        kind="stable"
    )
    with pytest.raises(InputError, match=r"several analyses.*--by"):
        ohdsi_lite.calibrate(both)
    found = ohdsi_lite.calibrate(both, by=column)
    assert found.analyses[1].null.mean == pytest.approx(found.analyses[0].null.mean + 1)
    assert_allclose(found.estimates[CALIBRATED][::2], calibrated(table))
    assert ohdsi_lite.calibrate(both, one_analysis=True).analyses[0].null.sd > 0.45


def test_an_estimate_of_another_comparison_does_not_borrow_the_null(table):
    table["target_id"] = np.where(table.true_log_rr.isna(), 2, 1)
    with pytest.raises(InputError, match="--by target_id"):
        ohdsi_lite.calibrate(table)
    found = ohdsi_lite.calibrate(table, by="target_id")
    assert "has 0" in found.analyses[1].reason
    assert np.isnan(found.estimates.cal_p.iloc[-1])


@pytest.mark.parametrize("labelled", [True, False])
def test_imputed_controls_in_a_file_are_no_evidence_about_the_slope(table, labelled):
    parents = table.query("true_log_rr == 0")
    shift = np.log(8) + 0.01 * labelled
    more = parents.assign(log_rr=(parents.log_rr + shift).round(6), true_log_rr=np.log(8))
    given = pd.concat([table, more.assign(imputed="yes") if labelled else more])
    found, plain = (ohdsi_lite.calibrate(rows).analyses[0] for rows in (given, table))
    assert found.error_model == plain.error_model
    assert found.summary["largest_true_rr"] == 4
    assert found.estimates.left_out.str.contains("imputed").sum() == 12
    assert found.metrics.equals(plain.metrics)


def test_only_maximum_likelihood_can_disagree_with_itself(table):
    table = table[(table.true_log_rr == 0) | (table.family < 4)]
    asked = pd.DataFrame({"log_rr": np.linspace(0, 1.5, 300), "se_log_rr": 0.1})
    for method, expected in (("ml", True), ("integrated", False)):
        found = ohdsi_lite.calibrate(pd.concat([table, asked]), method=method)
        rows = found.estimates
        disagree = (rows.cal_p < 0.05) != ((rows.cal_ci_95_lb > 1) | (rows.cal_ci_95_ub < 1))
        assert (rows.cal_flag == "disagreement").equals(disagree)
        assert any("disagree" in warning for warning in found.analyses[0].warnings) == expected


def test_all_faults_are_named_with_their_lines(table, tmp_path):
    table = table.astype({"log_rr": object})
    table.loc[1, "log_rr"], table.loc[3, "se_log_rr"] = "high", -0.1
    result = run(table, tmp_path)
    assert result.exit_code == 2
    assert "line 3, column log_rr: 'high'" in result.stderr
    assert "line 5, column se_log_rr: '-0.1'" in result.stderr


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows[:16], "at least 5 negative controls"),
        (lambda rows: rows.drop(columns="true_log_rr"), "needs a column true_log_rr"),
        (lambda rows: as_ratios(rows).assign(Upper=0.5), "does not hold its estimate"),
        (lambda rows: as_ratios(rows).assign(true_effect_size=0), "not a possible true effect"),
        (lambda rows: rows.assign(logRr=1), "two columns for log_rr"),
        (lambda rows: rows[:0], "no rows"),
    ],
)
def test_tables_that_cannot_be_calibrated_say_why(table, change, message):
    with pytest.raises(InputError, match=message):
        ohdsi_lite.calibrate(change(table))


def test_json_has_its_fixed_keys_and_keeps_ids_whole(table, tmp_path):
    table = table.assign(code="007", person=2**62 + 1)
    table.loc[0, "se_log_rr"] = np.inf
    document = json.loads(run(table, tmp_path, "--json", "--error-model", "variance").stdout)
    assert list(document) == ["null", "ease", "error_model", "metrics", "estimates"]
    assert list(document["null"]) == ["mean", "sd"]
    assert [document["error_model"][key] for key in ("method", "form")] == [
        "integrated",
        "variance",
    ]
    first = document["estimates"][0]
    assert (first["code"], first["person"], first["cal_p"]) == ("007", 2**62 + 1, None)
    assert first["left_out"] == "It has no usable standard error."


def test_an_unbounded_interval_is_null_in_json_and_named_in_print(table, tmp_path):
    table["log_rr"] += table.true_log_rr.fillna(0) * np.where(table.family % 2, 2, -2)
    last = json.loads(run(table, tmp_path, "--json").stdout)["estimates"][-1]
    assert (last["cal_ci_95_ub"], last["cal_rr"] > 1) == (None, True)
    assert "to unbounded)" in run(table, tmp_path, "--report", tmp_path / "r.html").stdout


def test_the_report_shows_the_checks_and_users_text_stays_text(table, tmp_path):
    table["name"] = table.family.map("=<b>{}".format)
    table.loc[table.family == 3, "log_rr"] += 4
    few = table[:8].assign(analysis="few")
    options = ["--by", "analysis", "--report", tmp_path / "r.html", "--out", tmp_path / "o.csv"]
    assert run(pd.concat([table.assign(analysis="all"), few]), tmp_path, *options).exit_code == 0
    page = (tmp_path / "r.html").read_text()
    assert "=&lt;b&gt;3 lies further out" in page
    assert "=<b>" not in page
    assert "The bias of this analysis is unknown" in page
    assert page.split('id="analysis-2"')[0].count("<img") == 5
    assert pd.read_csv(tmp_path / "o.csv")["name"][0] == "'=<b>0"


def test_the_input_is_never_overwritten(table, tmp_path):
    assert run(table, tmp_path, "--out", tmp_path / "estimates.csv").exit_code == 2
    assert "cal_p" not in pd.read_csv(tmp_path / "estimates.csv")


def test_a_study_s_own_results_calibrate_as_the_study_did_without_profiles(demo_run):
    rows = ohdsi_lite.read_results(demo_run.unblinded)
    found = ohdsi_lite.calibrate(rows, by=["analysis", "control_set"])
    own = rows[(rows.analysis == rows.analysis[0]) & rows.true_rr.notna()]
    own = own.assign(family=own.parent_id.fillna(own.question_id), true_log_rr=np.log(own.true_rr))
    assert_allclose(found.estimates.loo_cal_p[own.index], leave_family_out(own).cal_p, rtol=1e-7)


@pytest.mark.parametrize("name", ["sccs", "southworth"])
def test_the_command_reproduces_the_reference(shared, name):
    folder = shared / "reference/calibration"
    arguments = ["calibrate", str(folder / f"{name}.csv"), "--method", "ml", "--json"]
    found = pd.DataFrame(json.loads(CliRunner().invoke(app, arguments).stdout)["estimates"])
    expected = pd.read_csv(folder / f"{name}_rows_exact.csv")
    upper = expected.get("cal_log_ub", expected.null_only_log_ub)
    assert_allclose(np.log(found.cal_ci_95_ub), upper, atol=1e-4)
    assert_allclose(found.cal_p, expected.cal_p, atol=1e-5)
    negative = found.true_log_rr == 0
    assert_allclose(found.loo_cal_p[negative], expected.loo_cal_p[negative], atol=1e-5)


@pytest.mark.parametrize(
    "name", ["non_estimable", "intervals_only", "own_p_values", "benchmark_extract"]
)
def test_the_metrics_of_a_file_are_the_reference_s(shared, name):
    folder = shared / "reference/metrics"
    expected = json.loads((folder / "expected.json").read_text())[name]["unrounded"]
    found = ohdsi_lite.calibrate(folder / f"{name}.csv").analyses[0].metrics.iloc[0]
    assert found[list(expected)].to_dict() == pytest.approx(expected, rel=1e-9)


def test_controls_of_one_comparison_do_not_calibrate_another(table):
    comparison = np.where(table.true_log_rr.isna(), 1, 2)
    with pytest.raises(InputError, match="--by target_comparator_id"):
        ohdsi_lite.calibrate(table.assign(target_comparator_id=comparison))


@pytest.fixture
def benchmark_layout():
    """As in OHDSI's benchmark, each positive control has an outcome id and a name of its own."""
    return pd.read_csv(Path(__file__).with_name("benchmark_layout.csv"))


def answer(frame, **options):
    found = ohdsi_lite.calibrate(frame, **options).estimates
    return found[found.targetEffectSize.isna()].iloc[0][CALIBRATED[:3]].tolist()


def test_positive_controls_with_outcomes_of_their_own_are_of_one_analysis(benchmark_layout):
    found = answer(benchmark_layout, by=["analysisId", "stratum"])
    assert found == pytest.approx([3.85, 1.82, 8.30], abs=0.005)
    with pytest.raises(InputError, match="positive controls apart"):
        answer(benchmark_layout, by="outcomeId")


def test_advice_to_split_keeps_the_positive_controls(benchmark_layout):
    one = benchmark_layout.drop(columns="stratum")
    other = one.assign(outcomeId=one.outcomeId + 500, oldOutcomeId=507, logRr=one.logRr + 1)
    both = pd.concat([one, other])
    with pytest.raises(InputError) as refusal:
        answer(both)
    advised = re.findall(r"--by (\w+)", str(refusal.value))
    assert answer(both, by=advised) == pytest.approx(answer(one))


@pytest.mark.parametrize("units", [",,-,-,-", "Units,,-,-,-"])
def test_a_row_of_units_is_no_question(table, tmp_path, units):
    path, columns = tmp_path / "estimates.csv", ["family", "note", *table.columns[:3]]
    header, *rows = table.assign(note="x")[columns].to_csv(index=False).splitlines()
    path.write_text("\n".join([header, units, *rows]))
    for source in (path, pd.read_csv(path)):
        assert_allclose(calibrated(source), calibrated(table))
    path.write_text("database,note,log_rr,se_log_rr,p\n" + units + "\na,,0.1,0.1,\nb,,0.2,0.1,\n")
    assert ohdsi_lite.meta(path).sites.database.tolist() == ["a", "b"]


@pytest.mark.parametrize("column", ["cluster", "family"])
def test_related_controls_widen_the_interval(table, column):
    table = table.rename(columns={"family": "name"})
    table["log_rr"] += 0.4 * (table.name % 3)
    related = table.assign(**{column: table.name % 3})
    found = calibrated(related).iloc[-1]
    assert found.cal_ci_95_lb < 0.7 * calibrated(table).cal_ci_95_lb.iloc[-1]
    direct = fit_calibration(table.assign(family=table.name, cluster=table.name % 3))
    assert found.cal_p == pytest.approx(direct.apply(0.9, 0.1).cal_p[0])


def ease(log_rr, se=0.1, method="integrated", **more):
    rows = pd.DataFrame({"log_rr": log_rr, "se_log_rr": se, "true_rr": 1, **more})
    return ohdsi_lite.calibrate(rows, method=method).analyses[0].diagnostic.status


@pytest.mark.parametrize("method", ["integrated", "ml"])
def test_systematic_error_passes_only_if_the_controls_rule_it_out(method):
    z = ndtri((np.arange(50) + 0.5) / 50)
    assert ease(0.15 * z, method=method) == "pass"
    assert ease(0.5 * z, method=method) == "fail"
    assert ease(0.22 * z[2::5], method=method) == "inconclusive"  # too few
    assert ease(0.8 * z, se=1, method=method) == "inconclusive"  # too imprecise
    assert ease(0.15 * z, method=method, cluster="skin") == "inconclusive"


def test_bias_is_credited_only_with_what_it_changed():
    controls = [0.05, -0.1, 0.02, 0.12, -0.04, 0]
    for asked, credited in ((-0.08, False), (0.22, True)):
        rows = {"log_rr": [asked, *controls], "se_log_rr": 0.1, "true_rr": [None] + [1] * 6}
        [verdict] = ohdsi_lite.calibrate(pd.DataFrame(rows))._page().verdicts
        assert ("bias" in verdict.headline) == credited


def test_a_page_has_one_mean_precision(table):
    metrics = MetricTable(
        ohdsi_lite.calibrate(table.assign(se_log_rr=np.resize([0.25, 1], len(table))))
        .analyses[0]
        .metrics
    )
    cells = {metrics.cell("mean_precision", None, False, only).value for only in (False, True)}
    assert cells == {"4.00"}


def test_the_columns_of_a_lifelines_summary_are_known(table):
    theirs = table.rename(columns={"log_rr": "coef", "se_log_rr": "se(coef)"})
    theirs["exp(coef)"] = np.exp(theirs.coef)
    first, second = (ohdsi_lite.calibrate(each, method="ml").estimates for each in (table, theirs))
    assert_allclose(first.cal_p, second.cal_p)
    assert first.cal_p.notna().all()
