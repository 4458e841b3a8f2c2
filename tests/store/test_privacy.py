"""What holds rows or unmasked counts is its owner's alone, and what is to be shared is not."""

import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

import ohdsi_lite
from ohdsi_lite.errors import InputError
from ohdsi_lite.io import writing
from ohdsi_lite.network.export.writing import export_bundle, write_masked_report
from ohdsi_lite.store.folder import OutputFolder
from testbed.studies import write_study

pytestmark = pytest.mark.skipif(os.name == "nt", reason="reads POSIX modes")


@pytest.fixture(autouse=True)
def open_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def readable(folder):
    found = (folder, *folder.rglob("*"))
    return {path.relative_to(folder).as_posix() for path in found if path.stat().st_mode & 0o077}


def test_a_run_is_private_and_only_what_is_masked_can_be_shared(small_cdm, tmp_path):
    out = tmp_path / "new" / "out"
    ohdsi_lite.run_study(write_study(tmp_path), cdm=small_cdm, out=out)
    assert readable(out) == set()
    shared = [write_masked_report(out), export_bundle(out, "North", out / "north.zip")]
    assert readable(out) - {"north.steward.html"} == {"report-masked.html", "north.zip"}
    assert all(path.stat().st_mode & 0o004 for path in shared)


@pytest.mark.parametrize("others", [[], ["notes.txt"]])
def test_an_open_folder_is_closed_unless_it_holds_other_things(small_run, others):
    for name in others:
        (small_run / name).touch()
    for path in (small_run, small_run / "private"):
        path.chmod(0o755)
    for path in (*small_run.rglob("*.duckdb"), small_run / "report.html"):
        path.chmod(0o644)
    ohdsi_lite.unblind(small_run, reason="A test")
    assert readable(small_run) == ({".", *others} if others else set())


def test_an_empty_folder_is_closed_but_not_a_home_or_a_common_one(tmp_path, monkeypatch):
    modes = {"empty": 0o755, "home": 0o755, "common": 0o1777}
    monkeypatch.setattr(Path, "home", lambda: tmp_path / "home")
    for name, mode in modes.items():
        (tmp_path / name).mkdir()
        (tmp_path / name).chmod(mode)
        OutputFolder(tmp_path / name).make()
    found = {name: (tmp_path / name).stat().st_mode & 0o7777 for name in modes}
    assert found == modes | {"empty": 0o700}


def test_a_file_is_private_while_it_is_written_and_whatever_it_replaces(tmp_path):
    (tmp_path / "scores.csv").touch()
    with writing.written_whole(tmp_path / "scores.csv") as aside:
        aside.write_text("rows")
        assert not aside.parent.stat().st_mode & 0o077
    assert [path.stat().st_mode & 0o777 for path in tmp_path.iterdir()] == [0o600]


@pytest.fixture
def windows(monkeypatch):
    seen = SimpleNamespace(commands=[], status=0)

    def run(command, **_):
        seen.commands.append(command)
        return SimpleNamespace(returncode=seen.status)

    monkeypatch.setattr(writing, "ON_WINDOWS", True)
    monkeypatch.setattr(subprocess, "run", run)
    return seen


@pytest.mark.parametrize(("new_python", "exists"), [(True, False), (False, False), (True, True)])
def test_windows_gets_an_access_list_where_mkdir_sets_none(
    windows, tmp_path, monkeypatch, new_python, exists
):
    monkeypatch.setattr(writing, "MKDIR_RESTRICTS", new_python)
    if exists:
        (tmp_path / "out").mkdir()
    OutputFolder(tmp_path / "out").make()
    wanted = [] if new_python and not exists else [[str(tmp_path / "out"), "/inheritance:r"]]
    assert [command[1:3] for command in windows.commands] == wanted


def test_no_rows_go_into_a_folder_that_windows_will_not_close(windows, tmp_path):
    windows.status, folder = 5, OutputFolder(tmp_path)
    folder.private.parent.mkdir()
    with pytest.raises(InputError, match="access list"):
        folder.make(folder.private.parent)
