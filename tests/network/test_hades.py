import csv
import io

import numpy as np
import pandas as pd
import pytest

from ohdsi_lite import InputError, combine, export_bundle, read_results
from ohdsi_lite.network.bundles import read_bundles
from ohdsi_lite.network.hades.model import comparison_id, murmur32
from testbed.commands import command
from testbed.outputs import undrawn
from tests.network.sharing import elsewhere, members_of, tables_of, write

pytestmark = pytest.mark.slow

EFFECTS = ["log_rr", "se_log_rr", "ci_95_lb", "ci_95_ub", "cal_rr", "cal_p"]
RESULT = ["analysis_id", "outcome_id"]


@pytest.fixture
def theirs(shared):
    return shared / "workload" / "hades" / "small" / "hades_export.zip"


def changed(theirs, path, name, change):
    members = members_of(theirs)
    table = change(pd.read_csv(io.BytesIO(members[name])))
    kept = {key: content for key, content in members.items() if "covariate" not in key}
    return write(path, kept | {name: table.to_csv(index=False, na_rep="NA").encode()})


def test_ids_of_comparisons_are_those_of_hades():
    assert comparison_id(1, 2, None) == 894409308
    assert [murmur32(text) for text in (b"", b"test", b"hello")] == [0, 0xBA6BD213, 0x248BFA47]


def test_an_export_of_hades_becomes_a_bundle(theirs):
    [bundle] = read_bundles([theirs])
    given = pd.read_csv(io.BytesIO(members_of(theirs)["cm_result.csv"])).sort_values(RESULT)
    estimates = bundle.tables["estimate"]
    assert (bundle.site, len(estimates)) == ("small", len(given))
    # One fit has no peak, and stopped at a log ratio of 36 with a standard error of 181.
    usable = (given.se_log_rr < 100).to_numpy()
    assert (estimates.status == "estimated").tolist() == usable.tolist()
    np.testing.assert_allclose(estimates.cal_rr[usable], given.calibrated_rr[usable], rtol=1e-12)
    assert estimates.target_outcomes.tolist() == given.target_outcomes.tolist()
    first = estimates.iloc[0]
    points = bundle.tables["likelihood_profile"].query(
        "analysis == @first.analysis and question_id == @first.question_id"
    )
    assert points.log_likelihood.max() == 0
    assert np.interp(0, -points.slope, points.log_rr) == pytest.approx(first.log_rr, abs=0.02)


@pytest.mark.parametrize(("to_pool", "verdict"), [(1, "pool_only"), (0, "sealed")])
def test_the_unblinding_flags_are_honoured(theirs, tmp_path, to_pool, verdict):
    def blind(summary):
        return summary.assign(unblind=0, unblind_for_evidence_synthesis=to_pool)

    path = changed(theirs, tmp_path / "site.zip", "cm_diagnostics_summary.csv", blind)
    tables = read_bundles([path])[0].tables
    asked = tables["estimate"].query("true_rr.isna()")
    assert set(zip(asked.status, asked.verdict, strict=True)) == {("blinded", verdict)}
    assert asked[[*EFFECTS, "target_outcomes", "comparator_outcomes"]].isna().all(axis=None)
    assert tables["likelihood_profile"].question_id.isin(asked.question_id).any() == to_pool


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("cm_result.csv", lambda t: t.assign(database_id="other"), "2 databases"),
        ("cm_result.csv", lambda t: pd.concat([t, t]), "a row twice"),
        ("cm_result.csv", lambda t: t.assign(target_outcomes=1.5), "not a whole number"),
        ("cm_result.csv", lambda t: t.drop(columns="log_rr"), "no column log_rr"),
        ("cm_target_comparator_outcome.csv", lambda t: t[1:], "what each result is of"),
        ("cm_analysis.csv", lambda t: t.assign(definition="{"), "not a JSON object"),
        ("cm_analysis.csv", lambda t: t.assign(definition=t.definition[0]), "another protocol"),
    ],
)
def test_a_faulty_export_is_refused(theirs, tmp_path, name, change, words):
    with pytest.raises(InputError, match=rf"site\.zip: .*{words}"):
        read_bundles([theirs, changed(theirs, tmp_path / "site.zip", name, change)])


def test_our_tables_have_the_columns_of_a_real_export(theirs, small_run, tmp_path):
    ours = tables_of(export_bundle(small_run, "North", tmp_path / "n.zip", layout="hades"))
    given = members_of(theirs)
    for name, table in ours.items():
        assert set(table) == set(next(csv.reader(io.StringIO(given[f"{name}.csv"].decode()))))


def test_a_blinded_export_has_no_effect_and_no_flag(small_run, tmp_path):
    tables = tables_of(export_bundle(small_run, "North", tmp_path / "n.zip", layout="hades"))
    asked = tables["cm_target_comparator_outcome"].query("outcome_of_interest == 1")
    results = tables["cm_result"].merge(asked)
    assert len(results) == 2
    assert results.filter(regex="rr|ci_95|p$").isna().all(axis=None)
    assert set(results.target_outcomes) == set(results.comparator_outcomes) == {-2405}
    assert tables["cm_likelihood_profile"].merge(asked).empty
    assert not tables["cm_diagnostics_summary"].merge(asked).filter(like="unblind").any(axis=None)
    assert tables["cm_result"].filter(regex="subjects|days|outcomes").notna().all(axis=None)


def test_our_export_reads_back_without_what_was_opened_by_override(overridden_run, tmp_path):
    for site in ("North", "South"):
        path = tmp_path / f"{site}.zip"
        command("export", overridden_run, "--site-name", site, "--out", path, "--format", "hades")
        elsewhere(path)
    back = read_bundles(tmp_path.glob("*.zip"))[0].tables["estimate"]
    [bundle] = read_bundles([export_bundle(overridden_run, "East", tmp_path / "east.zip")])
    own = bundle.tables["estimate"].query("status == 'estimated' and overridden != True")
    assert back.query("true_rr.isna()").status.tolist() == ["blinded", "estimated"]
    in_order = [
        rows.query("status == 'estimated'")[["true_rr", *EFFECTS]].sort_values(EFFECTS).to_numpy()
        for rows in (back, own)
    ]
    np.testing.assert_array_equal(*in_order)
    with pytest.raises(InputError, match="combine one kind"):
        read_bundles([path, tmp_path / "east.zip"])


@undrawn()
def test_sites_that_pass_are_pooled_from_our_export_as_from_bundles(opened_run, tmp_path):
    ratios = []
    for layout in ("bundle", "hades"):
        files = [export_bundle(opened_run, n, tmp_path / f"{n}.zip", layout=layout) for n in "ab"]
        combine(map(elsewhere, files), out=tmp_path / layout)
        ratios.append(read_results(tmp_path / layout).query("true_rr.isna()").rr.dropna().tolist())
    assert len(ratios[0]) == 1
    assert ratios[1] == ratios[0]


def test_the_controls_of_a_failed_analysis_are_not_flagged_as_fit_to_pool(small_run, tmp_path):
    tables = tables_of(export_bundle(small_run, "North", tmp_path / "n.zip", layout="hades"))
    controls = tables["cm_target_comparator_outcome"].query("outcome_of_interest == 0")
    rows = tables["cm_diagnostics_summary"].merge(controls)
    failed = rows.filter(like="_diagnostic").drop(columns="mdrr_diagnostic").eq("FAIL").any(axis=1)
    assert failed.groupby(rows.analysis_id).all().tolist() == [True, False]
    assert (rows.unblind_for_evidence_synthesis == ~failed).all()
    assert (rows.unblind == (~failed & (rows.mdrr_diagnostic == "PASS"))).all()
    assert rows.ease.notna().all()
