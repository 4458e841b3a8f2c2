"""The commands that work on a CDM without a study."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import ohdsi_lite
from ohdsi_lite.cli.options import AsJson, SiteFile, Source, Threads
from ohdsi_lite.cli.output import say, say_json, say_table, showing_progress

NAME_WIDTH = 60


def concepts(
    text: Annotated[
        list[str],
        typer.Argument(metavar="TEXT", help="Words of a name or synonym, a concept id or a code."),
    ],
    cdm: Source = None,
    site: SiteFile = None,
    domain: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this domain, such as Drug.")
    ] = None,
    limit: Annotated[int, typer.Option(metavar="N", help="How many concepts to show.")] = 20,
    as_json: AsJson = False,
) -> None:
    """Find concepts, with the number of people who have them in this CDM.

    Example: ohdsi-lite concepts angioedema --cdm cdm/ --domain Condition
    """
    from ohdsi_lite.store.tables import records

    found = ohdsi_lite.search_concepts(
        " ".join(text), cdm=cdm, site=site, domain=domain, limit=limit
    )
    shown = records(found)
    if (matches := found.attrs["matches"]) > limit:
        say(f"The best {limit:,} of {matches:,} matches; --limit shows more.", err=True)
    if as_json:
        say_json(shown)
        return
    if not shown:
        say("No concept matches. Try fewer or shorter words.")
        return
    standing = {"S": "standard", "C": "class"}
    say_table(
        ["Id", "Name", "People", "Domain", "Code", "Kind", "Matched by"],
        [
            [
                each["concept_id"],
                _shortened(each["concept_name"] or ""),
                f"{each['persons']:,}",
                each["domain_id"],
                f"{each['vocabulary_id']} {each['concept_code']}",
                f"{each['concept_class_id']}, {standing.get(each['standard_concept'], 'source')}",
                each["matched_by"],
            ]
            for each in shown
        ],
    )
    say("\nPeople have a record of the concept or of a descendant.")
    if line := next((each["study_line"] for each in shown if each["study_line"]), None):
        say(f"To use one, paste a line like this under [cohorts] in the study file:\n\n{line}")


def _shortened(name: str) -> str:
    return name if len(name) <= NAME_WIDTH else f"{name[: NAME_WIDTH - 3]}..."


def load(
    source: Annotated[
        Path, typer.Argument(metavar="SOURCE", help="A folder or zip of CSV or Parquet files.")
    ],
    out: Annotated[Path, typer.Option(metavar="FILE.duckdb", help="The new DuckDB file.")],
    vocabulary: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="A folder or zip with the vocabulary, such as Athena's."),
    ] = None,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Turn a CDM's files into one DuckDB file, which opens without parsing.

    Example: ohdsi-lite load export.zip --vocabulary athena/ --out cdm.duckdb
    """
    from ohdsi_lite.run import sources

    with showing_progress() as progress:
        loaded = sources.load(source, out, vocabulary, threads, progress)
    if as_json:
        say_json({"file": str(out)} | asdict(loaded))
        return
    say_table(["Table", "Rows"], [[name, f"{rows:,}"] for name, rows in loaded.rows.items()])
    if loaded.left_out:
        say(f"\nLeft out, as no table of the CDM: {', '.join(loaded.left_out)}.")
    say(f"\nWrote {out}. Give it as --cdm.")
