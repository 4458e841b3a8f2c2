"""Does a copy that was killed and resumed give the files' estimates, and in how much memory?

    python -m benchmarks.warehouses --study STUDY.toml --cdm PARQUET_FOLDER
    python -m benchmarks.warehouses --rows 400000 4000000

Starts its own servers, as the tests do. Exits with 1 if an estimate differs at all.
"""

import argparse
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pyarrow as pa

import ohdsi_lite
from benchmarks.engines import largest_gap
from testbed.servers import running_postgres
from testbed.timelines import Timelines
from testbed.warehouses import Sqlite, running_mariadb, store

SERVERS = {
    "sqlite": lambda folder: nullcontext(Sqlite(folder)),
    "postgres": lambda _: running_postgres(),
    "mariadb": lambda _: running_mariadb(),
}
# The kernel's own figure for a child starts from the size of its parent.
MEASURED = """
import sys, time, ohdsi_lite
ohdsi_lite.load_cdm(sys.argv[1], sys.argv[2], **eval(sys.argv[3]))
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0], time.process_time())
"""


def estimates(study, cdm, out):
    ohdsi_lite.run_study(study, cdm=cdm, out=out, threads=1)
    ohdsi_lite.unblind(out, reason="Comparing copies", override=True, threads=1)
    return ohdsi_lite.read_results(out)


def killed_and_resumed(stored, study, out):
    """Gives the number of parts that were there at the kill."""
    words = [sys.executable, "-m", "ohdsi_lite", "load", stored.url, "--out", out, "--study", study]
    words += stored.options()
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        next(line for line in process.stderr if b"Copying measurement" in line)
        time.sleep(0.05)
        process.kill()
    assert (process.returncode, out.exists()) == (-signal.SIGKILL, False)
    parts = len(list(out.parent.glob(f"{out.name}.unfinished/parts/*/*.parquet")))
    assert b"Starting over" not in subprocess.run(words, check=True, capture_output=True).stderr
    return parts


def with_ancestors(rows):
    timelines, ids = Timelines(), np.random.default_rng(0).integers(0, 50_000_000, (2, rows))
    timelines.person(1)
    names = ["ancestor_concept_id", "descendant_concept_id", "min_levels_of_separation"]
    return timelines.arrow() | {"concept_ancestor": pa.table([*ids, ids[0] % 9], names=names)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("--study", type=Path)
    parser.add_argument("--cdm", type=Path, help="a folder with a Parquet file for each table")
    parser.add_argument("--rows", type=int, nargs="+", default=[], help="sizes of one table")
    parser.add_argument("--sources", nargs="+", choices=SERVERS, default=list(SERVERS))
    given, gaps = parser.parse_args(), [0]
    with tempfile.TemporaryDirectory() as name:
        expected = given.study and estimates(given.study, given.cdm, Path(name, "expected"))
        for source in given.sources:
            (folder := Path(name, source)).mkdir()
            with SERVERS[source](folder) as server:
                if given.study:
                    stored, out = store(server, given.cdm), folder / "cdm.duckdb"
                    parts = killed_and_resumed(stored, given.study, out)
                    gaps.append(largest_gap(estimates(given.study, out, folder / "out"), expected))
                    said = f"killed after {parts} parts; largest gap {gaps[-1]:g}"
                    print(f"{source}: {said} in {len(expected)} rows", flush=True)
                for rows in given.rows:
                    stored, out = store(server, with_ancestors(rows)), folder / f"{rows}.duckdb"
                    words = [sys.executable, "-c", MEASURED, stored.url, out, repr(stored.schemas)]
                    peak, seconds = map(float, subprocess.check_output(words).split())
                    said = f"{peak * 1024 / 1e6:.0f} MB, {seconds:.1f} CPU s"
                    print(f"{source}: {rows:,} rows: {said}", flush=True)
    return int(max(gaps) > 0)


if __name__ == "__main__":
    sys.exit(main())
