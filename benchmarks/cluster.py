"""A study on two Dask workers of one thread each, beside two local threads.

    python -m benchmarks.cluster STUDY.toml CDM

Each run is `run` and `unblind` in a new process and an empty folder. The workers are new too.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import psutil

import ohdsi_lite
from ohdsi_lite.io.progress import Progress

LEGEND_COMPARISONS, WORKERS = 12_946, 100
# These follow the CDM and the cohorts, and not the number of comparisons.
FIXED = ("Starting", "Reading the CDM", "Connecting", "Checking", "Building cohorts")


class Stages(Progress):
    """The process's CPU seconds in each outermost stage."""

    def __init__(self):
        self.cpu, self._depth = Counter(), 0

    @contextmanager
    def stage(self, label, total=None):
        is_main = threading.current_thread() is threading.main_thread()
        started, self._depth = time.process_time(), self._depth + is_main
        yield lambda _: None
        self._depth -= is_main
        if is_main and not self._depth:
            self.cpu[label] += time.process_time() - started


def one_run(asked):
    run, unblind, stages = ohdsi_lite.run_study, ohdsi_lite.unblind, Stages()
    stages.cpu["Starting"] = time.process_time()
    options = {"threads": 2, "cluster": asked.cluster, "progress": stages}
    run(asked.study, cdm=asked.cdm, out=asked.out, **options)
    unblind(asked.out, reason="Speed", override=True, **options)
    stages.cpu["Between stages"] = time.process_time() - stages.cpu.total()
    print(json.dumps(stages.cpu))


def timed(asked, out, address=None, meanwhile=lambda _: None):
    command = [sys.executable, "-m", "benchmarks.cluster", asked.study, asked.cdm, "--out", out]
    started = time.perf_counter()
    more = ["--cluster", address] if address else []
    with subprocess.Popen([*command, *more], stdout=subprocess.PIPE) as process:
        meanwhile(process)
        printed, _ = process.communicate()
    if process.returncode:
        sys.exit("The run failed.")
    return time.perf_counter() - started, Counter(json.loads(printed))


def cpu_of(processes):
    return sum(sum(psutil.Process(each.pid).cpu_times()[:2]) for each in processes)


def compare(asked, folder):
    from testbed import clusters

    def same(name):
        return ohdsi_lite.read_results(folder / name).equals(ohdsi_lite.read_results(first))

    def kill_a_worker(process):
        while process.poll() is None and not (address := dask.busy_worker("controls")):
            time.sleep(0.05)
        if process.poll() is None:
            dask.workers.pop(address).kill()

    if not asked.cluster_only:
        local_wall, local = timed(asked, folder / "local")
    with clusters.loopback(folder) as dask:
        groups = dask.workers.values(), [dask.scheduler]
        before = list(map(cpu_of, groups))
        with clusters.relay_to(dask.address) as relay:
            first, address = folder / "cluster", relay.address
            wall, here = timed(asked, first, address if asked.cluster_only else dask.address)
            workers, scheduler = (cpu_of(g) - was for g, was in zip(groups, before, strict=True))
            if not asked.cluster_only:
                print(f"Two threads: {local_wall:.1f} s, {local.total():.1f} CPU s.")
                print(f"Two workers: {wall:.1f} s, {wall / local_wall:.2f} times as long.")
                print(f"Equal results: {same('local')}.", flush=True)
                killed, _ = timed(asked, folder / "killed", address, kill_a_worker)
                left = len(dask.workers)
                print(f"With {2 - left} worker killed: {killed:.1f} s. Equal: {same('killed')}.")
    rows = ohdsi_lite.read_results(first)
    count = len(rows.drop_duplicates(["target", "comparator"]))
    sent, received = (sum(map(len, each)) / 1e6 for each in (relay.sent, relay.received))
    print(f"{count} comparisons, {len(rows):,} estimates.")
    print(f"Sent: {sent:.1f} MB. Received: {received:.1f} MB.")
    print(f"CPU s: {here.total():.1f} here, {scheduler:.1f} scheduler, {workers:.1f} workers.")
    for label, seconds in here.most_common():
        print(f"  {seconds:5.1f}  {label}")
    serial = here.total() + scheduler
    print(f"Serial share: {serial / (serial + workers):.0%}.")
    growing = serial - sum(cpu for label, cpu in here.items() if label.startswith(FIXED))
    hours = LEGEND_COMPARISONS / count / 3600
    print(
        f"{LEGEND_COMPARISONS:,} such comparisons on {WORKERS} workers: {growing * hours:.1f} hours"
        f" serial and {workers * hours / WORKERS:.2f} on the workers, with "
        f"{sent * LEGEND_COMPARISONS / count / 1000:.0f} GB sent."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study")
    parser.add_argument("cdm")
    parser.add_argument("--cluster-only", action="store_true", help="just bytes and CPU shares")
    parser.add_argument("--out", help=argparse.SUPPRESS)
    parser.add_argument("--cluster", help=argparse.SUPPRESS)
    asked = parser.parse_args()
    if asked.out:
        one_run(asked)
        return
    with tempfile.TemporaryDirectory() as folder:
        compare(asked, Path(folder))


if __name__ == "__main__":
    main()
