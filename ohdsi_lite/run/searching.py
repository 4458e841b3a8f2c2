"""Searching a CDM's vocabulary. It loads nothing of studies, so that it answers soon."""

from os import PathLike

import pandas as pd

from ohdsi_lite.cdm.vocabulary import find_concepts
from ohdsi_lite.cdm.warehouse.extent import cut_remarks
from ohdsi_lite.errors import InputError
from ohdsi_lite.run.sites import locate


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
        found = find_concepts(opened, text, domain, limit)
        found.attrs["warnings"] += cut_remarks(opened)
    return found
