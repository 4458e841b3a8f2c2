"""Candidate negative controls for a study, as a sheet for clinicians to review."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from ohdsi_lite.cdm.cohorts.checks import definition_faults
from ohdsi_lite.cdm.cohorts.members import named_entering
from ohdsi_lite.cdm.source import Cdm
from ohdsi_lite.cdm.vocabulary import look_up
from ohdsi_lite.controls.candidates import Kind, RankedCandidates, Roles, rank_candidates
from ohdsi_lite.controls.checks import USUAL_CONTROLS
from ohdsi_lite.controls.evidence import (
    BEST_FIRST,
    COUNTS,
    NOT_SCREENED,
    SOURCES,
    EvidenceFile,
    read_evidence,
)
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.documents import write_csv
from ohdsi_lite.io.progress import Progress
from ohdsi_lite.run.checking import site_for
from ohdsi_lite.study.model import Study
from ohdsi_lite.study.reading import read_study


@dataclass(frozen=True)
class Suggestion:
    """A masked count is minus the minimum cell count."""

    persons: int
    # The share of the people's records that have concept 0.
    unmapped_share: float | None
    considered: int
    dropped: dict[str, int]
    beyond_top: int
    evidence: dict[str, int]
    warnings: list[str]
    candidates: pd.DataFrame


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
        cohorts = {**roles.arms, **roles.outcomes, **roles.nesting}
        if faults := definition_faults(source, {f"cohorts.{n}": c for n, c in cohorts.items()}):
            raise InputError(faults)
        ranking = rank_candidates(source, roles, kind, files)
        sheet = _sheet(source, ranking, kind, top, min_cell_count)
        warnings = [*_blind_spots(source, roles, ranking), *_screening(files, sheet)]
    if len(sheet) < USUAL_CONTROLS:
        warnings.append(f"Candidates: only {len(sheet)}, and 50 to 100 controls are usual.")
    _write(sheet, out)
    standing, unmapped = Counter(sheet.evidence), _masked(ranking.unmapped_records, min_cell_count)
    return Suggestion(
        persons=_masked(ranking.persons, min_cell_count),
        unmapped_share=unmapped / ranking.records if ranking.records and unmapped >= 0 else None,
        considered=len(ranking.candidates) + sum(ranking.dropped.values()),
        dropped=ranking.dropped,
        beyond_top=len(ranking.candidates) - len(sheet),
        evidence={status: standing[status] for status in BEST_FIRST if standing[status]},
        warnings=warnings,
        candidates=sheet,
    )


def _without_controls(raw: dict[str, Any]) -> dict[str, Any]:
    """The study may name the very list that is about to be written."""
    return {key: table for key, table in raw.items() if key != "controls"}


def _option_faults(out: Path, top: int, min_cell_count: int) -> Iterator[str]:
    for option, number in (("--top", top), ("--min-cell-count", min_cell_count)):
        if number < 1:
            yield f"{option} must be at least 1, not {number}."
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


def _masked(count: int, minimum: int) -> int:
    return -minimum if 0 < count < minimum else count


def _sheet(
    cdm: Cdm, ranking: RankedCandidates, kind: Kind, top: int, min_cell_count: int
) -> pd.DataFrame:
    role = "concept" if kind == "outcomes" else "target"
    rows = ranking.candidates.rename_axis(f"{role}_id").reset_index()
    rows["persons"] = rows.persons.map(lambda count: _masked(count, min_cell_count))
    # Masked rows go by id, since their order by count would give the counts away.
    rows = rows.assign(standing=rows.evidence.map(BEST_FIRST.index))
    rows = rows.sort_values(["standing", "persons", f"{role}_id"], ascending=[True, False, True])
    rows = rows.head(top).drop(columns="standing")
    percent = (100 * rows.persons / ranking.persons).round(2).where(rows.persons > 0)

    ids = rows.filter(regex="_id$")
    known = look_up(cdm, ids.melt().value.dropna())
    names = dict(zip(known.concept_id, known.concept_name, strict=True))
    columns: dict[str, Any] = {"rank": range(1, len(rows) + 1)}
    for column in [*rows.columns.drop(COUNTS), *COUNTS]:
        columns[column] = rows[column]
        if column in ids:
            columns[column.removesuffix("_id") + "_name"] = rows[column].map(names)
        if column == f"{role}_id":
            columns |= {"decision": "", "notes": ""}
        if column == "persons":
            columns["percent"] = percent
    return pd.DataFrame(columns)


def _write(sheet: pd.DataFrame, out: Path) -> None:
    out.touch(exist_ok=False)  # also if it appeared while the CDM was read
    persons = [f"<{-count}" if count < 0 else count for count in sheet.persons]
    write_csv(sheet.assign(persons=persons), out, shared=True)


def _blind_spots(cdm: Cdm, roles: Roles, ranking: RankedCandidates) -> Iterator[str]:
    cohorts = {**roles.arms, **roles.outcomes, **roles.nesting}
    if unknown := [name for name, cohort in cohorts.items() if not named_entering(cohort)]:
        yield (
            f"The concepts of {', '.join(unknown)} are not known, so they and their relatives "
            "may be among the candidates. List them under defined_by, or reject them in the review."
        )
    if "concept_ancestor" not in cdm.filled:
        yield "concept_ancestor is empty, so no related or broad concept could be dropped."
    if not ranking.knows_indications:
        yield "This vocabulary gives no indications for these drugs. Look for them in the review."


def _screening(files: Sequence[EvidenceFile], sheet: pd.DataFrame) -> Iterator[str]:
    if not files:
        yield (
            "No candidate has been screened against the literature, product labels or spontaneous "
            "reports, so any of them may be a real effect. Give --evidence."
        )
        return
    if unlisted := int((sheet.evidence == NOT_SCREENED).sum()):
        yield (
            f"Not screened, as the evidence has no count for them: {unlisted:,} of the "
            "candidates. That is not the same as having no evidence."
        )
    for column in (f"{source}_count" for source in SOURCES):
        if not any(column in file.counts for file in files):
            yield f"No evidence file has a {column}, so that source has not been screened."
