"""What every command and public function costs in CPU seconds, on an input and on ten times it.

    python -m benchmarks.every_command [--only WORD ...] [--people N] [--seed N] [--out FOLDER]

A command is a process of its own on one thread, start-up included. A function is called here, after
a first call that loads and compiles all that it needs. A cost that grows more than tenfold is
marked. With `--out`, a later call with `--only` finds the inputs that this one made.
"""

import argparse
import inspect
import json
import shlex
import shutil
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd

import ohdsi_lite as lite
from benchmarks.speed.commands import cost_of
from ohdsi_lite.cli.main import tune_process
from testbed.commands import verbs
from testbed.risks import HORIZON, simulate_risks
from testbed.specifications import small_specification

ANALYSIS = """
[analyses.matched_{number}]
design = "cohort_method"
adjustment = {{ method = "match", caliper = {caliper} }}
"""
PLAN = f"""horizon = {HORIZON}
[predictors]
age = {{}}
smoker = {{}}
stage = {{ levels = ["I", "II", "III"] }}
marker = {{}}
"""
COVARIATES = ["age", "smoker", "stage", "marker"]
ON_CDM = {"cdm": "sim/cdm", "threads": 1}
CDM = "--cdm sim/cdm --threads 1"
SCORED = "scc_exposed"

# What grows, what the case writes, the command, and the function by its name. Each case may read
# what those before it wrote.
CASES = [
    ("nothing", "", "--help", {}),
    ("nothing", "new.toml", "init new.toml", {}),
    ("nothing", "", "schema --json", {}),
    ("nothing", "demo", "demo --prediction --out demo --threads 1", {}),
    ("nothing", "risk.zip", "export demo --site-name Risk --out risk.zip", {}),
    ("nothing", "risk.csv", "summarise risk.zip --out risk.csv", {}),
    (
        "nothing",
        "converted",
        "convert spec.json --out converted",
        {
            "convert_specification": lambda n: lite.convert_specification(
                "spec.json", out="converted"
            )
        },
    ),
    (
        "people",
        "sim",
        "simulate --out sim --persons {people} --seed {seed}",
        {"simulate": lambda n: lite.simulate("sim", persons=n.people, seed=n.seed)},
    ),
    (
        "people",
        "cdm.duckdb",
        "load sim/cdm --out cdm.duckdb --threads 1",
        {"load_cdm": lambda n: lite.load_cdm("sim/cdm", "cdm.duckdb", threads=1)},
    ),
    (
        "people",
        "",
        "concepts angioedema --cdm sim/cdm",
        {"search_concepts": lambda n: lite.search_concepts("angioedema", cdm="sim/cdm")},
    ),
    ("people", "found.csv", f"controls suggest one.toml {CDM} --out found.csv", {}),
    (
        "people",
        "",
        f"check one.toml {CDM}",
        {"check_study": lambda n: lite.check_study("one.toml", **ON_CDM)},
    ),
    (
        "people",
        "one",
        f"run one.toml {CDM} --out one",
        {"run_study": lambda n: lite.run_study("one.toml", out="one", **ON_CDM)},
    ),
    ("people", "", f"run one.toml {CDM} --out one", {}),
    (
        "people",
        "world",
        "simulate --benchmark --out world --persons {people} --seed {seed}",
        {
            "simulate_benchmark": lambda n: lite.simulate_benchmark(
                "world", persons=n.people, seed=n.seed
            )
        },
    ),
    (
        "people",
        "scores",
        "benchmark world/benchmark.toml --cdm world/cdm --out scores --threads 1 "
        f"--analysis {SCORED}",
        {
            "run_benchmark": lambda n: lite.run_benchmark(
                "world/benchmark.toml", cdm="world/cdm", analyses=[SCORED], out="scores", threads=1
            )
        },
    ),
    ("analyses", "blind", "run many.toml --cdm ../1/sim/cdm --threads 1 --out blind", {}),
    (
        "analyses",
        "out",
        "unblind out --reason Speed --override --threads 1",
        {"unblind": lambda n: lite.unblind("out", reason="Speed", override=True, threads=1)},
    ),
    (
        "analyses",
        "many.zip",
        "pack many.toml --out many.zip",
        {"pack_study": lambda n: lite.pack_study("many.toml", "many.zip")},
    ),
    (
        "analyses",
        "protocol.html",
        "check many.toml --report protocol.html",
        {"write_protocol": lambda n: lite.write_protocol("many.toml", "protocol.html")},
    ),
    ("analyses", "", "results out", {"read_results": lambda n: lite.read_results("out")}),
    ("analyses", "", "status out", {"open_results": lambda n: lite.open_results("out").answers}),
    ("analyses", "", "query out 'FROM estimate'", {}),
    ("analyses", "out/report.html", "report out", {}),
    (
        "analyses",
        "paper",
        "manuscript out --out paper",
        {"write_manuscript": lambda n: lite.write_manuscript("out", out="paper")},
    ),
    (
        "analyses",
        "north.zip",
        "export out --site-name North --out north.zip",
        {"export_bundle": lambda n: lite.export_bundle("out", "North", "north.zip")},
    ),
    (
        "analyses",
        "network",
        "combine north.zip south.zip --out network",
        {"combine": lambda n: lite.combine(["north.zip", "south.zip"], out="network")},
    ),
    (
        "controls",
        "",
        "calibrate estimates.csv",
        {"calibrate": lambda n: lite.calibrate("estimates.csv")},
    ),
    ("sites", "", "meta sites.csv", {"meta": lambda n: lite.meta("sites.csv")}),
    (
        "outcomes",
        "",
        "sequential counts.csv",
        {"sequential": lambda n: lite.sequential("counts.csv")},
    ),
    (
        "looks",
        "",
        "",
        {"critical_value": lambda n: lite.critical_value("poisson", [5] * 6 * n.times)},
    ),
    (
        "people",
        "model.json",
        "develop plan.toml risks.csv --out model.json",
        {"develop": lambda n: lite.develop("plan.toml", "risks.csv")},
    ),
    (
        "people",
        "",
        f"validate risks.csv --horizon {HORIZON}",
        {"validate": lambda n: lite.validate("risks.csv", horizon=HORIZON)},
    ),
    (
        "people",
        "",
        f"thresholds risks.csv --horizon {HORIZON}",
        {"thresholds": lambda n: lite.thresholds("risks.csv", horizon=HORIZON)},
    ),
    (
        "people",
        "",
        "transport source.csv target.csv",
        {"transport": lambda n: lite.transport("source.csv", "target.csv")},
    ),
    (
        "people",
        "",
        "",
        {
            "summarise_target": lambda n: lite.summarise_target(n.target),
            "write_summary": lambda n: lite.write_summary(n.summary, "summary.csv"),
            "read_summary": lambda n: lite.read_summary("summary.csv"),
        },
    ),
]


class Inputs:
    """Of one size, in the working folder."""

    def __init__(self, times, people, seed):
        self.times, self.people, self.seed = times, people * times, seed
        rng = np.random.default_rng([seed, times])
        Path("spec.json").write_text(json.dumps(small_specification()))
        Path("plan.toml").write_text(PLAN)
        self._write_people()
        se, truth = (
            rng.uniform(0.05, 0.4, 100 * times),
            np.log(np.resize([1, 1.5, 2, 4], 100 * times)),
        )
        estimates = pd.DataFrame({"log_rr": rng.normal(truth + 0.1, np.hypot(se, 0.15))})
        estimates.assign(se_log_rr=se, true_log_rr=truth).to_csv("estimates.csv", index=False)
        sites = pd.DataFrame({"log_rr": rng.normal(0.2, 0.3, 5 * times), "se_log_rr": 0.2})
        sites.rename("Site {}".format).to_csv("sites.csv", index_label="database")
        looks = pd.MultiIndex.from_product([range(10 * times), range(1, 7)])
        counts = looks.to_frame(name=["outcome", "look"])
        counts["expected"] = rng.uniform(2, 10, 10 * times)[counts.outcome] * counts.look
        added = pd.Series(rng.poisson(counts.expected / counts.look), counts.index)
        counts["observed"] = added.groupby(level=0).cumsum()
        counts.assign(negative_control=counts.outcome > 0).to_csv("counts.csv", index=False)

    def _write_people(self):
        risks = simulate_risks(self.people, seed=self.seed)
        risks.to_csv("risks.csv", index=False)
        outcome = (risks.event.astype(bool) & (risks.time <= HORIZON)).astype(int)
        risks[[*COVARIATES, "risk"]].assign(outcome=outcome).to_csv("source.csv", index=False)
        older = simulate_risks(self.people, seed=self.seed + 1, mean_age=65)
        older[[*COVARIATES, "risk"]].to_csv("target.csv", index=False)
        self.target = older[COVARIATES]
        self.summary = lite.summarise_target(self.target)

    def make_ready(self, written):
        """Removes what a case writes, and makes what it reads from what earlier ones wrote."""
        if written and Path(written).exists():
            shutil.rmtree(written) if Path(written).is_dir() else Path(written).unlink()
        if Path("sim").exists() and not Path("one.toml").exists():
            shutil.copy("sim/negative_controls.csv", ".")
            asked = Path("sim/study.toml").read_text().partition("\n[analyses.")[0]
            each = [ANALYSIS.format(number=n, caliper=0.2 + n / 50) for n in range(self.times)]
            Path("one.toml").write_text(asked + each[0])
            Path("many.toml").write_text(asked + "".join(each))
        if written == "out":
            shutil.copytree("blind", "out")
        if written == "network" and not Path("south.zip").exists():
            lite.simulate("south", persons=self.people // self.times, seed=self.seed + 1)
            lite.run_study("many.toml", cdm="south/cdm", out="south/out")
            lite.unblind("south/out", reason="Speed", override=True)
            lite.export_bundle("south/out", "South", "south.zip")


def cpu_of_call(call, inputs, written):
    inputs.make_ready(written)
    started = time.process_time()
    call(inputs)
    return time.process_time() - started


def cpu_of_command(line, inputs, written):
    inputs.make_ready(written)
    words = shlex.split(line.format(**vars(inputs)))
    return cost_of([sys.executable, "-m", "ohdsi_lite", *words], Path("log")).cpu


def print_row(name, grows, measure, what, written, sizes):
    costs = []
    for folder, inputs in sizes[: 1 if grows == "nothing" else 2]:
        with chdir(folder):
            costs.append(measure(what, inputs, written))
    cells = [f"{cost:.2f}" for cost in costs] + [""] * (2 - len(costs))
    mark = " (more than tenfold)" * (costs[-1] > 10 * costs[0] + 0.1)
    print(f"| `{name}` | {grows} | {cells[0]} | {cells[1]}{mark} |", flush=True)


def untimed():
    public = {name for name in lite.__all__ if inspect.isfunction(getattr(lite, name))}
    lines = [f"{line} " for _, _, line, _ in CASES]
    commands = {verb for verb in verbs() if not any(s.startswith(f"{verb} ") for s in lines)}
    return sorted(commands | public.difference(*(calls for *_, calls in CASES)))


def main():
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("--only", nargs="+", metavar="WORD", default=[""])
    parser.add_argument("--people", type=int, default=3000, help="of the smaller input")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--out", type=Path, help="a folder to keep")
    job = parser.parse_args()
    tune_process()
    if missing := untimed():
        sys.exit(f"These have no case: {', '.join(missing)}.")
    with tempfile.TemporaryDirectory() as temporary:
        sizes = []
        for times in (1, 10):
            (folder := Path(job.out or temporary, str(times)).resolve()).mkdir(
                exist_ok=True, parents=True
            )
            with chdir(folder):
                sizes.append((folder, Inputs(times, job.people, job.seed)))
        print("| Command or function | What grows | Once | Ten times |\n|---|---|--:|--:|")
        for grows, written, line, calls in CASES:
            if not any(word in " ".join([line, *calls]) for word in job.only):
                continue
            for name, call in calls.items():
                with chdir(sizes[0][0]):
                    cpu_of_call(call, sizes[0][1], written)
                print_row(f"{name}()", grows, cpu_of_call, call, written, sizes)
            if line:
                print_row(line, grows, cpu_of_command, line, written, sizes)


if __name__ == "__main__":
    main()
