"""The commands that simulate data with a known truth."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from ohdsi_lite.cli.options import AsJson, Threads
from ohdsi_lite.cli.output import for_shell, say, say_json, showing_progress, warn
from ohdsi_lite.cli.results import say_outcome
from ohdsi_lite.errors import InputError


def demo(
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write.")] = Path(
        "ohdsi-lite-demo"
    ),
    network: Annotated[
        bool, typer.Option("--network", help="Five sites with different biases, then pooled.")
    ] = False,
    prediction: Annotated[
        bool,
        typer.Option("--prediction", help="A risk model, validated elsewhere and on a CDM."),
    ] = False,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Simulate a CDM, run and unblind the example study, and print the report's path.

    Example: ohdsi-lite demo --out demo/
    """
    from ohdsi_lite.demo import run_demo

    if network and prediction:
        raise InputError("--network and --prediction are two demos. Give one of them.")
    with showing_progress() as progress:
        reports = run_demo(
            out,
            "network" if network else "prediction" if prediction else "study",
            threads=threads,
            progress=progress,
        )
    say_outcome(out, as_json=as_json, reports=reports)


def simulate(
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write.")] = Path("simulated"),
    persons: Annotated[int | None, typer.Option(help="How many people.")] = None,
    seed: Annotated[int | None, typer.Option(help="The same seed gives the same rows.")] = None,
    effect: Annotated[float | None, typer.Option(help="The true ratio of the real effect.")] = None,
    unmeasured: Annotated[
        float | None, typer.Option(help="The strength of unrecorded confounding; 0 for none.")
    ] = None,
    benchmark: Annotated[
        bool, typer.Option("--benchmark", help="A CDM and reference set for `benchmark` instead.")
    ] = False,
    tutorial: Annotated[
        bool, typer.Option("--tutorial", help="ACE inhibitors and thiazides instead.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Write a CDM with a known truth, and a study of it. The defaults give the demo's.

    It writes cdm/ as Parquet, study.toml, negative_controls.csv and truth.json, or for a benchmark
    reference_set.csv and benchmark.toml. Checksums in .simulated tell which files are as it wrote
    them: an edited study or list of controls is kept, and any other file of yours in the way stops
    it.

    Example: ohdsi-lite simulate --out simulated/ --persons 100000 --unmeasured 0
    """
    from ohdsi_lite import simulation

    named = {"persons": persons, "seed": seed, "effect": effect, "unmeasured": unmeasured}
    given: dict[str, Any] = {name: value for name, value in named.items() if value is not None}
    if benchmark and tutorial:
        raise InputError("--benchmark and --tutorial are two worlds. Give one of them.")
    if benchmark and (unused := [name for name in ("effect", "unmeasured") if name in given]):
        raise InputError(
            f"--{name} does not go with --benchmark, whose effects and biases are fixed. Remove it."
            for name in unused
        )
    write: Callable[..., simulation.Simulation]
    if benchmark:
        write, usual = simulation.simulate_benchmark, simulation.BENCHMARK_PERSONS
    elif tutorial:
        write, usual = simulation.simulate_tutorial, simulation.TUTORIAL_PERSONS
    else:
        write, usual = simulation.simulate, simulation.DEFAULT_PERSONS
    with showing_progress() as shown, shown.stage("Simulating people", persons or usual) as advance:
        made = write(out, on_progress=advance, **given)
    warn(*made.warnings)
    if as_json:
        paths = {name: str(getattr(made, name).resolve()) for name in ("cdm", "study", "truth")}
        say_json(paths | {"kept": [str(path.resolve()) for path in made.kept]})
    else:
        say(f"Wrote the CDM to {made.cdm}, and its true effects to {made.truth}. To study it:")
        verb = "benchmark" if benchmark else "run"
        command = ["ohdsi-lite", verb, made.study, "--cdm", made.cdm, "--out", out / "results"]
        say("  " + for_shell(*command))
