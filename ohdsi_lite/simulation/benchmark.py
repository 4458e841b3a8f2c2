"""Write the simulated benchmark: a CDM, a reference set like OHDSI's, and a study of it."""

from collections.abc import Callable
from os import PathLike
from pathlib import Path

import pandas as pd

from ohdsi_lite.io.resources import data_folder
from ohdsi_lite.simulation.benchmark_world import Stratum, benchmark_strata, benchmark_world
from ohdsi_lite.simulation.output import Output, Simulation, render
from ohdsi_lite.simulation.vocabulary import concept_id

BENCHMARK_PERSONS = 100_000
VARIANTS_HEADING = "# The 28 variants"


def simulate_benchmark(
    out: str | PathLike[str],
    *,
    persons: int = BENCHMARK_PERSONS,
    seed: int = 1,
    on_progress: Callable[[int], None] | None = None,
) -> Simulation:
    """Write a simulated CDM, 200 negative controls and a benchmark of 28 analyses into `out`."""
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


def _reference_set(strata: list[Stratum], numbers: dict[str, int]) -> pd.DataFrame:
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
