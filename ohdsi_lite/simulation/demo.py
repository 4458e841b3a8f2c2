"""Write the demo or the tutorial: a CDM, the study to run on it, and the truth."""

from collections.abc import Callable
from os import PathLike
from pathlib import Path

import pandas as pd

from ohdsi_lite.simulation.demo_world import demo_world
from ohdsi_lite.simulation.output import Output, Simulation, cohort_name, render
from ohdsi_lite.simulation.tutorial_world import tutorial_world
from ohdsi_lite.simulation.vocabulary import concept_id
from ohdsi_lite.simulation.world import World

DEFAULT_PERSONS = 35_000
DEFAULT_EFFECT = 2.0
DEFAULT_UNMEASURED = 1.0
TUTORIAL_PERSONS = 12_000


def simulate(
    out: str | PathLike[str],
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
    return _write(demo_world, Path(out), persons, seed, effect, unmeasured, on_progress)


def simulate_tutorial(
    out: str | PathLike[str],
    *,
    persons: int = TUTORIAL_PERSONS,
    seed: int = 1,
    effect: float = 3.0,
    unmeasured: float = DEFAULT_UNMEASURED,
    on_progress: Callable[[int], None] | None = None,
) -> Simulation:
    """As `simulate`, for an ACE inhibitor against a thiazide. The effect is on angioedema."""
    return _write(tutorial_world, Path(out), persons, seed, effect, unmeasured, on_progress)


def _write(
    world_with: Callable[[float, float], World],
    out: Path,
    persons: int,
    seed: int,
    effect: float,
    unmeasured: float,
    on_progress: Callable[[int], None] | None,
) -> Simulation:
    output = Output(out, "study.toml", "negative_controls.csv")
    output.check(persons=persons, seed=seed, effect=effect, unmeasured=unmeasured)
    world = world_with(effect, unmeasured)
    (pair,) = world.pairs
    study = render(
        "study.toml.jinja",
        target=pair.target.name,
        comparator=pair.comparator.name,
        outcomes=[event.code.name for event in world.outcomes],
        controls_file=output.controls,
    )
    names = sorted(event.code.name for event in world.negative_controls)
    controls = pd.DataFrame({"concept_id": map(concept_id, names), "concept_name": names})
    return output.write(
        world,
        persons=persons,
        seed=seed,
        study=study,
        controls=controls.to_csv(index=False, lineterminator="\n"),
        truth={"unmeasured": float(unmeasured)} | _true_ratios(world),
        on_progress=on_progress,
    )


def _true_ratios(world: World) -> dict[str, object]:
    """Target against comparator, under the names that the study's results use."""
    (pair,) = world.pairs
    ratios = {(effect.drug, effect.outcome): float(effect.ratio) for effect in world.effects}

    def ratio(outcome: str) -> float:
        on_target = ratios.get((pair.target.name, outcome), 1.0)
        return on_target / ratios.get((pair.comparator.name, outcome), 1.0)

    return {
        "outcomes": {cohort_name(e.code.name): ratio(e.code.name) for e in world.outcomes},
        "negative_controls": {e.code.name: ratio(e.code.name) for e in world.negative_controls},
    }
