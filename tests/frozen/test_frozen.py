"""What each earlier format wrote is still opened whole. `freeze` adds one."""

import json
import zipfile
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from ohdsi_lite.results import schema as results_schema
from ohdsi_lite.store import private
from ohdsi_lite.store.database import open_store
from testbed.commands import as_json, command
from testbed.outputs import undrawn
from tests.frozen.freeze import FOLDER, todays_file
from tests.network.sharing import members_of, resealed, write

pytestmark = pytest.mark.slow


@pytest.fixture(params=sorted(FOLDER.glob("*.zip")), ids=lambda file: file.stem)
def frozen(request, tmp_path, monkeypatch):
    """Unpacks into the working directory, and gives the results as they were first printed."""
    with zipfile.ZipFile(request.param) as zipped:
        zipped.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("results.json").read_text())


def asked(rows):
    return {(row["analysis"], row["question_id"]): row for row in rows if row["true_rr"] is None}


def test_todays_formats_are_frozen():
    assert todays_file().exists(), "run: python -m tests.frozen.freeze"


@pytest.mark.parametrize(
    ("file", "kind", "schema"),
    [("private/store.duckdb", "private", private), ("results.duckdb", "results", results_schema)],
)
def test_a_frozen_store_migrates_to_todays_tables(frozen, file, kind, schema):
    with open_store(Path("out", file), kind) as connection:
        changes = compare_metadata(MigrationContext.configure(connection), schema.metadata)
    assert changes == [], "a change of the tables needs a migration of its own"


def test_a_frozen_folder_is_read_reported_and_exported(frozen):
    rows = as_json("results", "out")
    assert [{key: row[key] for key in frozen[0]} for row in rows] == frozen
    status = as_json("status", "out")
    assert (status["state"], status["unblindings"][0]["reason"]) == ("finished", "Frozen")
    assert as_json("query", "out", "--private", "SELECT source FROM run") == [{"source": "cdm"}]
    assert "Frozen" in Path(as_json("report", "out")["report"]).read_text("utf-8")

    command("export", "out", "--site-name", "Today", "--out", "today.zip")
    both = ["combine", "bundle.zip", "today.zip", "--out", "network", "--method", "fixed"]
    assert "the same run" in command(*both, exit_code=2).stderr
    members = members_of("bundle.zip")
    write("bundle.zip", resealed(members, source="elsewhere"))
    command(*both)
    pooled = asked(as_json("results", "network"))
    opened = {key: row["rr"] for key, row in asked(frozen).items() if row["status"] == "estimated"}
    assert opened
    # Two sites with the same data pool to its estimate, but for the interpolation of profiles.
    # A protected estimate has noise, so the pool then lies between the two that left.
    sites = as_json("query", "network", "SELECT * FROM estimate WHERE site <> 'pooled'")
    assert not all(pooled[key]["protected"] for key in opened)
    for key, rr in opened.items():
        left = [row["rr"] for row in sites if (row["analysis"], row["question_id"]) == key]
        ends = left if pooled[key]["protected"] else [rr]
        assert 0.99 * min(ends) <= pooled[key]["rr"] <= 1.01 * max(ends)


@undrawn()
def test_a_frozen_folder_is_unblinded_and_its_package_runs(frozen):
    assert "blinded" in {row["status"] for row in frozen}
    command("unblind", "out", "--reason", "Later", "--override", "--threads", 1)
    opened = asked(as_json("results", "out"))
    assert opened.keys() == asked(frozen).keys()
    assert {row["status"] for row in opened.values()} - {"not_estimable"} == {"estimated"}

    command("run", "study.zip", "--cdm", "cdm", "--out", "out", "--threads", 1)
    assert asked(as_json("results", "out")) == opened
    assert [each["in_force"] for each in as_json("status", "out")["unblindings"]] == [True, True]


@undrawn()
def test_a_frozen_study_stays_unblinded_and_says_where_it_was_recomputed(frozen):
    command("run", "study.zip", "--cdm", "cdm", "--out", "out", "--threads", 1)
    now = asked(as_json("results", "out"))
    for key, then in asked(frozen).items():
        assert now[key]["protocol_hash"] == then["protocol_hash"]
        if then["status"] == "estimated":
            assert now[key]["status"] == "estimated"
            moved = now[key]["cal_ci_95_ub"] != pytest.approx(then["cal_ci_95_ub"], abs=0.01)
            assert now[key]["recomputed"] or not moved
