"""Full disks, signals and rival runs, each at a fixed moment. benchmarks/faults.py tries many."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import duckdb
import pandas as pd
import pytest
import typer
from sqlalchemy import NullPool

import ohdsi_lite
from ohdsi_lite import InputError
from ohdsi_lite.cli.output import explaining_faults
from ohdsi_lite.io.writing import write_whole
from ohdsi_lite.results.store import open_results, write_results
from ohdsi_lite.run import tasks as evaluation
from ohdsi_lite.store.database import StoreBusyError, open_store
from ohdsi_lite.store.private import PrivateStore
from testbed.commands import command
from testbed.outputs import differing, leftovers, stored, undrawn
from testbed.studies import write_study

pytestmark = pytest.mark.slow

resource = pytest.importorskip("resource")


@contextmanager
def room_for(size):
    """No file can grow past `size` bytes."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def write_notice(folder, message):
    tables = {"notice": pd.DataFrame({"message": [message]})}
    write_results(folder / "results.duckdb", tables, site="here", protocol_hash="0", revealed=[])


def notice(folder):
    with open_results(folder) as results:
        return results["notice"].message.item()


# At the last size DuckDB's log fits, and its file does not.
@pytest.mark.parametrize("size", [0, 15_000, 300_000])
def test_results_that_do_not_fit_leave_those_before(size, tmp_path, caplog):
    write_notice(tmp_path, "old")
    (tmp_path / "report.html").write_text("old")
    before = contents(tmp_path)
    with pytest.raises(InputError, match=r"results\.duckdb.*disk is full"), room_for(size):
        write_notice(tmp_path, "new")
    assert contents(tmp_path) == before
    assert not caplog.records


def test_new_results_take_the_old_report_and_log_with_them(tmp_path):
    write_notice(tmp_path, "old")
    with duckdb.connect(tmp_path / "results.duckdb") as editing:
        editing.execute("PRAGMA disable_checkpoint_on_shutdown; UPDATE notice SET message = 'x'")
    (tmp_path / "report.html").write_text("old")
    write_notice(tmp_path, "new")
    assert [file.name for file in tmp_path.iterdir()] == ["results.duckdb"]
    assert notice(tmp_path) == "new"


@pytest.mark.parametrize("size", [0, 5_000])
def test_a_store_that_could_not_be_made_does_not_block_its_folder(size, tmp_path):
    path = tmp_path / "store.duckdb"
    with pytest.raises(InputError, match="disk"), room_for(size), open_store(path, "private"):
        pass
    with open_store(path, "private") as connection:
        assert "run" in set(connection.exec_driver_sql("SHOW TABLES").scalars())


def test_a_package_or_a_loaded_cdm_that_does_not_fit_leaves_nothing(small_cdm, tmp_path):
    study, package = write_study(tmp_path), tmp_path / "study.zip"
    command("pack", study, "--out", package)
    before = contents(tmp_path)
    with room_for(100):
        packing = command("pack", study, "--out", package, exit_code=2)
    with room_for(300_000):
        loading = command("load", small_cdm, "--out", tmp_path / "cdm.duckdb", exit_code=2)
    assert "study.zip cannot be written" in packing.output
    assert "cdm.duckdb cannot be written" in loading.output
    assert (contents(tmp_path), leftovers(tmp_path)) == (before, [])


def test_a_replaced_file_keeps_its_link_and_mode_and_a_pipe_stays_one(tmp_path):
    real, link, pipe = tmp_path / "real", tmp_path / "link", tmp_path / "pipe"
    real.touch(0o600)
    link.symlink_to(real)
    write_whole(link, b"new")
    assert (link.is_symlink(), real.read_bytes(), real.stat().st_mode & 0o777) == (
        True,
        b"new",
        0o600,
    )
    os.mkfifo(pipe)
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_whole(pipe, b"new")
        assert reader.read() == b"new"


KILLED_AT_THE_SWAP = """
import os, pathlib, signal, sys, ohdsi_lite
pathlib.Path.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
ohdsi_lite.unblind(sys.argv[1], reason="Killed", threads=1)
"""


@undrawn()
def test_a_killed_unblinding_leaves_the_old_results_and_is_taken_up(small_run, opened_run):
    blinded = stored(small_run)
    killed = subprocess.run([sys.executable, "-c", KILLED_AT_THE_SWAP, small_run])
    assert (killed.returncode, bool(leftovers(small_run))) == (-signal.SIGKILL, True)
    assert differing(stored(small_run), blinded) == []
    assert "did not finish" in command("results", small_run).output
    ohdsi_lite.unblind(small_run, reason="Reviewed", threads=1)
    assert differing(stored(small_run), stored(opened_run)) == leftovers(small_run) == []


def test_a_signal_while_threads_work_stops_the_run_cleanly(small_run, monkeypatch):
    answer = evaluation._answer

    def signalling(*arguments, **options):
        monkeypatch.setattr(evaluation, "_answer", answer)
        os.kill(os.getpid(), signal.SIGTERM)
        return answer(*arguments, **options)

    monkeypatch.setattr(evaluation, "_answer", signalling)
    threads = set(threading.enumerate())
    stopped = command("unblind", small_run, "--reason", "Stopped", "--threads", 2, exit_code=143)
    assert "Run the same command again" in stopped.output
    assert leftovers(small_run) == []
    for worker in set(threading.enumerate()) - threads:  # A pool misses one that is just starting.
        worker.join(60)
        assert not worker.is_alive()
    assert "interrupted" in command("status", small_run).output


@pytest.mark.parametrize("record", ["record_run", "record_unblinding"])
def test_an_unblinding_that_stops_between_its_records_is_taken_up_again(small_run, record):
    with (
        mock.patch.object(PrivateStore, record, side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        ohdsi_lite.unblind(small_run, reason="Stopped", override=True)
    ohdsi_lite.unblind(small_run, reason="Again", override=True)
    assert "blinded" not in set(ohdsi_lite.read_results(small_run).status)


def test_what_a_killed_writer_left_goes_though_its_file_is_not_written_again(small_run):
    (small_run / "private" / "vocabulary" / "state" / ".answer.unfinished-0a").mkdir(parents=True)
    (small_run / "private" / ".store.duckdb.unfinished-0b").mkdir()
    ohdsi_lite.unblind(small_run, reason="After a kill")
    assert leftovers(small_run) == []


def in_a_query():
    threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
    with duckdb.connect(config={"threads": 1}) as connection:
        connection.execute("SELECT sum(hash(range)) FROM range(20_000_000_000)")


def in_garbage_collection():
    class Garbage:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    Garbage()
    for _ in range(1000):
        time.sleep(0.01)


def in_closing_a_connection():
    class Connection:
        def rollback(self):
            pass

        def close(self):
            signal.raise_signal(signal.SIGINT)

    NullPool(Connection).connect().close()


@pytest.mark.parametrize("verb", [in_a_query, in_garbage_collection, in_closing_a_connection])
def test_ctrl_c_is_neither_lost_nor_a_traceback(verb, caplog):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job has none.
    try:
        with pytest.raises(typer.Exit) as stopped:
            explaining_faults(verb)()
    finally:
        assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert stopped.value.exit_code == 130
    assert not caplog.records


def test_a_second_run_is_refused_even_in_the_same_process(small_run, small_cdm, tmp_path):
    with (
        open_store(small_run / "private" / "store.duckdb", "private"),
        ThreadPoolExecutor() as pool,
    ):
        second = pool.submit(
            ohdsi_lite.run_study, write_study(tmp_path), cdm=small_cdm, out=small_run
        )
        assert isinstance(second.exception(), StoreBusyError)
        assert "is running" in command("status", small_run).output


@pytest.mark.parametrize("store", ["private/store.duckdb", "results.duckdb"])
def test_a_folder_of_a_newer_release_is_refused_byte_for_byte(
    store, small_run, small_cdm, tmp_path
):
    with duckdb.connect(
        small_run / store
    ) as newer:  # The change stays in the log, as after a kill.
        newer.execute("PRAGMA disable_checkpoint_on_shutdown")
        newer.execute("UPDATE alembic_version SET version_num = 'later_9999'")
    before = contents(small_run)
    for words in [
        ["run", write_study(tmp_path), "--cdm", small_cdm, "--out", small_run],
        ["unblind", small_run, "--reason", "Reviewed"],
        ["status", small_run],
        ["export", small_run, "--site-name", "North", "--out", tmp_path / "north.zip"],
    ]:
        assert "Upgrade ohdsi-lite" in command(*words, exit_code=2).output
    assert contents(small_run) == before


@undrawn()
def test_a_rerun_replaces_damaged_results(small_run, small_cdm, tmp_path):
    before = stored(small_run)
    os.truncate(small_run / "results.duckdb", 20_000)
    assert "results.duckdb cannot be" in command("results", small_run, exit_code=2).output
    ohdsi_lite.run_study(write_study(tmp_path), cdm=small_cdm, out=small_run)
    assert differing(stored(small_run), before) == []
