"""How long fifty bundles take to combine, and how often pooled intervals cover the truth.

Run from the project's root: python -m benchmarks.network [speed] [coverage] [demo]
"""

import json
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from resource import RUSAGE_CHILDREN, getrusage

import numpy as np
import pandas as pd

from ohdsi_lite.demo import run_demo
from ohdsi_lite.io.progress import Progress
from ohdsi_lite.network import pooling
from ohdsi_lite.network.pooling import pool_bundles
from ohdsi_lite.results.store import open_results
from testbed.sites import site, write

SITES, ANALYSES, CONTROLS = 50, 3, 50
MOST_SECONDS = 60
NETWORKS, LEAST_COVERAGE = 25, 0.92


def network(rng, sites, truths, events, shared_sd, own_sd, positives=0):
    """Each site has a mean bias; each outcome has one that all sites share, and one at each."""
    true_rr = np.r_[truths, np.ones(CONTROLS)]
    expected = np.exp(rng.uniform(*np.log(events), len(true_rr)))
    shared = rng.normal(0, shared_sd, len(true_rr))
    for number in range(sites):
        bias = rng.normal(0.1, 0.1) + shared + rng.normal(0, own_sd, len(true_rr))
        exposed, unexposed = rng.poisson(expected * true_rr * np.exp(bias)), rng.poisson(expected)
        counts = list(zip(exposed.tolist(), unexposed.tolist(), strict=True))
        questions = {f"question {i}": pair for i, pair in enumerate(counts[: len(truths)])}
        controls = {f"control {i}": pair for i, pair in enumerate(counts[len(truths) :])}
        for parent, (first, second) in list(controls.items())[:positives]:
            controls |= {(parent, rr): (round(first * rr), second) for rr in (1.5, 2.0, 4.0)}
        yield site(f"site {number:02}", questions, controls)


def in_every_analysis(bundle):
    tables = {
        name: pd.concat([rows.assign(analysis=f"analysis {i}") for i in range(ANALYSES)])
        for name, rows in bundle.tables.items()
        if "analysis" in rows
    }
    return replace(bundle, tables=bundle.tables | tables)


def speed():
    """Counts are small, so that nearly all is pooled the slower way, by profiles."""
    sites = network(np.random.default_rng(1), SITES, [2, 1], (3, 30), 0.1, 0.1, positives=30)
    with tempfile.TemporaryDirectory() as folder:
        files = [write(in_every_analysis(s), Path(folder, f"{s.site}.zip")) for s in sites]
        command = [sys.executable, "-m", "ohdsi_lite", "combine", *files, "--out", f"{folder}/out"]
        start = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
    used, wall = getrusage(RUSAGE_CHILDREN), time.perf_counter() - start
    seconds = used.ru_utime + used.ru_stime
    print(f"{SITES} bundles: {seconds:.1f} CPU s, {wall:.1f} s wall, {used.ru_maxrss >> 10} MB")
    return seconds < MOST_SECONDS


def coverage():
    pooling.PooledComparison._leave_one_out = lambda *_: iter(
        ()
    )  # it changes no interval, and is slow
    truths, enough = [1, 2] * 10, True
    print("| Events in an arm | Bias | Uncalibrated | At each site | After pooling |")
    for events in ((100, 1000), (2, 30)):
        for name, sds in (("each site's own", (0, 0.15)), ("mostly shared", (0.15, 0.05))):
            rng, found = np.random.default_rng(1), []
            for _ in range(NETWORKS):
                sites = list(network(rng, 5, truths, events, *sds))
                found.append(pool_bundles(sites, "bayesian", Progress())[0]["pooled_estimate"])
            rows = pd.concat(found)
            truth = rows.question_id.map({f"question {i}": rr for i, rr in enumerate(truths)})
            covers = (rows.ci_95_lb < truth) & (truth < rows.ci_95_ub)
            shares = covers.groupby(rows.stage, sort=False).mean()
            cells = ["{} to {}".format(*events), name, *(f"{100 * share:.1f}" for share in shares)]
            print(f"| {' | '.join(cells)} |", flush=True)
            enough &= shares.calibrated_after_pooling >= LEAST_COVERAGE
    return enough


def demo():
    with tempfile.TemporaryDirectory() as folder:
        run_demo(Path(folder), "network", threads=None, progress=Progress())
        return demo_holds(Path(folder))


def demo_holds(folder):
    """I squared falls after calibration, and both calibrated intervals cover the truth."""
    truths = json.loads((folder / "sites/north/truth.json").read_text())["outcomes"]
    with open_results(folder) as results:
        rows = results["pooled_estimate"].query("without_site.isna()")
        outcomes = results["estimate"].groupby("question_id").outcome.first()
    holds = True
    for outcome, stages in rows.groupby(rows.question_id.map(outcomes)):
        print(outcome, stages[["stage", "rr", "ci_95_lb", "ci_95_ub", "i2"]].round(2), sep="\n")
        before, *after = stages.itertuples()
        holds &= after[0].i2 < before.i2
        holds &= all(each.ci_95_lb < truths[outcome] < each.ci_95_ub for each in after)
    return holds


if __name__ == "__main__":
    parts = {"speed": speed, "coverage": coverage, "demo": demo}
    passed = [parts[name]() for name in sys.argv[1:] or parts]
    sys.exit(not all(passed))
