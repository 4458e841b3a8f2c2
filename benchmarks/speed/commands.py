"""Whole commands, each in a process of its own, as users start them."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from typing import NamedTuple

import ohdsi_lite

ANOTHER_ANALYSIS = """
[analyses.one_more]
same_as = "{first}"
adjustment = {{ method = "match", max_ratio = 1, caliper = 0.1 }}
"""


class Cost(NamedTuple):
    cpu: float = 0
    wall: float = 0
    megabytes: float = 0

    def then(self, other):
        peak = max(self.megabytes, other.megabytes)
        return Cost(self.cpu + other.cpu, self.wall + other.wall, peak)


def table(first_heading, costs, peak="Peak"):
    print(f"| {first_heading} | CPU (s) | Wall (s) | {peak} (MB) |\n|---|--:|--:|--:|")
    for name, cost in costs.items():
        print(f"| {name} | {cost.cpu:.1f} | {cost.wall:.1f} | {cost.megabytes:,.0f} |", flush=True)


def cost_of(command, log, **options):
    started = time.perf_counter()
    with log.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, **options)
        _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(log.read_text())
    wall = time.perf_counter() - started
    return Cost(usage.ru_utime + usage.ru_stime, wall, usage.ru_maxrss / 1024)


def _verb(job, *arguments, module="ohdsi_lite", **options):
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return cost_of(command, job.folder / "log", **options)


def _study(job, out, *more, **options):
    """From a cold store to the unblinded report."""
    shutil.rmtree(out, ignore_errors=True)
    run = _verb(job, "run", job.study, "--cdm", job.cdm, "--out", out, *more, **options)
    return run.then(_verb(job, "unblind", out, "--reason", "Speed", "--override", *more, **options))


def _by_stage(job, *more, **variables):
    record = job.folder / "stages.jsonl"
    record.write_text("")
    environment = os.environ | variables | {"STAGES": str(record)}
    whole = _study(
        job, job.folder / "out", *more, module="benchmarks.speed.staged", env=environment
    )
    costs, calls = defaultdict(Cost), defaultdict(int)
    for line in record.read_text().splitlines():
        name, *cost = json.loads(line)
        costs[name] = costs[name].then(Cost(*cost))
        calls[name] += 1
    return whole, costs, calls


def compile_time(job):
    """With no machine code at hand, as after an install."""
    _, costs, _ = _by_stage(job, "--threads", 1, NUMBA_CACHE_DIR=str(job.folder / "machine_code"))
    table("Once for each install", {"Compiling": costs["compiling"]})
    _study(job, job.folder / "out")  # the other parts start with the usual cache filled


def stages(job):
    limit = ["--memory-limit", job.memory_limit] if job.memory_limit else []
    whole, costs, calls = _by_stage(job, "--threads", job.threads, *limit)
    cpu, wall = (sum(cost[i] for cost in costs.values()) for i in range(2))
    rest = Cost(whole.cpu - cpu, whole.wall - wall, whole.megabytes)
    named = {name.capitalize(): cost for name, cost in costs.items()}
    table("Stage", named | {"Start-up and the rest": rest, "**Whole**": whole}, "Peak so far")
    if models := calls["rate models"]:
        print(f"\n{models} rate models, {costs['rate models'].cpu / models:.2f} CPU s each.")


def threads(job):
    costs = {n: _study(job, job.folder / f"threads_{n}", "--threads", n) for n in (1, 2)}
    table("Threads", costs)
    one, two = (ohdsi_lite.read_results(job.folder / f"threads_{n}") for n in costs)
    print(f"\nWall time of two: {costs[2].wall / costs[1].wall:.0%}. Equal: {one.equals(two)}.")


def iteration(job):
    folder = job.folder / "iteration"
    folder.mkdir()
    for file in [job.study, *job.study.parent.glob("*.csv")]:
        shutil.copyfile(file, folder / file.name)
    study, out = folder / job.study.name, folder / "out"
    costs = {}
    for name in ("First run", "Nothing changed", "One more analysis"):
        if name == "One more analysis":
            first = ohdsi_lite.read_results(out).analysis[0]
            study.write_text(study.read_text() + ANOTHER_ANALYSIS.format(first=first))
        costs[name] = _verb(job, "run", study, "--cdm", job.cdm, "--out", out)
    table("`run`", costs)
