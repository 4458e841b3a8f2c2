"""The commands that work on a CDM without a study."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import ohdsi_lite
from ohdsi_lite.cli.options import AsJson, SiteFile, Source, Threads
from ohdsi_lite.cli.output import say, say_json, say_table, showing_progress, warn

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

    A concept matches if its name or one synonym has all the words, or if it has this id or code. A
    source code also finds its standard concept. The counts include descendants, and are not masked.
    --json gives each match's columns from `concept`, with `persons`, matched_by and study_line.

    Example: ohdsi-lite concepts angioedema --cdm cdm/ --domain Condition
    """
    from ohdsi_lite.store.tables import records

    found = ohdsi_lite.search_concepts(
        " ".join(text), cdm=cdm, site=site, domain=domain, limit=limit
    )
    shown = records(found)
    warn(*found.attrs["warnings"])
    if (matches := found.attrs["matches"]) > limit:
        say(f"The best {limit:,} of {matches:,} matches; --limit shows more.", err=True)
    if as_json:
        say_json(shown)
        return
    if not shown:
        say("No concept matches." + " Try fewer or shorter words." * (not found.attrs["warnings"]))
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
        str,
        typer.Argument(metavar="SOURCE", help="A folder or zip of tables, or a SQLAlchemy URL."),
    ],
    out: Annotated[Path, typer.Option(metavar="FILE.duckdb", help="The new DuckDB file.")],
    study: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="With a URL, copy what this study needs. May repeat."),
    ] = None,
    exposed_only: Annotated[
        bool, typer.Option("--exposed-only", help="Copy only the people with the study's drugs.")
    ] = False,
    cdm_schema: Annotated[
        str | None, typer.Option(metavar="NAME", help="With a URL. Default: the user's own.")
    ] = None,
    vocabulary_schema: Annotated[
        str | None, typer.Option(metavar="NAME", help="With a URL. Default: that of the CDM.")
    ] = None,
    vocabulary: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="A folder or zip with the vocabulary, such as Athena's."),
    ] = None,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Copy a CDM into one DuckDB file, from its files or from any warehouse.

    From files, it copies every CDM table whole, and any table with a cohort table's four columns.
    From a URL, it copies only what studies read. The password is read from OHDSI_LITE_PASSWORD, and
    a copy that was cut short resumes. An existing file is never replaced.

    --exposed-only needs every analysis to have a comparator, and the arms, prediction cohorts,
    incidence targets and numbered cohorts to be defined by `drugs` alone. It is refused for control
    exposures, SQL cohorts and observation periods that are still open.

    --json gives `file`, `rows`, left_out and `absent`.

    Example: ohdsi-lite load export.zip --vocabulary athena/ --out cdm.duckdb
    """
    with showing_progress() as progress:
        loaded = ohdsi_lite.load_cdm(
            source,
            out,
            study=list(study or ()),
            exposed_only=exposed_only,
            cdm_schema=cdm_schema,
            vocabulary_schema=vocabulary_schema,
            vocabulary=vocabulary,
            threads=threads,
            progress=progress,
        )
    if as_json:
        say_json({"file": str(out)} | asdict(loaded))
        return
    say_table(["Table", "Rows"], [[name, f"{rows:,}"] for name, rows in loaded.rows.items()])
    if loaded.left_out:
        why = "not needed" if "://" in source else "no table of the CDM"
        say(f"\nLeft out, as {why}: {', '.join(loaded.left_out)}.")
    if loaded.absent:
        say(f"\nAbsent, or hidden from this user: {', '.join(loaded.absent)}.")
    say(f"\nWrote {out}. Give it as --cdm.")
