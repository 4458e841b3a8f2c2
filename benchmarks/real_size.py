"""What a full vocabulary, and a crowd of people who never use the target, add to a study.

python -m benchmarks.real_size vocabulary STUDY.toml CDM CDM_WITH_FULL_VOCABULARY
python -m benchmarks.real_size bystanders STUDY.toml CDM CDM_WITH_BYSTANDERS

The study's own analyses are replaced. Each command runs in a process of its own, on one thread
but for `concepts`. Bystanders are run under a limit on memory, which stops a run that needs more.
Run the study once beforehand, so that the kernels are compiled.
"""

import json
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.speed.commands import cost_of
from ohdsi_lite.cdm.cohorts.build import build_cohorts
from ohdsi_lite.cdm.covariates.extract import extract_covariates
from ohdsi_lite.cdm.covariates.settings import CovariateSettings
from ohdsi_lite.cdm.source import open_cdm
from ohdsi_lite.designs import DESIGNS
from ohdsi_lite.store.cache import code_digest
from ohdsi_lite.store.folder import OutputFolder
from ohdsi_lite.study.reading import read_study

MEMORY_LIMIT = "1GB"


def with_analysis(study, design, folder):
    for file in study.parent.glob("*.csv"):
        (folder / file.name).write_bytes(file.read_bytes())
    asked = study.read_text().partition("[analyses.")[0]
    (folder / "study.toml").write_text(f"{asked}[analyses.one]\ndesign = {json.dumps(design)}\n")
    return folder / "study.toml"


def command(folder, *arguments):
    return cost_of([sys.executable, "-m", "ohdsi_lite", *map(str, arguments)], folder / "log")


def further_comparison(study, source, out):
    """The covariates of 100 people of one arm, after those of the other's."""
    protocol = read_study(study).finish()
    arms = [protocol.cohorts[name] for name in protocol.questions[0].arms]
    with open_cdm(source, threads=1, scratch=out / "scratch") as cdm:
        cdm.keep_vocabulary(OutputFolder(out).vocabulary, code_digest())
        for arm in arms:
            rows = build_cohorts(cdm, {1: arm}, of_people_in=[1])["cohort"].head(100)
            rows = rows.rename(columns={"subject_id": "person_id", "start_day": "index_day"})
            started = time.process_time()
            extract_covariates(cdm, rows, CovariateSettings(), arms)
        return time.process_time() - started


def vocabulary(study, sources, folder):
    study = with_analysis(study, next(iter(DESIGNS)), folder)
    for number, source in enumerate(sources):
        out = folder / f"out{number}"
        run = ["run", study, "--cdm", source, "--out", out, "--threads", 1]
        seconds = {job: command(folder, *run).cpu for job in ("first run", "rerun")}
        seconds["further comparison"] = further_comparison(study, source, out)
        for words in ("angioedema", "lisinopril"):
            cost = command(folder, "concepts", words, "--cdm", source)
            seconds |= {words: cost.cpu, f"{words}, wall": cost.wall}
        seconds["check"] = command(folder, "check", study, "--cdm", source, "--threads", 1).cpu
        suggest = ["controls", "suggest", study, "--cdm", source, "--out", out / "candidates.csv"]
        seconds["controls suggest"] = command(folder, *suggest, "--threads", 1).cpu
        print(source, {job: round(each, 1) for job, each in seconds.items()}, flush=True)


def bystanders(study, sources, folder):
    print("| Design | Without (CPU s) | With (CPU s) | Ratio | Peak (MB) |\n|---|--:|--:|--:|--:|")
    for design in DESIGNS:
        run = ["run", with_analysis(study, design, folder), "--threads", 1]
        run += ["--memory-limit", MEMORY_LIMIT]
        few, crowd = (
            command(folder, *run, "--cdm", source, "--out", folder / f"{design}{number}")
            for number, source in enumerate(sources)
        )
        costs = f"{few.cpu:.1f} | {crowd.cpu:.1f} | {crowd.cpu / few.cpu:.1f}"
        print(f"| {design} | {costs} | {crowd.megabytes:,.0f} |", flush=True)


if __name__ == "__main__":
    job, study_file, *cdms = sys.argv[1:]
    with TemporaryDirectory() as scratch:
        {"vocabulary": vocabulary, "bystanders": bystanders}[job](
            Path(study_file), cdms, Path(scratch)
        )
