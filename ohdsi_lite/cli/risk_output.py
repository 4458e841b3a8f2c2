"""Options and output that the verbs on risk models share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ohdsi_lite.cli.output import say, say_table
from ohdsi_lite.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

    from ohdsi_lite.prediction.results import Validation
    from ohdsi_lite.report.blocks import Card

Report = Annotated[Path | None, typer.Option(metavar="FILE.html", help="Write a report.")]
Tables = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Write every measure and curve as CSV files.")
]
TwoMeans = Annotated[
    str | None,
    typer.Option(
        metavar="death|event",
        help="For events coded only 1 and 2: 2 is a competing death, or as in R the event.",
    ),
]
CensoringOn = Annotated[
    list[str] | None,
    typer.Option(
        metavar="COLUMN",
        help="Loss to follow-up may depend on this column, known at the start. Repeat for more.",
    ),
]


def keep_apart(inputs: list[Path | None], outputs: list[Path | None]) -> None:
    taken = {path.resolve() for path in inputs if path}
    for path in filter(None, outputs):
        if path.resolve() in taken:
            raise InputError(f"{path} is named twice, and would be overwritten. Choose another.")
        if path.is_dir() or not path.parent.is_dir():
            raise InputError(f"{path} cannot be written. Name a file in a folder that exists.")
        taken.add(path.resolve())


def write_tables(tables: "dict[str, pd.DataFrame]", folder: Path | None, data: Path) -> None:
    from ohdsi_lite.io.documents import write_csv

    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        keep_apart([data], [folder / f"{name}.csv" for name in tables])
        for name, rows in tables.items():
            write_csv(rows, folder / f"{name}.csv")


def warn(*notices: "pd.DataFrame") -> None:
    for table in notices:
        for message in table.message:
            say(f"Warning: {message}", err=True)


def say_verdict(verdict: "Card") -> None:
    say(f"{verdict.model}: {verdict.headline}.")
    for finding in verdict.findings:
        say(f"  {finding}")
    say()


def say_validation(validation: "Validation") -> None:
    from ohdsi_lite.prediction.results import LABELS
    from ohdsi_lite.prediction.validate.view.verdict import comparison, verdict, with_limits

    names, rows = validation.names, []
    for name in names:
        say_verdict(verdict(validation, name))
    for metric in validation.shown:
        found = [validation.interval(metric, name) for name in names]
        found += [validation.difference(metric)] * (len(names) - 1)
        rows.append([LABELS[metric], *(with_limits(each, metric) for each in found)])
    say_table(["measure (95% interval)", *names, *["second less first"] * (len(names) - 1)], rows)
    if len(names) == 2:
        say(f"\n{comparison(validation)}")
