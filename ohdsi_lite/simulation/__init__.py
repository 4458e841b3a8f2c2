"""Writes CDMs with a known truth, and a study of each: the demo, the tutorial and the benchmark.

Shares no code with the statistics that it puts to the test.
"""

from collections.abc import Callable
from os import PathLike
from pathlib import Path

import pandas as pd

from ohdsi_lite.io.resources import data_folder
from ohdsi_lite.simulation.benchmark_world import BiasStratum, benchmark_strata, benchmark_world
from ohdsi_lite.simulation.demo_world import demo_world, tutorial_world
from ohdsi_lite.simulation.output import Output, Simulation, cohort_name, render
from ohdsi_lite.simulation.tables import concept_id
from ohdsi_lite.simulation.world import World

__all__ = ["Simulation", "simulate", "simulate_benchmark", "simulate_tutorial"]

DEFAULT_PERSONS = 35_000
DEFAULT_EFFECT = 2.0
DEFAULT_UNMEASURED = 1.0
TUTORIAL_PERSONS = 12_000
BENCHMARK_PERSONS = 100_000
VARIANTS_HEADING = "# The 28 variants"


def simulate(
    out: str | PathLike[str],
    *,
    persons: int = DEFAULT_PERSONS,
    seed: int = 1,
    effect: float = DEFAULT_EFFECT,
    unmeasured: float = DEFAULT_UNMEASURED,
    on_progress: Callable[[int], None] | None = None,
) -> Simulation:
    """Write a simulated CDM, a study of it and the truth into a folder.

    Args:
        out: The folder. A study file or list of controls that you have edited there is kept.
        persons: How many people the CDM holds.
        seed: The same arguments give the same rows.
        effect: The true hazard ratio of the one real effect, from 0.1 to 10.
        unmeasured: How much an unrecorded trait sways the choice of drug, from -5 to 5.
            At 0 there is no such confounding.
        on_progress: Is given the number of people just finished.

    Returns:
        The paths `cdm`, `study` and `truth`, and in `kept` those of your edited files.

    Example:
        >>> made = simulate("sim", persons=10_000)
        >>> results = run_study(made.study, cdm=made.cdm, out="out")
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


def simulate_benchmark(
    out: str | PathLike[str],
    *,
    persons: int = BENCHMARK_PERSONS,
    seed: int = 1,
    on_progress: Callable[[int], None] | None = None,
) -> Simulation:
    """Write a simulated CDM, 200 negative controls and a benchmark of 28 analyses into a folder.

    Args:
        out: The folder. A study file or reference set that you have edited there is kept.
        persons: How many people the CDM holds.
        seed: The same arguments give the same rows.
        on_progress: Is given the number of people just finished.

    Returns:
        The paths `cdm`, `study` and `truth`, and in `kept` those of your edited files.

    Example:
        >>> made = simulate_benchmark("sim")
        >>> results = run_benchmark(made.study, cdm=made.cdm, out="out")
    """
    output = Output(Path(out), "benchmark.toml", "reference_set.csv")
    output.check(persons=persons, seed=seed)
    strata = benchmark_strata()
    # As in OHDSI's set, the main outcomes are numbered, and the study file gives them cohorts.
    main = [stratum.name for stratum in strata if stratum.kind == "Exposure control"]
    numbers = {name: number for number, name in enumerate(main, 1)}
    published = (data_folder("templates") / "benchmark.toml").read_text(encoding="utf-8")
    study = render("benchmark.toml.jinja", outcomes=numbers, controls_file=output.controls)
    biases = {
        stratum.name: {"type": stratum.kind, "bias": stratum.bias, "mechanism": stratum.mechanism}
        for stratum in strata
    }
    return output.write(
        benchmark_world(strata),
        persons=persons,
        seed=seed,
        study=f"{study}\n{published[published.index(VARIANTS_HEADING) :]}",
        controls=_reference_set(strata, numbers).to_csv(index=False, lineterminator="\n"),
        truth={"true_rr": 1.0, "strata": biases},
        on_progress=on_progress,
    )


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


def _reference_set(strata: list[BiasStratum], numbers: dict[str, int]) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "target_id": concept_id(pair.target.name),
            "target_name": pair.target.name,
            "comparator_id": concept_id(pair.comparator.name),
            "comparator_name": pair.comparator.name,
            "nesting_id": concept_id(pair.indication),
            "nesting_name": pair.indication,
            "outcome_id": numbers.get(outcome.code.name, concept_id(outcome.code.name)),
            "outcome_name": outcome.code.name,
            "type": stratum.kind,
            "target_concept_ids": concept_id(pair.target.name),
            "comparator_concept_ids": concept_id(pair.comparator.name),
        }
        for stratum in strata
        for pair, outcome in stratum.controls
    )
