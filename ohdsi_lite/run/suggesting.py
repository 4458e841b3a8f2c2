"""Candidate negative controls for a study, as a sheet for clinicians to review."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from ohdsi_lite.controls.evidence import (
    read_evidence,
)
from ohdsi_lite.controls.suggestions import Kind, Roles, Suggestion, suggest
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.documents import write_csv, write_workbook
from ohdsi_lite.io.progress import Progress
from ohdsi_lite.io.table_files import BINARY_SUFFIXES
from ohdsi_lite.run.checking import site_for
from ohdsi_lite.run.copies import require_enough
from ohdsi_lite.study.model import Study
from ohdsi_lite.study.reading import read_study


def suggest_controls(
    study: Path,
    out: Path,
    *,
    kind: Kind,
    evidence: Sequence[Path],
    top: int,
    min_cell_count: int,
    cdm: str | None,
    site: Path | None,
    threads: int | None,
    progress: Progress,
) -> Suggestion:
    draft, files = read_study(study, _without_controls), []
    faults = list(_option_faults(out, top, min_cell_count))
    for path in {path.resolve(): path for path in evidence}.values():
        try:
            files.append(read_evidence(path))
        except InputError as error:
            faults += error.faults
    try:
        place = site_for(draft, cdm, site, threads, progress)
        roles = _roles(draft.finish())
    except InputError as error:
        raise InputError([*faults, *error.faults]) from None
    min_cell_count = max(min_cell_count, place.min_cell_count or 1)
    if place.holds(out):
        faults.append(f"--out {out} is inside the CDM, which is only read. Name another place.")
    if faults:
        raise InputError(faults)

    with progress.stage("Ranking candidates"), place.open_briefly() as source:
        others = None if kind == "outcomes" else "the candidates are other drugs"
        require_enough(source, draft, everyone=others)
        found = suggest(source, roles, kind, files, top, min_cell_count)
    _write(found.candidates, out)
    return found


def _without_controls(raw: dict[str, Any]) -> dict[str, Any]:
    """The study may name the very list that is about to be written."""
    return {key: table for key, table in raw.items() if key != "controls"}


def _option_faults(out: Path, top: int, min_cell_count: int) -> Iterator[str]:
    for option, number in (("--top", top), ("--min-cell-count", min_cell_count)):
        if number < 1:
            yield f"{option} must be at least 1, not {number}."
    if out.suffix.lower() in set(BINARY_SUFFIXES) - {".xlsx"}:
        yield f"--out {out}: candidates are written as .csv or .xlsx. Name one of those."
    if out.exists() or out.is_symlink():
        yield f"--out {out} exists, and may hold a review. Name a new file."
    elif not out.parent.is_dir():
        yield f"--out {out}: there is no folder {out.parent}. Make it first."


def _roles(study: Study) -> Roles:
    if not (questions := study.questions):
        raise InputError("A benchmark has a reference set. Name a study with [[questions]].")

    def cohorts(names: Iterable[str | None]) -> dict[str, Any]:
        return {name: study.cohorts[name] for name in names if name}

    return Roles(
        arms=cohorts(name for q in questions for name in (q.target, q.comparator)),
        outcomes=cohorts(name for q in questions for name in q.outcomes),
        nesting=cohorts(q.nesting for q in questions),
    )


def _write(sheet: pd.DataFrame, out: Path) -> None:
    out.touch(exist_ok=False)  # also if it appeared while the CDM was read
    persons = [f"<{-count}" if count < 0 else count for count in sheet.persons]
    write = write_workbook if out.suffix.lower() == ".xlsx" else write_csv
    write(sheet.assign(persons=persons), out, shared=True)
