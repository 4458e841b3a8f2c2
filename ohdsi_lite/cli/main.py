"""The `ohdsi-lite` command. Each command imports what it needs, so that `--help` stays quick."""

import atexit
import gc
import inspect
import os
import sys
import warnings
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from ohdsi_lite.cli import (
    calibration,
    cdm,
    controls,
    demo,
    network,
    prediction,
    results,
    study,
    surveillance,
)
from ohdsi_lite.cli.output import explaining_faults, print_any_letter
from ohdsi_lite.version import __version__

Verb = Callable[..., None]

# In the order of the work. Each line fits a terminal of 80 columns.
SECTIONS: dict[str, dict[Verb, str]] = {
    "Try it": {
        demo.demo: "Run a whole study on simulated data.",
        demo.simulate: "Write a CDM with a known truth, and a study of it.",
    },
    "Write a study": {
        study.init: "Write a commented study file to start from.",
        cdm.concepts: "Find concept ids, with their numbers of people.",
        controls.suggest: "Rank candidate negative controls for review.",
        study.check: "List all faults, and say in words what the study does.",
        study.schema: "Write a schema, for your editor to complete files.",
        cdm.load: "Copy files or a warehouse into one DuckDB file.",
    },
    "Run it, and read the results": {
        study.run: "Run or resume a study. Effects stay blinded.",
        study.unblind: "Estimate the questions that pass their diagnostics.",
        results.results: "Print the estimates.",
        results.status: "Say what is done, blinded and cached.",
        results.report: "Write the report again, or a masked one.",
        results.manuscript: "Write a paper's figures, tables and methods.",
        results.query: "Run read-only SQL on results or on a CDM.",
        study.benchmark: "Say which methods are valid on a CDM.",
    },
    "Work across sites": {
        network.pack: "Pack a study for other sites to run.",
        study.convert: "Write a Strategus specification as a study file.",
        network.export: "Write this site's results as a masked bundle.",
        network.combine: "Pool the sites' bundles.",
    },
    "Estimates from any tool": {
        calibration.calibrate: "Calibrate a table of estimates on its controls.",
        network.meta: "Pool a table of sites' estimates.",
        surveillance.sequential: "Test counts for a raised risk at each look.",
    },
    "Risk models": {
        prediction.develop: "Fit a Cox risk model.",
        prediction.validate: "Say whether predicted risks hold.",
        prediction.thresholds: "Say whom a risk threshold catches.",
        prediction.transport: "Estimate performance in another population.",
        network.summarise: "Write a bundle's predictors as a target to transport to.",
    },
}


def words_for(verb: Verb) -> str:
    return "controls suggest" if verb is controls.suggest else verb.__name__


class _InSections(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(len(words_for(verb)) for verbs in SECTIONS.values() for verb in verbs)
        for title, verbs in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(words_for(v).ljust(width), s) for v, s in verbs.items()])


app = typer.Typer(
    cls=_InSections,
    no_args_is_help=True,
    pretty_exceptions_enable=False,  # its tracebacks can show variables, which hold people's data
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="ohdsi-lite COMMAND --help gives a command's options and an example.",
)


def _add_verbs() -> None:
    under_controls = typer.Typer(
        help="Choose negative controls.", no_args_is_help=True, rich_markup_mode=None
    )
    app.add_typer(under_controls, name="controls")
    for verbs in SECTIONS.values():
        for verb, summary in verbs.items():
            # \b keeps the example on one line, so that it can be copied.
            text = (inspect.getdoc(verb) or "").replace("\nExample:", "\n\b\nExample:")
            parent = under_controls if verb is controls.suggest else app
            parent.command(help=text, short_help=summary)(explaining_faults(verb))


_add_verbs()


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


def tune_process() -> None:
    # The libraries make many lasting objects, and each sweep of them takes a third of a second.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    # Our own threads share the work; OpenBLAS's would only spin, from the moment that it loads.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def main() -> None:
    tune_process()
    print_any_letter()
    # A library's warning is for developers, who ask for it with PYTHONWARNINGS. Ours are notices.
    if not sys.warnoptions:
        warnings.simplefilter("ignore")
    app(prog_name="ohdsi-lite")
