"""The commands under `controls`."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from ohdsi_lite.cli.options import AsJson, SiteFile, Source, StudyFile, Threads
from ohdsi_lite.cli.output import say, say_json, say_table, showing_progress

SHOWN = 10


class ControlKind(StrEnum):
    OUTCOMES = "outcomes"
    EXPOSURES = "exposures"


def suggest(
    study: StudyFile,
    out: Annotated[
        Path, typer.Option(metavar="FILE", help="A new .csv or .xlsx file, for the review.")
    ],
    cdm: Source = None,
    site: SiteFile = None,
    kind: Annotated[
        ControlKind, typer.Option(help="Which kind of control.")
    ] = ControlKind.OUTCOMES,
    evidence: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE", help="An ATLAS evidence export or a table of counts; repeatable."
        ),
    ] = None,
    top: Annotated[int, typer.Option(metavar="N", help="How many candidates to write.")] = 150,
    min_cell_count: Annotated[int, typer.Option(metavar="N", help="Mask smaller counts.")] = 5,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Rank candidate negative controls, and write them for clinicians to review.

    The study's [controls] table is not read. Candidates rank by their evidence, and then by the
    number of the study's people with a record. Nothing is counted by arm.

    An evidence table has concept_id and any of literature_count, label_count and report_count; a 0
    means looked for and not found, and a blank not looked for. The output has three columns for
    each source, such as label_count, label_on_descendants and label_on_ancestors.

    A candidate exposure may come with a proposed_comparator_id, from its ATC class, and a
    proposed_indication_id, which becomes its nesting cohort. Both are accepted with the row, so
    change or clear an id to refuse it.

    Example: ohdsi-lite controls suggest study.toml --cdm cdm/ --out candidates.csv
    """
    from ohdsi_lite.controls.suggestions import RULES
    from ohdsi_lite.report.formats import count
    from ohdsi_lite.run.suggesting import suggest_controls
    from ohdsi_lite.store.tables import records

    with showing_progress() as progress:
        found = suggest_controls(
            study,
            out,
            kind=kind.value,
            evidence=evidence or [],
            top=top,
            min_cell_count=min_cell_count,
            cdm=cdm,
            site=site,
            threads=threads,
            progress=progress,
        )
        for warning in found.warnings:
            progress.warn(warning)
    table = found.candidates
    if as_json:
        say_json({"file": str(out), "kind": kind} | vars(found) | {"candidates": records(table)})
        return

    what = "conditions" if kind is ControlKind.OUTCOMES else "drugs"
    say(f"The study's {count(found.persons)} people have {found.considered:,} different {what}.")
    if found.unmapped_share:
        say(f"{100 * found.unmapped_share:.3g}% of their records of {what} have concept 0.")
    dropped = [[f"{n:,}", RULES[rule]] for rule, n in found.dropped.items()]
    beyond = [[f"{found.beyond_top:,}", f"beyond --top {top}"]] if found.beyond_top else []
    say()
    say_table(["Dropped", "Why"], dropped + beyond)
    if len(table):
        best = table.head(SHOWN)
        say()
        say_table(
            ["Id", "Candidate", "People", "Evidence"],
            zip(
                best.iloc[:, 1],
                best.iloc[:, 2],
                map(count, best.persons),
                best.evidence,
                strict=True,
            ),
        )
    standing = ", ".join(f"{n:,} {status}" for status, n in found.evidence.items())
    say(f"\nWrote {len(table):,} candidates to {out}." + f" Evidence: {standing}." * bool(standing))
    if kind is ControlKind.EXPOSURES:
        say("Comparators and indications are proposals: accepting a row accepts them too.")
    say("Have clinicians write accept or reject under decision. Then, under [controls]:")
    say(f"\nnegative_{kind} = {json.dumps(_as_the_study_names(out, study), ensure_ascii=False)}")


def _as_the_study_names(file: Path, study: Path) -> str:
    file, folder = file.resolve(), study.parent.resolve()
    return (file.relative_to(folder) if file.is_relative_to(folder) else file).as_posix()
