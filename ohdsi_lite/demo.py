"""The demos: a study, a network of sites and a risk model, each on simulated people."""

from pathlib import Path
from tempfile import TemporaryDirectory

from ohdsi_lite.errors import InputError
from ohdsi_lite.io.digest import digest
from ohdsi_lite.io.documents import write_csv
from ohdsi_lite.io.progress import Progress
from ohdsi_lite.network.combine import check_out_folder, combine
from ohdsi_lite.network.export.noise import SECRET
from ohdsi_lite.network.export.writing import export_bundle
from ohdsi_lite.prediction.develop.develop import develop
from ohdsi_lite.prediction.validate.validate import validate
from ohdsi_lite.run.folder import holds_another_study
from ohdsi_lite.run.pipeline import run_study, unblind
from ohdsi_lite.simulation import simulate
from ohdsi_lite.simulation.output import check_folder, move_in, render
from ohdsi_lite.simulation.risk_world import COEFFICIENTS, draw_people, write_risk_cdm
from ohdsi_lite.store.folder import OutputFolder
from ohdsi_lite.study.package import write_package
from ohdsi_lite.study.reading import keep_analyses, read_study

# How strongly unrecorded frailty favours the target drug. The sites span nearly all the bias that
# the diagnostics let through, so that they differ by more than chance.
UNMEASURED = {"North": 1.1, "East": 0.9, "Central": 0.4, "South": -0.8, "West": -1.1}
PERSONS = 24_000
ANALYSIS = "stratified"  # of the simulated study's three, to keep the demo short


def run_network_demo(out: Path, *, reason: str, threads: int | None, progress: Progress) -> Path:
    check_out_folder(out)
    folders = {name: out / "sites" / name.lower() for name in UNMEASURED}
    if taken := [f for f in folders.values() if holds_another_study(f, f / "cdm")]:
        raise InputError(f"{taken[0]} holds a study of another CDM. Give the demo its own folder.")
    package, bundles = out / "study.zip", list[Path]()
    for number, (name, folder) in enumerate(folders.items(), 1):
        with progress.stage(f"Site {number} of {len(folders)}: {name}"):
            made = simulate(folder, persons=PERSONS, seed=number, unmeasured=UNMEASURED[name])
            if not bundles:
                study = read_study(made.study, lambda raw: keep_analyses(raw, [ANALYSIS]))
                write_package(study.finish(), package)
            run_study(package, cdm=made.cdm, out=folder, threads=threads)
            # Made-up people need no real secret, and with this one the demo repeats exactly.
            OutputFolder(folder).private.with_name(SECRET).write_text(digest(name))
            unblind(folder, reason=reason, threads=threads)
            bundles.append(export_bundle(folder, name, folder / f"{folder.name}.zip"))
    return combine(bundles, out=out, progress=progress)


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
