"""Write a world's CDM, a study to run on it, and the truth to compare with."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from tempfile import TemporaryDirectory

import jinja2

from ohdsi_lite.errors import InputError
from ohdsi_lite.io.digest import file_digest
from ohdsi_lite.io.resources import data_folder
from ohdsi_lite.simulation.engine import write_cdm
from ohdsi_lite.simulation.tables import SCHEMAS, concept_id
from ohdsi_lite.simulation.world import World

LIMITS = {
    "persons": (Integral, 1, 100_000_000),
    "seed": (Integral, 0, 2**32 - 1),
    "effect": (Real, 0.1, 10),
    "unmeasured": (Real, -5, 5),
}
TRUTH = "truth.json"

LEDGER = ".simulated"  # a line for every file version that was ever written here


@dataclass(frozen=True)
class Simulation:
    cdm: Path
    study: Path
    truth: Path
    kept: tuple[Path, ...]  # files that the user had edited, left as they were

    @property
    def warnings(self) -> list[str]:
        advice = "has your edits, so it was kept. Delete it to get the original back."
        return [f"{path} {advice}" for path in self.kept]


@dataclass(frozen=True)
class Output:
    """A folder, and the names of the two files in it that users may edit."""

    folder: Path
    study: str
    controls: str

    def check(self, **arguments: float) -> None:
        faults = _argument_faults(arguments)
        with self._writing():
            try:
                self._edited()
            except InputError as error:
                faults += error.faults
        if faults:
            raise InputError(faults)

    def write(
        self,
        world: World,
        *,
        persons: int,
        seed: int,
        study: str,
        controls: str,
        truth: Mapping[str, object],
        on_progress: Callable[[int], None] | None,
    ) -> Simulation:
        out, arguments = self.folder, {"persons": int(persons), "seed": int(seed)}
        texts = {
            self.study: study,
            self.controls: controls,
            TRUTH: json.dumps({**arguments, **truth}, indent=2) + "\n",
        }
        with self._writing():
            out.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(prefix=".simulating-", dir=out) as temporary:
                staging = Path(temporary)
                write_cdm(world, staging / "cdm", persons, seed, on_progress)
                for name, text in texts.items():
                    (staging / name).write_text(text, encoding="utf-8")
                edited = self._edited()  # again: the user has had time to edit
                move_in(staging, out, [name for name in self._files if name not in edited])
        return Simulation(
            out / "cdm", out / self.study, out / TRUTH, tuple(out / name for name in edited)
        )

    @property
    def _files(self) -> list[str]:
        return [*(f"cdm/{table}.parquet" for table in SCHEMAS), TRUTH, self.study, self.controls]

    def _edited(self) -> list[str]:
        return check_folder(self.folder, self._files, (self.study, self.controls))

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(
                f"Cannot write to {self.folder}: {error}. Choose another folder."
            ) from error


def cohort_name(name: str) -> str:
    return name.lower().replace(" ", "_")


def render(template: str, **values: object) -> str:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(data_folder("templates") / "simulation"),
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
    )
    templates.filters.update(concept_id=concept_id, cohort_name=cohort_name)
    return templates.get_template(template).render(truth_file=TRUTH, **values)


def _argument_faults(arguments: Mapping[str, float]) -> list[str]:
    faults = []
    for name, value in arguments.items():
        kind, low, high = LIMITS[name]
        if isinstance(value, bool) or not isinstance(value, kind) or not low <= value <= high:
            number = "a whole number" if kind is Integral else "a number"
            faults.append(f"{name} is {value!r}: give {number} from {low:,} to {high:,}.")
    return faults


def check_folder(out: Path, names: Collection[str], editable: Collection[str]) -> list[str]:
    """Refuse a folder with others' files in the way. Returns the editable files with edits."""
    ledger = out / LEDGER
    entries = set(ledger.read_bytes().splitlines()) if ledger.exists() else set()
    ours = {entry.partition(b"  ")[2] for entry in entries}
    # Any other file among the tables would be read as part of the same CDM.
    tables = {f"cdm/{path.name}" for path in (out / "cdm").glob("[!.]*")}
    edited, faults = [], []
    if (out / "cdm").is_file():
        faults.append(f"{out / 'cdm'} is a file, where the folder of tables would go.")
    for name in sorted({*names, *tables}):
        path = out / name
        if not path.exists() or (path.is_file() and _entry(out, name) in entries):
            continue
        if name.encode() not in ours:
            faults.append(f"{path} was not written by `simulate`.")
        elif name in editable:
            edited.append(name)
        else:
            faults.append(f"{path} has changed since `simulate` wrote it.")
    if faults:
        raise InputError(f"{fault} Move it, or simulate into another folder." for fault in faults)
    return edited


def move_in(staging: Path, out: Path, names: Collection[str]) -> None:
    # The ledger comes first, so that the files of an interrupted move are still known as ours.
    with (out / LEDGER).open("ab") as ledger:
        ledger.writelines(_entry(staging, name) + b"\n" for name in names)
    for name in names:
        (out / name).parent.mkdir(exist_ok=True)
        (staging / name).replace(out / name)


def _entry(folder: Path, name: str) -> bytes:
    return f"{file_digest(folder / name)}  {name}".encode()
