"""The demos: a study, a network of sites and a risk model, each on simulated people."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from ohdsi_lite.errors import InputError
from ohdsi_lite.io.digest import digest
from ohdsi_lite.io.documents import write_csv
from ohdsi_lite.io.progress import Progress
from ohdsi_lite.network.combine import check_out_folder, combine
from ohdsi_lite.network.export.noise import SECRET
from ohdsi_lite.network.export.writing import export_bundle
from ohdsi_lite.prediction.develop.develop import develop
from ohdsi_lite.prediction.thresholds.thresholds import thresholds
from ohdsi_lite.prediction.transport.transport import transport
from ohdsi_lite.prediction.validate.validate import validate
from ohdsi_lite.run.folder import holds_another_study
from ohdsi_lite.run.pipeline import run_study, unblind
from ohdsi_lite.simulation import DEFAULT_PERSONS, simulate
from ohdsi_lite.simulation.output import check_folder, move_in, render
from ohdsi_lite.simulation.risk_world import COEFFICIENTS, draw_people, write_risk_cdm
from ohdsi_lite.store.folder import OutputFolder
from ohdsi_lite.study.package import write_package
from ohdsi_lite.study.reading import keep_analyses, read_study

REASON = "A demonstration on simulated data."

# How strongly unrecorded frailty favours the target drug. The sites span nearly all the bias that
# the diagnostics let through, so that they differ by more than chance.
UNMEASURED = {"North": 1.1, "East": 0.9, "Central": 0.4, "South": -0.8, "West": -1.1}
SITE_PERSONS = 24_000
ANALYSIS = "stratified"  # of the simulated study's three, to keep the demo short

RISK_PERSONS, THRESHOLD = 8_000, 0.1
# Elsewhere, something that the model does not know raises everybody's hazard.
HAZARD_RATIO_ELSEWHERE = 1.5
STUDY = "study.toml"
REPORTS = {
    "development": "development.html",
    "validation": "elsewhere.html",
    "thresholds": "thresholds.html",
    "transport": "transport.html",
}
_PLAN = {
    "name": "Heart risk",
    "horizon": 5,
    "time_unit": "years",
    "predictors": {name: {} for name in COEFFICIENTS},
}


def run_demo(
    out: Path,
    kind: Literal["study", "network", "prediction"],
    *,
    threads: int | None,
    progress: Progress,
) -> dict[str, Path]:
    """Gives the paths of any reports besides the folder's own."""
    _check_unused(out)
    OutputFolder(out).make()
    if kind == "prediction":
        return _prediction(out, threads, progress)
    (_network if kind == "network" else _study)(out, threads, progress)
    return {}


def _check_unused(folder: Path) -> None:
    if holds_another_study(folder, folder / "cdm"):
        raise InputError(f"{folder} holds a study of another CDM. Give the demo its own folder.")


def _study(out: Path, threads: int | None, progress: Progress) -> None:
    with progress.stage("Simulating people", DEFAULT_PERSONS) as advance:
        made = simulate(out, on_progress=advance)
    for warning in made.warnings:
        progress.warn(warning)
    run_study(made.study, out=out, cdm=made.cdm, threads=threads, progress=progress)
    unblind(out, reason=REASON, threads=threads, progress=progress)


def _network(out: Path, threads: int | None, progress: Progress) -> None:
    check_out_folder(out)
    folders = {name: out / "sites" / name.lower() for name in UNMEASURED}
    for folder in folders.values():
        _check_unused(folder)
    package, bundles = out / "study.zip", list[Path]()
    for number, (name, folder) in enumerate(folders.items(), 1):
        with progress.stage(f"Site {number} of {len(folders)}: {name}"):
            made = simulate(folder, persons=SITE_PERSONS, seed=number, unmeasured=UNMEASURED[name])
            if not bundles:
                study = read_study(made.study, lambda raw: keep_analyses(raw, [ANALYSIS]))
                write_package(study.finish(), package)
            run_study(package, cdm=made.cdm, out=folder, threads=threads)
            # Made-up people need no real secret, and with this one the demo repeats exactly.
            OutputFolder(folder).private.with_name(SECRET).write_text(digest(name))
            unblind(folder, reason=REASON, threads=threads)
            bundles.append(export_bundle(folder, name, folder / f"{folder.name}.zip"))
    combine(bundles, out=out, progress=progress)


def _prediction(out: Path, threads: int | None, progress: Progress) -> dict[str, Path]:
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
        home = draw_people(RISK_PERSONS, seed=1)
        elsewhere = draw_people(RISK_PERSONS, seed=2, hazard_ratio=HAZARD_RATIO_ELSEWHERE)
        older = draw_people(RISK_PERSONS, seed=4, mean_age=65)[list(COEFFICIENTS)]
        write_csv(older, folder / "older.csv")
        write_csv(home, folder / "development.csv")
        write_csv(elsewhere, folder / "elsewhere.csv")
        write_risk_cdm(draw_people(RISK_PERSONS, seed=3, mean_age=64), folder / "cdm", seed=3)
        (folder / STUDY).write_text(render("risk_study.toml"), encoding="utf-8")
    with progress.stage("Developing the model"):
        report = folder / REPORTS["development"]
        model = develop(_PLAN, home, threshold=THRESHOLD, bootstrap=100, report=report).model
        model.save(folder / "model.json")
    with progress.stage("Validating it elsewhere"):
        validate(elsewhere, model=model, threshold=THRESHOLD, report=folder / REPORTS["validation"])
    with progress.stage("Cutting its risks into groups"):
        cuts = [THRESHOLD, 2 * THRESHOLD]
        thresholds(elsewhere, model=model, at=cuts, report=folder / REPORTS["thresholds"])
    with progress.stage("Transporting it to older people, who have no outcomes yet"):
        transport(home, older, model=model, bootstrap=200, report=folder / REPORTS["transport"])
