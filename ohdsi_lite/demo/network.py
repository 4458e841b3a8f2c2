"""A simulated network, from the study's package to the pooled report."""

from pathlib import Path

from ohdsi_lite.errors import InputError
from ohdsi_lite.io.digest import digest
from ohdsi_lite.io.progress import Progress
from ohdsi_lite.network.combine import check_folder, combine
from ohdsi_lite.network.export.noise import SECRET
from ohdsi_lite.network.export.writing import export_bundle
from ohdsi_lite.run.folder import holds_another_study
from ohdsi_lite.run.pipeline import run_study, unblind
from ohdsi_lite.simulation import simulate
from ohdsi_lite.store.folder import OutputFolder
from ohdsi_lite.study.analyses import keep_analyses
from ohdsi_lite.study.package import write_package
from ohdsi_lite.study.reading import read_study

# How strongly unrecorded frailty favours the target drug. The sites span nearly all the bias that
# the diagnostics let through, so that they differ by more than chance.
UNMEASURED = {"North": 1.1, "East": 0.9, "Central": 0.4, "South": -0.8, "West": -1.1}
PERSONS = 24_000
ANALYSIS = "stratified"  # of the simulated study's three, to keep the demo short


def run_network_demo(out: Path, *, reason: str, threads: int | None, progress: Progress) -> Path:
    check_folder(out)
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
