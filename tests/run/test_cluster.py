"""A run on a real Dask scheduler: its numbers, what it sends, and what may go wrong."""

import io
import json
import pickle
import signal
import socket
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import ohdsi_lite
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.progress import Progress
from ohdsi_lite.results.store import open_results
from ohdsi_lite.run import cluster, worker
from ohdsi_lite.run.folder import run_state, select
from ohdsi_lite.run.view import comparisons
from ohdsi_lite.stats.events import FOREVER
from testbed import clusters, studies
from testbed.servers import need

pytestmark = pytest.mark.slow

FIRST_ID = 0x1D2C3B4A5968_0000
PASSWORD = "a-password-of-the-database"
STUDY = f"""
[cohorts]
ace = {{ drugs = [100] }}
thiazide = {{ drugs = [200] }}
others = {{ drugs = [2000, 2001, 2002, 2003] }}
angioedema = {{ conditions = [310] }}

[[questions]]
target = "ace"
comparator = "thiazide"
outcomes = ["angioedema"]

[[questions]]
target = "ace"
comparator = "others"
outcomes = ["angioedema"]
analyses = ["matched"]

[subgroups]
older = {{ min_age = 55 }}

[controls]
negative_outcomes = {studies.CONTROLS[:6]}
positive_effect_sizes = [2]
min_events_to_model = 45

[analyses.matched]
design = "cohort_method"
adjustment = {{ method = "match" }}

[analyses.series]
design = "sccs"

[analyses.history]
design = "historical_comparator"

[analyses.cases]
design = "case_control"
first_exposure_only = true
"""


@pytest.fixture(scope="module")
def dask(tmp_path_factory):
    need(find_spec("distributed"), "the extra dask")
    with clusters.loopback(tmp_path_factory.mktemp("dask")) as running:
        yield running


@pytest.fixture(scope="module")
def runs(dask, small_cdm, tmp_path_factory):
    """One study, here and on the cluster, which loses a worker in the middle of a task."""
    folder = tmp_path_factory.mktemp("runs")
    (cdm := folder / "a-secret-place").mkdir()
    for file in small_cdm.glob("*.parquet"):
        rows = pd.read_parquet(file, dtype_backend="pyarrow")
        if "person_id" in rows:
            rows["person_id"] = rows.person_id.astype("int64") * 7 + FIRST_ID
        rows.to_parquet(cdm / file.name)
    study, here, there = studies.write_study(folder, text=STUDY), folder / "here", folder / "there"
    with pytest.MonkeyPatch.context() as patch, clusters.relay_to(dask.address) as relay:
        patch.setenv("PGPASSWORD", PASSWORD)
        for limit in ("MOST_ESTIMATES", "MOST_COMPARISONS"):  # an overview draws no figure
            patch.setattr(comparisons, limit, 0)
        ohdsi_lite.run_study(study, cdm=cdm, out=here, threads=1)
        ohdsi_lite.unblind(here, reason="A test", override=True)
        (site := folder / "site.toml").write_text(f"cluster = {json.dumps(relay.address)}")
        with ThreadPoolExecutor(1) as background:
            run = background.submit(ohdsi_lite.run_study, study, cdm=cdm, out=there, site=site)
            lost = lose_a_worker(dask, run)
            run.result()
        ohdsi_lite.unblind(there, reason="A test", override=True, cluster=relay.address)
    log = dask.client.run_on_scheduler(
        lambda dask_scheduler: [tuple(each[:3]) for each in dask_scheduler.transition_log]
    )
    done = Counter(key for key, *change in log if change == ["processing", "memory"])
    return SimpleNamespace(
        study=study, cdm=cdm, here=here, there=there, relay=relay, lost=lost, done=done
    )


def lose_a_worker(dask, run):
    """What it was computing, and what it held."""
    while not run.done():
        if address := dask.busy_worker("controls"):
            process = dask.workers[address]
            process.send_signal(signal.SIGSTOP)
            time.sleep(0.3)  # for its last messages
            if computing := dask.client.processing()[address]:
                held = dask.client.has_what()[address]
                dask.workers.pop(address).kill()
                return SimpleNamespace(computing=set(computing), held=set(held))
            process.send_signal(signal.SIGCONT)
        time.sleep(0.02)
    return None


@pytest.mark.server
def test_the_numbers_and_the_cache_are_a_local_runs(runs):
    here, there = runs.here, runs.there
    results = ohdsi_lite.open_results(here)
    made = results.controls.query("true_rr == 2 and status == 'estimated'")
    assert set(made.analysis) >= {"matched", "series", "cases"}
    assert results.table("estimate").query("true_rr.isna()").rr.notna().any()

    with open_results(here) as local, open_results(there) as remote:
        names = local.select("SELECT table_name FROM information_schema.tables")["table_name"]
        for name in set(names.to_pylist()) - {"study", "unblinding"}:
            both = (each.select(f"FROM {name}").to_pandas() for each in (local, remote))
            pd.testing.assert_frame_equal(*both, check_exact=True, obj=name)
    for name in ("injected_outcome", "propensity_score"):
        both = (select(str(out), f"FROM {name}", private=True) for out in (here, there))
        rows, again = (each.to_pandas() for each in both)
        pd.testing.assert_frame_equal(rows, again, check_exact=True)
        assert rows.subject_id.min() > FIRST_ID
    steps, again = (run_state(each).steps.set_index("step").cached for each in (here, there))
    assert steps.to_dict() == again.to_dict()
    kinds = Counter(key.partition("-")[0] for key in runs.done)
    assert kinds["rates"] >= steps["rate models"] > 0
    assert kinds["propensity"] >= steps["propensity models"] > 0
    assert kinds["effects"]


@pytest.mark.server
def test_a_lost_worker_costs_only_its_tasks(runs):
    assert runs.lost.computing <= set(runs.done)
    assert {key for key, times in runs.done.items() if times > 1} <= runs.lost.held


@pytest.mark.server
def test_no_id_address_or_password_is_sent(runs):
    contents = list(runs.relay.contents())
    assert len(contents) >= len(runs.done)
    assert any(b"angioedema" in each for each in contents)
    shared_by_ids = [FIRST_ID.to_bytes(8, "little")[2:], FIRST_ID.to_bytes(8, "big")[:6]]
    shared_by_ids += [np.float64(FIRST_ID).tobytes()[2:], str(FIRST_ID)[:13].encode()]
    assert shared_by_ids[0] in pickle.dumps(np.array([FIRST_ID + 7 * 2400]))
    for secret in [*shared_by_ids, runs.cdm.name.encode(), PASSWORD.encode()]:
        assert not any(secret in each for each in [*contents, *runs.relay.sent])


class WithoutShared(pickle.Unpickler):
    def persistent_load(self, _):
        return None


@pytest.mark.server
def test_only_a_design_that_reads_the_calendar_gets_dates(runs):
    sent = [WithoutShared(io.BytesIO(each)).load() for each in runs.relay.contents()]
    calls = [each[1] for each in sent if isinstance(each, tuple)]
    latest = Counter()
    for task, data, *_ in (each for each in calls if each and hasattr(each[0], "analysis")):
        tables = [data.cohorts, data.periods, *map(vars, filter(is_people, data.known.values()))]
        for table in (each for each in tables if each is not None):
            for name in (n for n in table if n.endswith(("_day", "_from", "_start", "_end"))):
                days = np.asarray(table[name])
                latest[task.analysis] = days[days != FOREVER].max(initial=latest[task.analysis])
        with pytest.raises(LookupError):
            data.events(replace(task.exposure.target, id=-1))
    assert set(latest) == {"matched", "series"}
    assert latest["matched"] < 10 * 365 < 30 * 365 < latest["series"]


def is_people(known):
    return hasattr(known, "person")


@pytest.mark.server
def test_a_worker_of_another_version_is_refused_also_if_it_comes_late(dask):
    def install(version):
        dask.client.run(lambda: setattr(worker, "__version__", version))

    try:
        with cluster.connected(dask.address, Progress()) as running:
            assert running.call("test", max, 1, 2) == 2
            install("0.0.1")
            with pytest.raises(InputError, match=r"0\.0\.1"):
                running.call("test", max, 1, 2)
        with pytest.raises(InputError, match=r"0\.0\.1"):
            cluster.connected(dask.address, Progress()).__enter__()
    finally:
        install(ohdsi_lite.__version__)


@pytest.mark.server
def test_a_lost_scheduler_ends_the_wait(tmp_path):
    need(find_spec("distributed"), "the extra dask")
    warned = []
    progress = Progress()
    progress.warn = warned.append
    with (
        clusters.loopback(tmp_path, workers=0) as empty,
        cluster.connected(empty.address, progress) as running,
        ThreadPoolExecutor(1) as background,
    ):
        waiting = background.submit(running.call, "test", max, 1, 2)
        empty.client.close()
        empty.scheduler.kill()
        assert isinstance(waiting.exception(60), InputError)
    assert len(warned) == 1


@pytest.mark.server
def test_an_address_where_nobody_answers(monkeypatch):
    need(find_spec("distributed"), "the extra dask")
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 0.2)
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{taken.getsockname()[1]}"
        with pytest.raises(InputError, match=address):
            cluster.connected(address, Progress()).__enter__()


@pytest.mark.parametrize(
    "address", ["", "localhost", "localhost:0", "inproc://a:1", f"tcp://me:{PASSWORD}@localhost:1"]
)
def test_a_faulty_address_is_refused_and_not_repeated(address, tmp_path):
    with pytest.raises(InputError, match="--cluster") as refused:
        ohdsi_lite.unblind(tmp_path, reason="A test", cluster=address)
    assert PASSWORD not in str(refused.value)


def test_a_study_file_cannot_name_a_cluster(tmp_path):
    with pytest.raises(InputError, match="cluster"):
        ohdsi_lite.check_study(studies.write_study(tmp_path, text=f'cluster = "a:1"{STUDY}'))


def test_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(InputError, match=r"ohdsi-lite\[dask\]"):
        cluster.connected("127.0.0.1:0", Progress()).__enter__()
