import csv
import io
import re
import shutil
import zipfile
from dataclasses import replace

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ohdsi_lite import InputError, export_bundle, read_results, run_study, unblind
from ohdsi_lite.io import zips
from ohdsi_lite.network import bundles
from ohdsi_lite.network.bundles import POLICIES, read_bundles
from ohdsi_lite.network.export.policy import EXPORT_POLICY
from ohdsi_lite.network.typed_csv import from_csv, result_types, to_csv
from ohdsi_lite.results.schema import metadata
from ohdsi_lite.results.store import open_results
from ohdsi_lite.store.columns import Discloses
from ohdsi_lite.store.database import open_store
from ohdsi_lite.store.private import PrivateStore
from testbed.commands import as_json, command
from testbed.outputs import undrawn
from testbed.studies import write_study
from tests.network.sharing import elsewhere, members_of, resealed, tables_of, write

EFFECTS = [c.name for c in metadata.tables["estimate"].c if c.info["discloses"] is Discloses.EFFECT]


@pytest.fixture
def bundle(small_run, tmp_path):
    return export_bundle(small_run, "North", tmp_path / "north.zip")


def refusal(*paths):
    with pytest.raises(InputError) as raised:
        read_bundles(paths)
    return raised.value.faults


@undrawn()
def test_estimates_and_profiles_arrive_exactly_where_the_site_allows(
    small_run, small_cdm, tmp_path
):
    (tmp_path / "site.toml").write_text("exact_profiles = true")
    run_study(write_study(tmp_path), cdm=small_cdm, out=small_run, site=tmp_path / "site.toml")
    unblind(small_run, reason="A test", override=True, threads=1)
    answer = as_json("export", small_run, "--site-name", "=North", "--out", tmp_path / "n.zip")
    [read] = read_bundles([answer["bundle"]])
    assert read.site == "=North"
    with open_results(small_run) as results:
        for name in metadata.tables:
            assert read.tables[name].dtypes.index.equals(results[name].dtypes.index)
        for name, allowed in EXPORT_POLICY.items():
            exact = allowed.as_stored.split()
            pd.testing.assert_frame_equal(read.tables[name][exact], results[name][exact])
    estimated = read.tables["estimate"].query("status == 'estimated'")
    assert (estimated.ci_95_lb < estimated.ci_95_ub).all()
    assert estimated.overridden[estimated.verdict == "sealed"].tolist() == [True]
    page = (tmp_path / "n.steward.html").read_bytes()
    assert page == members_of(answer["bundle"])["steward.html"]
    assert b"opened by override" in page


def test_only_listed_columns_leave_and_no_count_leaves_as_stored(bundle):
    tables = tables_of(bundle)
    assert tables.keys() >= {*EXPORT_POLICY, "table_one", "absolute_effect"}
    assert {name: list(rows) for name, rows in tables.items()} == {
        name: POLICIES[name].columns for name in tables
    }
    for name, allowed in POLICIES.items():
        for column in map(metadata.tables[name].c.get, allowed.as_stored.split()):
            of_people = column.info["discloses"] in (Discloses.COUNT, Discloses.EFFECT)
            assert not (of_people and column.type.python_type is int), column


def test_a_blinded_site_exports_diagnostics_and_controls_only(bundle):
    tables = read_bundles([bundle])[0].tables
    asked = tables["estimate"].query("true_rr.isna()")
    assert asked.status.tolist() == ["blinded"] * 2
    assert asked[EFFECTS].isna().all(axis=None)
    assert not tables["likelihood_profile"].question_id.isin(asked.question_id).any()
    assert tables["diagnostic"].question_id.isin(asked.question_id).any()


@undrawn()
def test_a_question_that_lacks_only_power_sends_its_profile_and_stays_blinded(
    small_run, small_cdm, tmp_path
):
    def profile():
        [read] = read_bundles([export_bundle(small_run, "North", tmp_path / "north.zip")])
        asked = read.tables["estimate"].query("true_rr.isna() and analysis == 'stratified'")
        points = read.tables["likelihood_profile"].merge(asked[["analysis", "question_id"]])
        return asked.iloc[0], points

    study = write_study(tmp_path, ("[controls]", "[diagnostics]\nmax_mdrr = 1.01\n[controls]"))
    run_study(study, cdm=small_cdm, out=small_run, threads=1)
    assert profile()[1].empty
    unblind(small_run, reason="A test", threads=1)
    row, points = profile()
    assert (row.status, row.verdict) == ("blinded", "pool_only")
    assert row[EFFECTS].isna().all()
    with open_results(small_run) as results:
        assert row.question_id not in set(results["likelihood_profile"].question_id)
    assert read_results(small_run).query("true_rr.isna()")[EFFECTS].isna().all(axis=None)

    unblind(small_run, reason="A test", override=True, threads=1)
    assert len(points)
    assert points.equals(profile()[1])


def test_an_unfinished_run_is_not_exported(small_run, tmp_path):
    with open_store(small_run / "private" / "store.duckdb", "private") as connection:
        store = PrivateStore(connection)
        store.record_run(replace(store.latest_run(), finished=False))
    with pytest.raises(InputError, match="did not finish"):
        export_bundle(small_run, "North", tmp_path / "north.zip")
    assert not (tmp_path / "north.zip").exists()


@undrawn()
def test_the_site_files_minimum_is_the_default_and_the_floor(small_run, small_cdm, tmp_path):
    (tmp_path / "site.toml").write_text("min_cell_count = 11")
    run_study(write_study(tmp_path), cdm=small_cdm, out=small_run, site=tmp_path / "site.toml")
    events = tables_of(export_bundle(small_run, "N", tmp_path / "n.zip"))["estimate"]
    assert events.target_outcomes.min() == -11
    assert (events.target_subjects.dropna() % 11 == 0).all()
    assert not events.target_outcomes.between(0, 10).any()
    with pytest.raises(InputError, match="under the site file's 11"):
        export_bundle(small_run, "N", tmp_path / "n.zip", min_cell_count=5)


@pytest.mark.parametrize(
    ("name", "file", "minimum", "words"),
    [(" ", "n.zip", 5, "--site-name"), ("N", "n.csv", 5, ".zip"), ("N", "n.zip", 0, "from 1 to")],
)
def test_bad_options_are_explained(small_run, tmp_path, name, file, minimum, words):
    options = ["--site-name", name, "--out", tmp_path / file, "--min-cell-count", minimum]
    assert words in command("export", small_run, *options, exit_code=2).stderr


def edited(name, old, new):
    def edit(members):
        assert re.search(old, members[name])
        return resealed(members | {name: re.sub(old, new, members[name], count=1)})

    return edit


def test_a_damaged_bundle_is_refused_by_name(bundle, tmp_path):
    cases = {
        "does not match its checksum": lambda m: m | {"estimate.csv": m["estimate.csv"][:-9]},
        "'metric.csv' is missing": lambda m: {k: v for k, v in m.items() if k != "metric.csv"},
        "not in the manifest": lambda m: m | {"more.csv": b""},
        "no manifest.json": lambda m: {"estimate.csv": m["estimate.csv"]},
        "no JSON object": lambda m: m | {"manifest.json": b"[" * 100_000},
        "newer format 3": lambda m: resealed(m, format_version=3),
        "lacks its format_version": lambda m: resealed(m, format_version="1"),
        "does not name its site": lambda m: resealed(m, site=["North"]),
        "rows of another site": lambda m: resealed(m, site="South"),
        "'../up.csv' climbs out": lambda m: resealed(m | {"../up.csv": b""}),
        "'/root.csv' climbs out": lambda m: resealed(m | {"/root.csv": b""}),
        "'C:up.csv' climbs out": lambda m: resealed(m | {"C:up.csv": b""}),
        "'METRIC.csv' twice": lambda m: resealed(m | {"METRIC.csv": b""}),
        "1,000 members": lambda m: m | {str(n): b"" for n in range(zips.MAX_MEMBERS)},
        "no column log_rr": edited("estimate.csv", b'"log_rr"', b'"other"'),
        "a column twice": edited("estimate.csv", b'"log_rr"', b'"rr"'),
        "estimate.csv cannot be read": edited("estimate.csv", b",-5,", b",few,"),
        "metric.csv cannot be read": edited("metric.csv", b"North", b"\xff"),
        "unknown status": edited("estimate.csv", b'"blinded"', b'"fine"'),
        "blinded question has an effect": edited("estimate.csv", b'"estimated"', b'"blinded"'),
        "estimate is there twice": edited("estimate.csv", rb"\n(.*\n)", rb"\n\1\1"),
        "one study": edited("study.csv", b'""analyses""', b'""other""'),
    }
    members = members_of(bundle)
    for words, change in cases.items():
        [fault] = refusal(bundle, write(tmp_path / "bad.zip", change(members)))
        assert fault.startswith(f"{tmp_path / 'bad.zip'}: ")
        assert words in fault


def test_what_is_no_sound_zip_is_refused(bundle, tmp_path, monkeypatch):
    whole = bundle.read_bytes()
    (tmp_path / "cut.zip").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "flipped.zip").write_bytes(whole[:100] + bytes([whole[100] ^ 255]) + whole[101:])
    link = zipfile.ZipInfo("link.csv")
    link.external_attr = 0o120777 << 16
    write(tmp_path / "link.zip", {link: b"elsewhere"})
    names = ["cut.zip", "flipped.zip", "link.zip", "absent.zip"]
    faults = refusal(*(tmp_path / name for name in names))
    for fault, words in zip(faults, ["damaged", "damaged", "plain file", "be read"], strict=True):
        assert words in fault
    monkeypatch.setattr(bundles, "MAX_BYTES", len(whole))
    assert "more than the limit" in refusal(bundle)[0]


def test_a_repeated_site_and_another_protocol_are_refused_together(bundle, small_run, tmp_path):
    south = elsewhere(export_bundle(small_run, "South", tmp_path / "south.zip"))
    assert [each.site for each in read_bundles([south, bundle])] == ["South", "North"]
    protocol_hash = read_bundles([south])[0].protocol_hash.encode()
    other = {k: v.replace(protocol_hash, b"f" * 16) for k, v in members_of(south).items()}
    again = shutil.copy(bundle, tmp_path / "again.zip")
    first, second = refusal(write(south, resealed(other)), bundle, again)
    assert re.search(r"south\.zip: It is of another protocol", first)
    assert re.search(r"again\.zip: The site 'North' is repeated; .*north\.zip", second)


@pytest.mark.parametrize("layout", ["bundle", "hades"])
@undrawn()
def test_one_run_under_two_names_is_refused(small_run, small_cdm, tmp_path, layout):
    north = export_bundle(small_run, "North", tmp_path / "north.zip", layout=layout)
    run_study(write_study(tmp_path), cdm=small_cdm, out=tmp_path / "again", threads=1)
    south = export_bundle(tmp_path / "again", "South", tmp_path / "south.zip", layout=layout)
    for _ in ("by the source", "by the estimates, as in format 1"):
        [fault] = refusal(north, south)
        assert re.search(r"south\.zip: The site 'South' is the same run.* as 'North'", fault)
        write(south, resealed(members_of(south), source=None))


@given(st.lists(st.text(st.sampled_from("=+-@'\t\r\n\",NA07é ")) | st.none(), min_size=1))
def test_text_stays_text_in_a_spreadsheet_and_comes_back(texts):
    frame, types = pd.DataFrame({"site": "a", "message": texts}), result_types("notice")
    content = to_csv(frame, types)
    assert from_csv("notice.csv", content, types).message.tolist() == texts
    for _, cell in csv.reader(io.StringIO(content.decode(), newline="")):
        assert not cell.startswith(("=", "+", "-", "@", "\t", "\r"))


def test_the_masked_report_shows_no_exact_count(small_run):
    command("report", small_run, "--masked", "--min-cell-count", 50)
    page, own = ((small_run / name).read_text() for name in ("report-masked.html", "report.html"))
    row = read_results(small_run).iloc[0]
    exact = f"{row.target_subjects:,} / {row.comparator_subjects:,}"
    assert exact in own
    assert exact not in page
    assert f"{row.target_subjects // 50 * 50:,} / {row.comparator_subjects // 50 * 50:,}" in page
    assert "&lt;50 / &lt;50" in page
    with open_results(small_run) as results:
        assert not any(detail in page for detail in results["diagnostic"].detail)
    assert "not masked" not in page
