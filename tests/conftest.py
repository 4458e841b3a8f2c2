import gc
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock
from hypothesis import settings
from threadpoolctl import threadpool_limits

import ohdsi_lite
from ohdsi_lite.report import gallery
from testbed import studies
from testbed.servers import engine, files, need, postgres, server, spark  # noqa: F401
from testbed.warehouses import mariadb, sqlite, warehouse  # noqa: F401

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


def pytest_configure():
    """OpenBLAS's threads would spin on the other worker's core."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # for what is yet to be loaded
    threadpool_limits(1)


def pytest_itemcollected(item):
    # A file stays on one worker, so its fixtures are made once and nobody waits for them.
    if not item.get_closest_marker("xdist_group"):
        item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name}.{item.path.stem}"))
    # What a test asks for can say that it is outside the quick tier.
    asked = set(item.fixturenames)
    chosen = getattr(item, "callspec", None) and item.callspec.params.get("engine")
    if asked & {"postgres", "spark", "server", "browser"} or chosen in ("postgres", "spark"):
        item.add_marker(pytest.mark.server)
    if item.get_closest_marker("server") or "made_once" in asked:
        item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    """As the command line does: sweeping every library's objects again and again is slow."""
    gc.freeze()
    gc.set_threshold(100_000)


@pytest.fixture(scope="session", autouse=True)
def draw():
    """Many tests run the same study, so each of its figures is drawn once for them all."""
    anew, kept = gallery._drawn, {}

    def once(plot):
        return kept.get(plot.key) or kept.setdefault(plot.key, anew(plot))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gallery, "_drawn", once)
        yield anew


@pytest.fixture
def drawn_anew(draw, monkeypatch):
    """For a test of the drawing itself."""
    monkeypatch.setattr(gallery, "_drawn", draw)


@pytest.fixture(scope="session", autouse=True)
def _site_secret(tmp_path_factory):
    """Exports are keyed by a fixed secret, and never by that of whoever runs the tests."""
    file = tmp_path_factory.mktemp("site") / "secret"
    file.write_text("0" * 64)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OHDSI_LITE_SECRET_FILE", str(file))
        yield


@pytest.fixture(scope="session")
def shared():
    """Outside data and reference values, which are kept beside the project."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    need((folder / "reference").is_dir(), "the reference data in ../shared")
    return folder


@pytest.fixture(scope="session")
def made_once(tmp_path_factory, worker_id):
    """Fills a folder once for the whole session, however many workers ask for it."""
    base = tmp_path_factory.getbasetemp()
    base = base if worker_id == "master" else base.parent

    def make(name, fill):
        folder, done = base / name, base / f"{name}.done"
        with FileLock(base / f"{name}.lock"):
            if not done.exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                fill(folder)
                done.touch()
        return folder

    return make


@pytest.fixture(scope="session")
def small_workload(shared, made_once):
    """The CDM of the benchmark workload that HADES's results belong to."""
    generator = shared / "workload" / "make_cdm.py"
    folder = made_once(
        "workload", lambda f: subprocess.run([sys.executable, generator, f], check=True)
    )
    return folder / "cdm"


@pytest.fixture(scope="session")
def demo_run(made_once):
    """A small simulated study, before and after unblinding. Copy a folder before changing it."""

    def fill(folder):
        simulation = ohdsi_lite.simulate(folder, persons=12_000)
        ohdsi_lite.run_study(simulation.study, cdm=simulation.cdm, out=folder / "blinded")
        shutil.copytree(folder / "blinded", folder / "unblinded")
        ohdsi_lite.unblind(folder / "unblinded", reason="A test", override=True)

    folder = made_once("demo", fill)
    names = {name: folder / name for name in ("cdm", "blinded", "unblinded")}
    return SimpleNamespace(study=folder / "study.toml", **names)


@pytest.fixture(scope="session")
def simulated_benchmark(made_once):
    return made_once("benchmark", lambda f: ohdsi_lite.simulate_benchmark(f, persons=20_000))


@pytest.fixture(scope="session")
def small_cdm(made_once):
    return made_once("small_cdm", lambda folder: studies.small_cdm().write(folder))


@pytest.fixture
def small_run(made_once, small_cdm, tmp_path):
    """A folder of this test's own, in which the small study has run and is still blinded."""
    return Path(shutil.copytree(_small_run(made_once, small_cdm), tmp_path / "out"))


@pytest.fixture
def opened_run(made_once, small_cdm, tmp_path):
    """The same once unblinded: the stratified analysis is open, and the crude one sealed."""
    made = _small_run(made_once, small_cdm, reason="Reviewed")
    return Path(shutil.copytree(made, tmp_path / "opened"))


@pytest.fixture
def overridden_run(made_once, small_cdm, tmp_path):
    """The same once unblinded by override."""
    made = _small_run(made_once, small_cdm, reason="Curious", override=True)
    return Path(shutil.copytree(made, tmp_path / "overridden"))


def _small_run(made_once, cdm, *, reason="", override=False):
    def fill(folder):
        if reason:
            shutil.copytree(_small_run(made_once, cdm), folder / "out")
            ohdsi_lite.unblind(folder / "out", reason=reason, override=override)
        else:
            ohdsi_lite.run_study(studies.write_study(folder), cdm=cdm, out=folder / "out")

    return made_once(f"small_run{reason}", fill) / "out"
