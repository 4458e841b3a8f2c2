import json
import os

import pytest

from ohdsi_lite import InputError, pack_study, read_results, run_study, unblind
from ohdsi_lite.results.store import open_results
from ohdsi_lite.study import package
from ohdsi_lite.study.reading import read_study
from testbed.commands import as_json, command
from testbed.studies import CONTROLS, RARE_CONTROL, write_study
from tests.network.sharing import members_of, resealed, write

pytestmark = pytest.mark.slow

QUERY = (
    "SELECT person_id AS subject_id, condition_start_date AS cohort_start_date "
    "FROM condition_occurrence WHERE condition_concept_id = 310"
)
LISTED = str([*CONTROLS, RARE_CONTROL])


@pytest.fixture
def study(tmp_path):
    """A study that names a query and a list of controls."""
    folder = tmp_path / "coordinator"
    folder.mkdir()
    (folder / "outcome.sql").write_text(QUERY)
    (folder / "controls.csv").write_text("concept_id\n" + "\n".join(map(str, CONTROLS)))
    edits = [("{ conditions = [310] }", '{ sql = "outcome.sql" }'), (LISTED, '"controls.csv"')]
    return write_study(folder, *edits)


@pytest.fixture
def packed(study, tmp_path):
    pack_study(study, tmp_path / "study.zip")
    return tmp_path / "study.zip"


def altered(packed, change):
    members = members_of(packed)
    raw = json.loads(members["study.json"])
    change(raw)
    return write(packed, resealed(members | {"study.json": json.dumps(raw).encode()}))


def test_a_package_is_the_same_study_without_files_or_paths(study, packed):
    assert read_study(packed).finish() == read_study(study).finish()
    members = members_of(packed)
    assert set(members) == {"manifest.json", "study.json"}
    for word in ("coordinator", "outcome.sql", "controls.csv"):
        assert word.encode() not in b"".join(members.values())
    shown = as_json("check", packed)
    assert shown["protocol_hash"] == as_json("check", study)["protocol_hash"]
    assert QUERY in command("check", packed).stdout


def test_packing_again_elsewhere_gives_the_same_bytes(study, packed, tmp_path):
    moved = study.parent.rename(tmp_path / "elsewhere") / study.name
    os.utime(moved, (0, 0))
    command("pack", moved, "--out", tmp_path / "again.zip")
    assert (tmp_path / "again.zip").read_bytes() == packed.read_bytes()


def test_a_package_runs_to_the_study_files_results(small_run, small_cdm, tmp_path):
    expected = read_results(small_run)
    pack_study(write_study(tmp_path), tmp_path / "study.zip")
    run_study(tmp_path / "study.zip", cdm=small_cdm, out=small_run, threads=1)
    assert read_results(small_run).equals(expected)


def test_a_benchmark_runs_from_its_package(small_cdm, tmp_path):
    rows = "".join(f"2000,{outcome},all\n" for outcome in CONTROLS[:2])
    (tmp_path / "set.csv").write_text("target_id,outcome_id,stratum\n" + rows)
    text = """
        benchmark = { reference_set = "set.csv" }
        controls = { positive_effect_sizes = [] }
        analyses.own = { design = "self_controlled_cohort" }
    """
    protocol_hash = pack_study(write_study(tmp_path, text=text), tmp_path / "study.zip")
    (tmp_path / "set.csv").unlink()
    command("benchmark", tmp_path / "study.zip", "--cdm", small_cdm, "--out", tmp_path / "out")
    assert list(read_results(tmp_path / "out").protocol_hash) == [protocol_hash] * 2


@pytest.mark.parametrize(
    "sql",
    [
        "DROP TABLE person",
        f"{QUERY}; DELETE FROM person",
        "COPY person TO '{folder}/taken.csv'",
        "SELECT subject_id, cohort_start_date FROM read_csv('{folder}/own.csv')",
        "SELECT subject_id, cohort_start_date FROM '{folder}/own.csv'",
    ],
)
def test_sql_in_a_package_can_only_select_from_the_cdm(packed, small_cdm, tmp_path, sql):
    (tmp_path / "own.csv").write_text("subject_id,cohort_start_date\n1,2020-01-01\n")
    query = {"text": sql.format(folder=tmp_path)}
    altered(packed, lambda raw: raw["cohorts"]["angioedema"].update(sql=query))
    with pytest.raises(InputError, match=r"study\.zip: cohorts\.angioedema"):
        run_study(packed, cdm=small_cdm, out=tmp_path / "out")
    assert not (tmp_path / "taken.csv").exists()


@pytest.mark.parametrize(
    "change",
    [
        lambda raw: raw["controls"].update(negative_outcomes="coordinator/controls.csv"),
        lambda raw: raw["cohorts"]["angioedema"].update(sql="coordinator/outcome.sql"),
    ],
)
def test_a_package_cannot_read_the_sites_files(packed, change):
    assert "may name no file" in read_study(altered(packed, change)).faults[0]


def test_an_edited_study_is_refused(packed):
    [fault] = read_study(altered(packed, lambda raw: raw.update(blind=False))).faults
    assert "protocol hash that it was packed with" in fault


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda m: m | {"study.json": m["study.json"] + b" "}, "does not match its checksum"),
        (lambda m: resealed(m | {"setup.py": b"print()"}), "no part of a package"),
        (lambda m: resealed(m | {"../study.json": b"{}"}), "climbs out"),
        (lambda m: resealed(m | {"study.json": b"[]"}), "no JSON object"),
        (lambda m: resealed(m, format_version=2), "newer format 2"),
        (lambda m: resealed(m, format="ohdsi-lite bundle"), "is no ohdsi-lite study package"),
        (lambda m: m | {"study.json": b" " * (package.MAX_BYTES + 1)}, "limit of 200 MB"),
    ],
)
def test_a_damaged_package_is_refused_by_name(packed, change, words):
    [fault] = read_study(write(packed, change(members_of(packed)))).faults
    assert fault.startswith(str(packed))
    assert words in fault


def test_an_unknown_exposure_stops_a_study_file_but_not_a_package(small_cdm, tmp_path):
    more = """
        unrecorded = { sql = "nobody.sql" }
        unknown = { drugs = [987654] }
        [[questions]]
        target = "unknown"
        comparator = "thiazide"
        outcomes = ["angioedema"]
        [[questions]]
    """
    (tmp_path / "nobody.sql").write_text(f"{QUERY} AND person_id < 0")
    study = write_study(
        tmp_path,
        ('outcomes = ["angioedema"]', 'outcomes = ["angioedema", "unrecorded"]'),
        ("[[questions]]", more),
        (LISTED, f"{[*CONTROLS[:6], 876543]}\npositive_effect_sizes = []"),
    )
    with pytest.raises(InputError) as refusal:
        run_study(study, cdm=small_cdm, out=tmp_path / "out")
    [fault] = refusal.value.faults
    assert "987654" in fault
    pack_study(study, tmp_path / "study.zip")
    run_study(tmp_path / "study.zip", cdm=small_cdm, out=tmp_path / "out", threads=1)
    unblind(tmp_path / "out", reason="A test", override=True, threads=1)

    rows = read_results(tmp_path / "out").query("analysis == 'crude'")
    rows = rows.set_index(["target", "outcome"]).sort_index()
    assert rows.status["ace", "angioedema"] == "estimated"
    assert rows.status["ace", "concept 876543"] == "not_estimable"
    assert "cohort unrecorded" in rows.reason["ace", "unrecorded"]
    assert "cohort unknown" in rows.reason["unknown", "angioedema"]
    with open_results(tmp_path / "out") as results:
        notices = [each for each in results["notice"].message if "this CDM" in each]
    for word in ("987654", "876543", "unrecorded"):
        assert sum(word in notice for notice in notices) == 1
