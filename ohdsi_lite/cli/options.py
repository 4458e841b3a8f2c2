"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

StudyFile = Annotated[
    Path,
    typer.Argument(
        metavar="STUDY.toml", help="The study file, its package, or a Strategus specification."
    ),
]
RunFolder = Annotated[Path, typer.Argument(metavar="DIR", help="The output folder of a run.")]
NewRunFolder = Annotated[
    Path, typer.Option("--out", metavar="DIR", help="The folder for the store and the report.")
]
Source = Annotated[
    str | None,
    typer.Option(
        "--cdm",
        metavar="SOURCE",
        help="A DuckDB file, a folder or zip of Parquet or CSV files, or a database URL.",
    ),
]
People = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="In place of a CDM: person_id, exposure, start, end, ..."),
]
Events = Annotated[
    Path | None, typer.Option(metavar="FILE", help="With --people: person_id, outcome, date.")
]
Codes = Annotated[
    Path | None, typer.Option(metavar="FILE", help="With --people: person_id, code, value.")
]
SiteFile = Annotated[
    Path | None,
    typer.Option("--site", metavar="FILE", help="A site file: this site's name, CDM and schemas."),
]
Threads = Annotated[
    int | None,
    typer.Option(metavar="N", help="Threads to use; the numbers do not depend on it."),
]
MemoryLimit = Annotated[
    str | None,
    typer.Option(metavar="SIZE", help="Such as 8GB. A study that needs more says so early."),
]
ClusterAddress = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", help="A Dask scheduler of your site, to fit the models on."),
]
MinCellCount = Annotated[
    int | None,
    typer.Option(metavar="N", help="Protect counts under N. Default: the site file's, or 5."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
