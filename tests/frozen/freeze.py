"""Keep an output folder, a package and a bundle in today's formats, for later releases to open.

python -m tests.frozen.freeze
"""

import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

from ohdsi_lite.designs import DESIGNS
from ohdsi_lite.io.zips import write_zip
from ohdsi_lite.network import bundles
from ohdsi_lite.run import sites
from ohdsi_lite.store.database import revisions
from ohdsi_lite.study import package
from testbed import changes
from testbed.commands import command

FOLDER = Path(__file__).parent
# Limits that the cohort method meets on so few people, so that the stores hold an effect.
LENIENT = {"max_sdm": 9, "min_equipoise": 0, "max_ease": 9}
STUDY = changes.STUDIES["prediction"] | changes.study_of(*DESIGNS)
STUDY |= {"blind": True, "diagnostics": LENIENT}
STUDY["predictions"] = {"risk": changes.PREDICTION | {"outcome": "biopsy"}}


def todays_file():
    stores = (revisions(kind)[-1] for kind in ("private", "results"))
    zips = (f"package_{package.FORMAT_VERSION}", f"bundle_{bundles.FORMAT_VERSION}")
    return FOLDER / f"{'-'.join([*stores, *zips])}.zip"


def made_in(folder):
    changes.varied_cdm(400).write(folder / "cdm")
    command("pack", changes.write_study(STUDY, folder), "--out", "study.zip")
    with patch.object(sites, "_absolute", lambda source, _: source):  # Names no machine's folder.
        command("run", "study.zip", "--cdm", "cdm", "--out", "out")
    command("unblind", "out", "--reason", "Frozen")
    command("export", "out", "--site-name", "Frozen", "--out", "bundle.zip")
    (folder / "results.json").write_text(command("results", "out", "--json").stdout)
    kept = [*folder.glob("cdm/*"), *folder.glob("out/**/*.duckdb"), *folder.glob("*.zip")]
    return {
        file.relative_to(folder).as_posix(): file.read_bytes()
        for file in [*kept, folder / "results.json"]
    }


def main():
    if todays_file().exists():
        sys.exit(f"{todays_file()} exists. Raise the format's version, or if unreleased delete it.")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        write_zip(todays_file(), made_in(Path(folder)))
    print(todays_file())


if __name__ == "__main__":
    main()
