"""Work on a CDM without a study."""

from os import PathLike
from pathlib import Path

import pandas as pd

from ohdsi_lite.cdm.files.loading import Loaded, exists_fault, load_files
from ohdsi_lite.cdm.vocabulary import find_concepts
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.progress import Progress
from ohdsi_lite.run.sites import locate, usable_threads


def search_concepts(
    text: str,
    *,
    cdm: str | PathLike[str] | None = None,
    site: str | PathLike[str] | None = None,
    domain: str | None = None,
    limit: int | None = None,
) -> pd.DataFrame:
    """Find concepts in a CDM's vocabulary, to write a study's cohorts with.

    Args:
        text: Words of a name or synonym, or a concept id, or a code.
        cdm: A DuckDB file, a folder or zip of CSV or Parquet files, or a database's URL.
        site: A site file, which can name the CDM in place of `cdm`.
        domain: Keeps to one domain, such as "Drug" or "Condition".
        limit: Gives only so many of the best, which is quicker. `attrs["matches"]` counts them all.

    Returns:
        A row for each match, best first. `persons` counts the people with a record of the concept
        or a descendant, and is not masked. `study_line` is the line that makes it a cohort.

    Example:
        >>> search_concepts("lisinopril", cdm="sim/cdm", domain="Drug").study_line[0]
        'lisinopril = { drugs = [1308216] }'
    """
    if limit is not None and limit < 1:
        raise InputError(f"--limit must be at least 1, not {limit}.")
    with locate(cdm, site, None).open_briefly() as opened:
        return find_concepts(opened, text, domain, limit)


def load(
    source: Path, out: Path, vocabulary: Path | None, threads: int | None, progress: Progress
) -> Loaded:
    """Copies a CDM's files into a new DuckDB file."""
    faults = []
    if not source.exists():  # Not repeated in the message: it may be a URL with a password.
        faults.append("SOURCE does not exist. Give a folder or zip of CSV or Parquet files.")
    if out.suffix.lower() != ".duckdb":
        faults.append(f"--out {out} must end in .duckdb.")
    if out.exists() or out.is_symlink():
        faults.append(exists_fault(out))
    if any(out.resolve().is_relative_to(read.resolve()) for read in (source, vocabulary) if read):
        faults.append(f"--out {out} is inside the CDM, which is only read. Move it.")
    if faults:
        raise InputError(faults)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--out {out} cannot be written: {error.strerror}.") from None
    words = str(vocabulary) if vocabulary else None
    return load_files(str(source), words, out, usable_threads(threads), progress)
