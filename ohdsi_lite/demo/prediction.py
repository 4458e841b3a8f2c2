"""A risk model developed on simulated people, then validated elsewhere and on a CDM."""

from pathlib import Path
from tempfile import TemporaryDirectory

from ohdsi_lite.io.documents import write_csv
from ohdsi_lite.io.progress import Progress
from ohdsi_lite.prediction.develop.workflow import develop
from ohdsi_lite.prediction.validate.workflow import validate
from ohdsi_lite.run.pipeline import run_study
from ohdsi_lite.simulation.folder import check_folder, move_in
from ohdsi_lite.simulation.output import render
from ohdsi_lite.simulation.risk_world import COEFFICIENTS, draw_people, write_risk_cdm

PERSONS, THRESHOLD = 8_000, 0.1
# Elsewhere, something that the model does not know raises everybody's hazard.
HAZARD_RATIO_ELSEWHERE = 1.5
STUDY = "study.toml"
REPORTS = {"development": "development.html", "validation": "elsewhere.html"}
_PLAN = {"name": "Heart risk", "horizon": 5, "predictors": {name: {} for name in COEFFICIENTS}}


def run_prediction_demo(out: Path, *, threads: int | None, progress: Progress) -> dict[str, Path]:
    """The paths of the two reports on tables. That on the CDM is the folder's own."""
    out.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".simulating-", dir=out) as temporary:
        staging = Path(temporary)
        _stage(staging, progress)
        names = [p.relative_to(staging).as_posix() for p in staging.rglob("*") if p.is_file()]
        edited = check_folder(out, names, [STUDY])
        move_in(staging, out, [name for name in names if name not in edited])
    if edited:
        progress.warn(f"{out / STUDY} has your edits, so it was kept.")
    run_study(out / STUDY, out=out, cdm=out / "cdm", threads=threads, progress=progress)
    return {name: out / file for name, file in REPORTS.items()}


def _stage(folder: Path, progress: Progress) -> None:
    with progress.stage("Simulating people"):
        home = draw_people(PERSONS, seed=1)
        elsewhere = draw_people(PERSONS, seed=2, hazard_ratio=HAZARD_RATIO_ELSEWHERE)
        write_csv(home, folder / "development.csv")
        write_csv(elsewhere, folder / "elsewhere.csv")
        write_risk_cdm(draw_people(PERSONS, seed=3, mean_age=64), folder / "cdm", seed=3)
        (folder / STUDY).write_text(render("risk_study.toml"), encoding="utf-8")
    with progress.stage("Developing the model"):
        report = folder / REPORTS["development"]
        model = develop(_PLAN, home, threshold=THRESHOLD, bootstrap=100, report=report).model
        model.save(folder / "model.json")
    with progress.stage("Validating it elsewhere"):
        validate(elsewhere, model=model, threshold=THRESHOLD, report=folder / REPORTS["validation"])
