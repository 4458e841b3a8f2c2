"""Write a world's CDM, a study to run on it, and the truth to compare with."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from tempfile import TemporaryDirectory

import jinja2

from ohdsi_lite.errors import InputError
from ohdsi_lite.io.resources import data_folder
from ohdsi_lite.simulation.engine import write_cdm
from ohdsi_lite.simulation.folder import check_folder, move_in
from ohdsi_lite.simulation.schema import SCHEMAS
from ohdsi_lite.simulation.vocabulary import concept_id
from ohdsi_lite.simulation.world import World

LIMITS = {
    "persons": (Integral, 1, 100_000_000),
    "seed": (Integral, 0, 2**32 - 1),
    "effect": (Real, 0.1, 10),
    "unmeasured": (Real, -5, 5),
}
TRUTH = "truth.json"


@dataclass(frozen=True)
class Simulation:
    cdm: Path
    study: Path
    truth: Path
    kept: tuple[Path, ...]  # files that the user had edited, left as they were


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
