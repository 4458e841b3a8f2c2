"""The command that tests counts from any tool, look by look."""

from pathlib import Path
from typing import Annotated, Literal

import typer

import ohdsi_lite
from ohdsi_lite.cli.options import AsJson
from ohdsi_lite.cli.output import say_result


def sequential(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="Counts by look: CSV, Excel or the like.")
    ],
    z: Annotated[
        float | None,
        typer.Option("--z", metavar="RATIO", help="Unexposed people or days for each exposed one."),
    ] = None,
    looks: Annotated[
        int | None, typer.Option(metavar="N", help="The looks planned. Default: those in FILE.")
    ] = None,
    alpha: Annotated[float, typer.Option(help="The chance of a false signal at any look.")] = 0.05,
    minimum_events: Annotated[
        int, typer.Option(metavar="N", help="The fewest exposed events that can signal.")
    ] = 1,
    expected_events: Annotated[
        float | None,
        typer.Option(metavar="N", help="Exposed events by the final look, if there is no effect."),
    ] = None,
    per_look: Annotated[
        bool, typer.Option("--per-look", help="Each row counts only what its look adds.")
    ] = False,
    method: Annotated[
        Literal["integrated", "ml"],
        typer.Option(help="integrated allows for the null's uncertainty; ml is as in HADES."),
    ] = "integrated",
    report: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Write a report with plots.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Test counts for a raised risk at each look, with false signals under control.

    The columns are `look` (1, 2, ...) and the cumulative `observed` and `expected`, or
    exposed_cases and `cases`, with `z` as a column or an option. With several outcomes, add
    `outcome`, and negative_control or true_rr. Give the same --looks at every refresh, or the
    file's last look counts as the final one. --method ml takes the schedule as finished and the
    null as known, so its alpha is approximate.

    Example: ohdsi-lite sequential counts.csv --z 2 --looks 12 --report looks.html
    """
    from ohdsi_lite.io.writing import keep_apart
    from ohdsi_lite.store.tables import records

    keep_apart([file], [report])
    test = ohdsi_lite.sequential(
        file,
        z=z,
        looks=looks,
        alpha=alpha,
        minimum_events=minimum_events,
        expected_events=expected_events,
        per_look=per_look,
        method=method,
    )
    if report:
        test.write_report(report)
    document = {"looks": records(test.looks), "scores": records(test.scores)}
    say_result(test, document, as_json, Report=report)
