"""The `ohdsi-lite` command. Each verb imports what it needs, so that `--help` stays quick."""

from typing import Annotated

import typer

from ohdsi_lite.cli import (
    benchmarking,
    calibrating,
    controls,
    pooling,
    prediction,
    reviewing,
    running,
    sharing,
    sources,
    starting,
    thresholds,
    transporting,
)
from ohdsi_lite.cli.output import explaining_faults
from ohdsi_lite.version import __version__

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,  # its tracebacks can show variables, which hold people's data
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

for module in (
    starting,
    running,
    reviewing,
    sharing,
    pooling,
    benchmarking,
    calibrating,
    prediction,
    thresholds,
    transporting,
    sources,
):
    for verb in module.VERBS:
        app.command()(explaining_faults(verb))
app.add_typer(controls.app, name="controls")


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"ohdsi-lite {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Is this method valid for this question? Self-validating studies on an OMOP CDM.

    New here? Try: ohdsi-lite demo
    """


def main() -> None:
    app(prog_name="ohdsi-lite")
