"""What `run` and `unblind` cost, beside another checkout, and whether the intervals hold.

    python -m benchmarks.every_pair STUDY.toml CDM [--beside CHECKOUT] [--threads N] [--out FOLDER]
    python -m benchmarks.every_pair STUDY.toml CDM --grow

Each command is a process of its own. A small study first fills the cache of machine code. Where a
`truth.json` lies beside the study, it gives each drug's ratio for each outcome while it is taken,
and the analyses whose time at risk ends with the exposure are scored against it.

`--grow` runs the study without its last outcome and its last drug, and then adds each in turn. The
study must have a `[[questions]]` table for each pair.
"""

import argparse
import json
import os
import sys
import tempfile
import tomllib
from pathlib import Path

import pandas as pd

import ohdsi_lite
from benchmarks.speed.commands import cost_of, table
from testbed import studies

HERE = Path(__file__).resolve().parents[1]
MATCHED = '[analyses.matched]\nsame_as = "crude"\nadjustment = { method = "match" }\n'
RUN_DICT = """
import json, sys, ohdsi_lite.cli.main
ohdsi_lite.cli.main.tune_process()
study, cdm, out, threads = sys.argv[1:]
ohdsi_lite.run_study(json.loads(study), cdm=cdm, out=out, threads=int(threads))
"""


def costs(checkout, study, cdm, out, threads):
    def command(*arguments):
        line = [sys.executable, "-m", "ohdsi_lite", *map(str, arguments), "--threads", str(threads)]
        environment = os.environ | {"PYTHONPATH": str(checkout)}
        return cost_of(line, out.with_suffix(".log"), cwd=checkout, env=environment)

    run = command("run", study, "--cdm", cdm, "--out", out)
    unblind = command("unblind", out, "--reason", "Speed", "--override")
    return {"`run`": run, "`unblind`": unblind, "Both": run.then(unblind)}


def warm(checkout, folder):
    folder.mkdir()
    study = studies.write_study(folder, text=studies.STUDY + MATCHED)
    costs(checkout, study, studies.small_cdm().write(folder / "cdm"), folder / "out", 1)


def growth(study, cdm, folder, threads):
    whole = tomllib.loads(study.read_text("utf-8"))
    pairs = whole["questions"]
    fewer = [pair for pair in pairs if pairs[-1]["comparator"] not in pair.values()]
    stages = {
        "First run": [pair | {"outcomes": pair["outcomes"][:-1]} for pair in fewer],
        "One more outcome": fewer,
        "One more drug": pairs,
    }
    found = {}
    for name, questions in stages.items():
        given = json.dumps(whole | {"questions": questions})
        line = [sys.executable, "-c", RUN_DICT, given, cdm, folder / "out", str(threads)]
        environment = os.environ | {"PYTHONPATH": str(HERE)}
        cost = cost_of(line, folder / "log", cwd=study.parent, env=environment)
        found[f"{name}: {len(questions)} pairs"] = cost
    table("`run`", found)


def coverage(out, truth):
    results = ohdsi_lite.open_results(out)
    analyses = json.loads(results.table("study").protocol[0])["analyses"]
    on_drug = [name for name, a in analyses.items() if a["time_at_risk"]["end"] == "cohort_end"]
    rows = ohdsi_lite.read_results(out)
    rows = rows[rows.cal_ci_95_lb.notna()]

    def true_ratio(row):
        ratios = [truth[row.outcome][arm] for arm in (row.target, row.comparator)]
        return None if any(isinstance(each, dict) for each in ratios) else ratios[0] / ratios[1]

    asked = rows[rows.verdict.notna() & rows.analysis.isin(on_drug)]
    asked = asked.assign(true_rr=[*map(true_ratio, asked.itertuples())]).dropna(subset="true_rr")
    kinds = {
        "Questions": asked,
        "Questions with an effect": asked[asked.true_rr != 1],
        "Positive controls": rows[rows.true_rr > 1],
    }
    print("\n| Calibrated intervals | Analysis | Number | Cover the truth |\n|---|---|--:|--:|")
    for kind, own in kinds.items():
        covered = pd.Series(own.true_rr.between(own.cal_ci_95_lb, own.cal_ci_95_ub))
        for analysis, each in covered.groupby(own.analysis, sort=False):
            print(f"| {kind} | {analysis} | {len(each):,} | {each.mean():.1%} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("study", type=lambda text: Path(text).resolve())
    parser.add_argument("cdm", type=lambda text: Path(text).resolve())
    parser.add_argument("--beside", type=lambda text: Path(text).resolve(), metavar="CHECKOUT")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument(
        "--out", type=lambda text: Path(text).resolve(), help="a new folder to keep"
    )
    parser.add_argument("--warm", action="store_true", help="the machine code is cached already")
    parser.add_argument("--grow", action="store_true", help="time one more outcome, and drug")
    job = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        if job.grow:
            if not job.warm:
                warm(HERE, Path(temporary, "warm"))
            (folder := job.out or Path(temporary)).mkdir(exist_ok=True)
            growth(job.study, job.cdm, folder, job.threads)
            return
        for number, checkout in enumerate(filter(None, (HERE, job.beside))):
            out = (checkout == HERE and job.out) or Path(temporary, f"out_{number}")
            if not job.warm:
                warm(checkout, Path(temporary, f"warm_{number}"))
            table(checkout.name, costs(checkout, job.study, job.cdm, out, job.threads))
            size, estimates = (out / "report.html").stat().st_size, "SELECT count(*) FROM estimate"
            print(f"\nThe report has {size / 1e6:.1f} MB.")
            if checkout == HERE:
                print(f"{ohdsi_lite.open_results(out).query(estimates).iloc[0, 0]:,} estimates.")
                if (truth := job.study.with_name("truth.json")).exists():
                    coverage(out, json.loads(truth.read_text()))
            print()


if __name__ == "__main__":
    main()
