"""The verbs that give a newcomer something to start from."""

import json
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from ohdsi_lite.cli.options import AsJson, Threads
from ohdsi_lite.cli.output import say, say_json, showing_progress
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.progress import Progress
from ohdsi_lite.io.resources import data_folder

if TYPE_CHECKING:
    from ohdsi_lite.simulation import Simulation

DEMO_REASON = "A demonstration on simulated data."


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
    from ohdsi_lite.cli.summary import say_outcome
    from ohdsi_lite.demo import run_network_demo, run_prediction_demo
    from ohdsi_lite.run.folder import holds_another_study
    from ohdsi_lite.run.pipeline import run_study, unblind
    from ohdsi_lite.store.folder import OutputFolder

    if network and prediction:
        raise InputError("--network and --prediction are two demos. Give one of them.")
    reports = {}
    if holds_another_study(out, out / "cdm"):
        raise InputError(f"{out} holds a study of another CDM. Give the demo a folder of its own.")
    OutputFolder(out).make()
    with showing_progress() as progress:
        if prediction:
            reports = run_prediction_demo(out, threads=threads, progress=progress)
        elif network:
            run_network_demo(out, reason=DEMO_REASON, threads=threads, progress=progress)
        else:
            made = _simulate(out, progress)
            run_study(made.study, out=out, cdm=made.cdm, threads=threads, progress=progress)
            unblind(out, reason=DEMO_REASON, threads=threads, progress=progress)
    say_outcome(out, as_json=as_json, reports=reports)


def init(
    study: Annotated[Path, typer.Argument(metavar="FILE", help="The study file to write.")] = Path(
        "study.toml"
    ),
    benchmark: Annotated[
        bool, typer.Option("--benchmark", help="The Methods Benchmark's 28 analyses instead.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Write a commented study file to start from, and its schema for your editor.

    Example: ohdsi-lite init study.toml
    """
    study = study / "study.toml" if study.is_dir() or not study.suffix else study
    if study.exists():
        raise InputError(f"{study} exists already. Choose another name.")
    study.parent.mkdir(parents=True, exist_ok=True)
    template = data_folder("templates") / ("benchmark.toml" if benchmark else "study.toml")
    written = _write_schema("study", study.parent)
    study.write_text(f"{_schema_line(written)}\n{template.read_text('utf-8')}", encoding="utf-8")
    if as_json:
        say_json({"study": str(study.resolve()), "schema": str(written.resolve())})
    else:
        say(
            f"Wrote {study}. Edit it, then: ohdsi-lite check {shlex.quote(str(study))} --cdm SOURCE"
        )


def schema(
    kind: Annotated[
        Literal["study", "site", "plan", "model"],
        typer.Argument(metavar="KIND", help="plan is for `develop`; model is a finished one."),
    ] = "study",
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder of your file.")] = Path(),
    as_json: Annotated[bool, typer.Option("--json", help="Print it, and write nothing.")] = False,
) -> None:
    """Write the JSON Schema with which an editor completes and checks a file.

    Example: ohdsi-lite schema site
    """
    from ohdsi_lite.study.schema import file_schema

    if as_json:
        say_json(file_schema(kind))
    elif not out.is_dir():
        raise InputError(f"There is no folder {out}. Give --out the folder of your file.")
    else:
        written = _write_schema(kind, out)
        say(f"Wrote {written}. Make this the first line of your file:\n\n{_schema_line(written)}")


def _write_schema(kind: str, folder: Path) -> Path:
    from ohdsi_lite.study.schema import file_schema

    path = folder / f"ohdsi-lite-{kind}.schema.json"
    path.write_text(json.dumps(file_schema(kind), indent=1) + "\n", encoding="utf-8")
    return path


def _schema_line(path: Path) -> str:
    return f"#:schema ./{path.name}"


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

    Example: ohdsi-lite simulate --out simulated/ --persons 100000 --unmeasured 0
    """
    named = {"persons": persons, "seed": seed, "effect": effect, "unmeasured": unmeasured}
    given = {name: value for name, value in named.items() if value is not None}
    if benchmark and tutorial:
        raise InputError("--benchmark and --tutorial are two worlds. Give one of them.")
    if benchmark and (unused := [name for name in ("effect", "unmeasured") if name in given]):
        raise InputError(
            f"--{name} does not go with --benchmark, whose effects and biases are fixed. Remove it."
            for name in unused
        )
    with showing_progress() as progress:
        made = _simulate(out, progress, benchmark=benchmark, tutorial=tutorial, **given)
    if as_json:
        paths = {name: str(getattr(made, name).resolve()) for name in ("cdm", "study", "truth")}
        say_json(paths | {"kept": [str(path.resolve()) for path in made.kept]})
    else:
        say(f"Wrote the CDM to {made.cdm}, and its true effects to {made.truth}. To study it:")
        verb = "benchmark" if benchmark else "run"
        command = ["ohdsi-lite", verb, made.study, "--cdm", made.cdm, "--out", out / "results"]
        say("  " + shlex.join(map(str, command)))


def _simulate(
    out: Path,
    progress: Progress,
    *,
    benchmark: bool = False,
    tutorial: bool = False,
    **options: Any,
) -> "Simulation":
    from ohdsi_lite import simulation

    write: Callable[..., Simulation]
    if benchmark:
        write, usual = simulation.simulate_benchmark, simulation.BENCHMARK_PERSONS
    elif tutorial:
        write, usual = simulation.simulate_tutorial, simulation.TUTORIAL_PERSONS
    else:
        write, usual = simulation.simulate, simulation.DEFAULT_PERSONS
    with progress.stage("Simulating people", options.get("persons", usual)) as advance:
        made = write(out, on_progress=advance, **options)
    for path in made.kept:
        progress.warn(f"{path} has your edits, so it was kept. Delete it to get the original back.")
    return made
