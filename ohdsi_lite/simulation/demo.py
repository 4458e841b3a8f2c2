"""Write the demo: its CDM, the study to run on it, and the truth to compare with."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from tempfile import TemporaryDirectory

import jinja2
import pandas as pd

from ohdsi_lite.errors import InputError
from ohdsi_lite.resources import data_folder
from ohdsi_lite.simulation.demo_world import demo_world
from ohdsi_lite.simulation.engine import write_cdm
from ohdsi_lite.simulation.folder import check_folder, move_in
from ohdsi_lite.simulation.schema import SCHEMAS
from ohdsi_lite.simulation.vocabulary import concept_id
from ohdsi_lite.simulation.world import World

DEFAULT_PERSONS = 35_000
DEFAULT_EFFECT = 2.0
DEFAULT_UNMEASURED = 1.0

LIMITS = {
    "persons": (Integral, 1, 100_000_000),
    "seed": (Integral, 0, 2**32 - 1),
    "effect": (Real, 0.1, 10),
    "unmeasured": (Real, 0, 5),
}
STUDY, CONTROLS, TRUTH = "study.toml", "negative_controls.csv", "truth.json"
EDITABLE = (STUDY, CONTROLS)
FILES = (*(f"cdm/{table}.parquet" for table in SCHEMAS), TRUTH, *EDITABLE)


@dataclass(frozen=True)
class Simulation:
    cdm: Path
    study: Path
    truth: Path
    kept: tuple[Path, ...]  # files that the user had edited, left as they were


def simulate(
    out: Path,
    *,
    persons: int = DEFAULT_PERSONS,
    seed: int = 1,
    effect: float = DEFAULT_EFFECT,
    unmeasured: float = DEFAULT_UNMEASURED,
    on_progress: Callable[[int], None] | None = None,
) -> Simulation:
    """Write a simulated CDM and a study of it into `out`.

    `effect` is the true hazard ratio of the one real effect. `unmeasured` scales how much an
    unrecorded trait sways the choice of drug; 0 turns that confounding off. `on_progress` is
    given the number of people just finished.
    """
    faults = _argument_faults(persons=persons, seed=seed, effect=effect, unmeasured=unmeasured)
    try:
        try:
            check_folder(out, FILES, EDITABLE)
        except InputError as error:
            faults += error.faults
        if faults:
            raise InputError(faults)
        world = demo_world(effect, unmeasured)
        out.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".simulating-", dir=out) as temporary:
            staging = Path(temporary)
            write_cdm(world, staging / "cdm", persons, seed, on_progress)
            _write_study(world, staging)
            arguments = {"persons": int(persons), "seed": int(seed)}
            truth = arguments | {"unmeasured": float(unmeasured)} | _true_ratios(world)
            (staging / TRUTH).write_text(json.dumps(truth, indent=2) + "\n", encoding="utf-8")
            edited = check_folder(out, FILES, EDITABLE)  # again: the user has had time to edit
            move_in(staging, out, [name for name in FILES if name not in edited])
    except OSError as error:
        raise InputError(f"Cannot write to {out}: {error}. Choose another folder.") from error
    return Simulation(out / "cdm", out / STUDY, out / TRUTH, tuple(out / name for name in edited))


def _argument_faults(**arguments: float) -> list[str]:
    faults = []
    for name, value in arguments.items():
        kind, low, high = LIMITS[name]
        if isinstance(value, bool) or not isinstance(value, kind) or not low <= value <= high:
            number = "a whole number" if kind is Integral else "a number"
            faults.append(f"{name} is {value!r}: give {number} from {low:,} to {high:,}.")
    return faults


def _cohort_name(name: str) -> str:
    return name.lower().replace(" ", "_")


def _write_study(world: World, folder: Path) -> None:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(data_folder("templates") / "simulation"),
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
    )
    templates.filters.update(concept_id=concept_id, cohort_name=_cohort_name)
    (pair,) = world.pairs
    study = templates.get_template("study.toml.jinja").render(
        target=pair.target.name,
        comparator=pair.comparator.name,
        outcomes=[event.code.name for event in world.outcomes],
        controls_file=CONTROLS,
        truth_file=TRUTH,
    )
    (folder / STUDY).write_text(study, encoding="utf-8")
    names = sorted(event.code.name for event in world.negative_controls)
    controls = pd.DataFrame({"concept_id": map(concept_id, names), "concept_name": names})
    controls.to_csv(folder / CONTROLS, index=False)


def _true_ratios(world: World) -> dict[str, object]:
    """Target against comparator, under the names that the study's results use."""
    (pair,) = world.pairs
    ratios = {(effect.drug, effect.outcome): float(effect.ratio) for effect in world.effects}

    def ratio(outcome: str) -> float:
        on_target = ratios.get((pair.target.name, outcome), 1.0)
        return on_target / ratios.get((pair.comparator.name, outcome), 1.0)

    return {
        "outcomes": {_cohort_name(e.code.name): ratio(e.code.name) for e in world.outcomes},
        "negative_controls": {e.code.name: ratio(e.code.name) for e in world.negative_controls},
    }
