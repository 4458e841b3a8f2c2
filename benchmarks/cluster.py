"""A study on two Dask workers of one thread each, beside two local threads.

    python -m benchmarks.cluster STUDY.toml CDM

Each run is `run` and `unblind` in a new process and an empty folder. The workers are new too.
The study has a `[[questions]]` table for each pair. A run of its first third parts the fixed costs
from those of a further comparison, and is repeated with a worker killed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
import tomllib
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import psutil

import ohdsi_lite
from ohdsi_lite.cli.main import tune_process
from ohdsi_lite.io.progress import Progress

LEGEND_COMPARISONS, WORKERS = 12_946, 100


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
    tune_process()
    run, unblind, stages = ohdsi_lite.run_study, ohdsi_lite.unblind, Stages()
    stages.cpu["Starting"] = time.process_time()
    options = {"threads": 2, "cluster": asked.cluster, "progress": stages}
    study = tomllib.loads(Path(asked.study).read_text("utf-8"))
    if asked.third:
        del study["questions"][len(study["questions"]) // 3 :]
    os.chdir(Path(asked.study).parent)  # its paths are relative
    run(study, cdm=asked.cdm, out=asked.out, **options)
    unblind(asked.out, reason="Speed", override=True, **options)
    stages.cpu["Between stages"] = time.process_time() - stages.cpu.total()
    print(json.dumps(stages.cpu))


def timed(asked, out, *more, then=lambda _: None):
    command = [sys.executable, "-m", "benchmarks.cluster", asked.study, asked.cdm, "--out", out]
    started = time.perf_counter()
    with subprocess.Popen([*command, *more], stdout=subprocess.PIPE) as process:
        then(process)
        printed, _ = process.communicate()
    if process.returncode:
        sys.exit("The run failed.")
    return time.perf_counter() - started, Counter(json.loads(printed))


def cpu_of(processes):
    return sum(sum(psutil.Process(each.pid).cpu_times()[:2]) for each in processes)


def compare(asked, folder):
    from testbed import clusters

    def results(name):
        return ohdsi_lite.read_results(folder / name)

    def kill_a_worker(process):
        while process.poll() is None and not (address := dask.busy_worker("controls")):
            time.sleep(0.05)
        if process.poll() is None:
            dask.workers.pop(address).kill()

    def on_cluster(name, address, *more, **options):
        """Wall seconds; CPU seconds by stage, with the scheduler's; and those of the workers."""
        groups = [*dask.workers.values()], [dask.scheduler]
        before = list(map(cpu_of, groups))
        wall, serial = timed(asked, folder / name, "--cluster", address, *more, **options)
        workers, serial["Scheduler"] = (cpu_of(g) - b for g, b in zip(groups, before, strict=True))
        return wall, serial, workers

    local_wall, local = timed(asked, folder / "local")
    print(f"Two threads: {local_wall:.1f} s, {local.total():.1f} CPU s.", flush=True)
    with clusters.loopback(folder) as dask, clusters.relay_to(dask.address) as relay:
        wall, serial, workers = on_cluster("whole", relay.address)
        print(f"Two workers: {wall:.1f} s, {wall / local_wall:.2f} times as long.")
        print(f"Equal results: {results('whole').equals(results('local'))}.", flush=True)
        _, fewer, _ = on_cluster("third", dask.address, "--third")
        timed(asked, folder / "killed", "--cluster", dask.address, "--third", then=kill_a_worker)
        same = results("killed").equals(results("third"))
        print(f"Workers killed: {2 - len(dask.workers)}. Equal results: {same}.")
    count, third = (
        len(results(name).drop_duplicates(["target", "comparator"])) for name in ("whole", "third")
    )
    sent, received = (sum(map(len, each)) / 1e6 for each in (relay.sent, relay.received))
    print(f"Sent: {sent:.1f} MB. Received: {received:.1f} MB.\n")
    print(f"| Serial CPU s | {count} comparisons | {third} comparisons |\n|---|--:|--:|")
    for label, seconds in serial.most_common():
        print(f"| {label} | {seconds:.1f} | {fewer[label]:.1f} |")
    share = serial.total() / (serial.total() + workers)
    each = (serial.total() - fewer.total()) / (count - third)
    print(f"\nWorkers: {workers:.1f} CPU s. Serial share: {share:.0%}.")
    print(f"A further comparison adds {each:.2f} serial CPU s.")
    hours = LEGEND_COMPARISONS / 3600
    print(
        f"{LEGEND_COMPARISONS:,} such comparisons on {WORKERS} workers: {each * hours:.1f} hours "
        f"serial, {workers / count * hours / WORKERS:.2f} on the workers, and "
        f"{sent / count * LEGEND_COMPARISONS / 1000:.0f} GB sent."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", type=os.path.abspath)
    parser.add_argument("cdm", type=os.path.abspath)
    parser.add_argument("--third", action="store_true", help=argparse.SUPPRESS)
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
