"""Copying a CDM into one DuckDB file."""

import os
from collections.abc import Iterator
from os import PathLike
from pathlib import Path

from ohdsi_lite.cdm.engines.address import Schemas
from ohdsi_lite.cdm.files.loading import Loaded, exists_fault, load_files
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.progress import Progress, watching
from ohdsi_lite.run.copies import copy_for
from ohdsi_lite.run.sites import usable_threads
from ohdsi_lite.study.reading import GivenStudy


def load_cdm(
    source: str | PathLike[str],
    out: str | PathLike[str],
    *,
    study: GivenStudy | list[GivenStudy] | None = None,
    exposed_only: bool = False,
    cdm_schema: str | None = None,
    vocabulary_schema: str | None = None,
    vocabulary: str | PathLike[str] | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Loaded:
    """Copy a CDM into a new DuckDB file, from its files or from any warehouse.

    Args:
        source: A folder or zip of CSV or Parquet files, or a SQLAlchemy URL. A URL's password is
            best left to the environment variable OHDSI_LITE_PASSWORD.
        out: The new file. A copy from a URL that was cut short goes on where it stopped.
        study: With a URL, a study or a list of them, whose cohorts may need more than is usual.
        exposed_only: With a study, whether to copy only the people with its drugs.
        cdm_schema, vocabulary_schema: With a URL, where the tables are.
        vocabulary: With files, a folder or zip that holds the vocabulary.
        threads: With files, how many to use.
        progress: Is told of each stage. By default only a notebook shows them.

    Returns:
        The `rows` of each table, the tables `left_out`, and those `absent` from a warehouse.

    Example:
        >>> load_cdm("mariadb+pymysql://ana@db/omop", "cdm.duckdb", study="study.toml").rows
    """
    given, file = os.fspath(source), Path(out)
    studies = study if isinstance(study, list) else [] if study is None else [study]
    of_urls = {"--study": studies, "--exposed-only": exposed_only, "--cdm-schema": cdm_schema}
    of_urls["--vocabulary-schema"] = vocabulary_schema
    of_files = {"--vocabulary": vocabulary, "--threads": threads is not None}
    is_url = "://" in given
    faults = [
        f"{option} is for {'files' if is_url else 'a URL'}, and SOURCE is not. Leave it out."
        for option, value in (of_files if is_url else of_urls).items()
        if value
    ]
    if not is_url and not os.path.exists(given):  # noqa: PTH110  # Path.exists can raise.
        # Not repeated in the message: it may be a mistyped URL with a password.
        faults.append(
            "SOURCE does not exist. Give a folder or zip of CSV or Parquet files, or a URL."
        )
    if is_url and exposed_only and not studies:
        faults.append("--exposed-only needs --study, to know the drugs.")
    read = [] if is_url else [Path(each) for each in (given, vocabulary) if each]
    if faults := faults + list(_out_faults(file, read)):
        raise InputError(faults)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--out {out} cannot be written: {error.strerror}.") from None
    with watching(progress) as shown:
        if is_url:
            schemas = Schemas(cdm_schema, vocabulary_schema)
            return copy_for(studies, given, schemas, file, shown, exposed_only=exposed_only)
        words = os.fspath(vocabulary) if vocabulary else None
        return load_files(given, words, file, usable_threads(threads), shown)


def _out_faults(out: Path, read: list[Path]) -> Iterator[str]:
    if out.suffix.lower() != ".duckdb":
        yield f"--out {out} must end in .duckdb."
    if out.exists() or out.is_symlink():
        yield exists_fault(out)
    if any(out.resolve().is_relative_to(each.resolve()) for each in read):
        yield f"--out {out} is inside the CDM, which is only read. Move it."
