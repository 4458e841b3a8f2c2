"""From the sites' bundles to a network's store and report."""

from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path

import pandas as pd
from threadpoolctl import threadpool_limits

from ohdsi_lite.errors import InputError
from ohdsi_lite.io.progress import Progress, watching
from ohdsi_lite.network.bundles import look_alikes, read_bundles
from ohdsi_lite.network.pooling import pool_bundles
from ohdsi_lite.network.predictions import comparable
from ohdsi_lite.network.rules import synthesised
from ohdsi_lite.results.schema import POOLED, metadata
from ohdsi_lite.results.store import new_results, open_results
from ohdsi_lite.run.report import write_report
from ohdsi_lite.run.study_results import StudyResults
from ohdsi_lite.stats.meta import Method, check_method
from ohdsi_lite.store import database
from ohdsi_lite.store.folder import OutputFolder
from ohdsi_lite.store.tables import Tables
from ohdsi_lite.study.strategus.files import is_specification
from ohdsi_lite.study.strategus.synthesis import Synthesis, read_syntheses


def combine(
    bundles: Iterable[str | PathLike[str]],
    *,
    out: str | PathLike[str],
    method: Method | None = None,
    synthesis: str | PathLike[str] | None = None,
    progress: Progress | None = None,
) -> StudyResults:
    """Pool the sites' bundles, and write the network's results and report.

    Args:
        bundles: The zips that `export_bundle` wrote, or results folders of HADES, of one study.
        out: A new folder, or that of an earlier `combine`.
        method: As for `meta`. Where likelihood profiles are pooled, all but "fixed" are Bayesian.
            The default is "bayesian".
        synthesis: A Strategus evidence-synthesis file, which then says what is pooled, and how.
            It may also stand among the bundles.
        progress: Is told of each stage. By default only a notebook shows them.

    Returns:
        The network's results, whose `estimates` are the pooled ones.

    Example:
        >>> combine(["north.zip", "south.zip"], out="network").answers
    """
    folder = OutputFolder(Path(out))
    check_method(method or "bayesian")
    paths = [Path(each) for each in bundles]
    files = [path for path in paths if is_specification(path) and not path.is_dir()]
    syntheses, notices = _syntheses(files + [Path(each) for each in [synthesis] if each], method)
    check_out_folder(folder.path)
    with watching(progress) as shown:
        with shown.stage("Reading the bundles"):
            read = read_bundles(path for path in paths if path not in files)
            sites, rules = comparable(sorted(read, key=lambda bundle: bundle.site)), None
        notices = [*look_alikes(read), *notices]
        if syntheses:
            sites, rules, more = synthesised(sites, syntheses)
            notices += more
        with threadpool_limits(1):
            tables = pool_bundles(sites, method or "bayesian", shown, rules)
        tables.append({"notice": pd.DataFrame({"message": notices}).assign(site=POOLED)})
        with shown.stage("Writing the results"):
            _write(folder, tables, sites[0].protocol_hash)
        with shown.stage("Writing the report"):
            write_report(folder.path)
    return StudyResults(folder.path)


def _syntheses(files: list[Path], method: Method | None) -> tuple[list[Synthesis], list[str]]:
    if len(files) > 1:
        raise InputError(f"Give one evidence-synthesis file, and not {files[0]} and {files[1]}.")
    if files and method:
        raise InputError(f"{files[0]} says how to pool. Leave out --method, or that file.")
    return read_syntheses(files[0]) if files else ([], [])


def check_out_folder(out: Path) -> None:
    """Only the output of an earlier `combine` is ever replaced."""
    folder = OutputFolder(out)
    if folder.path.exists() and not folder.path.is_dir():
        raise InputError(f"--out {folder.path} is a file. Name a folder.")
    taken = folder.private.exists() or folder.report.exists()
    if folder.results.exists() and not folder.private.exists():
        with open_results(folder.path) as results:
            taken = results["study"].fingerprint.notna().any()  # it never leaves a site
    if taken:
        raise InputError(
            f"{folder.path} holds a site's own run or another report, which `combine` would write "
            "over. Give --out a folder of its own."
        )


def _write(folder: OutputFolder, parts: Sequence[Tables], protocol_hash: str) -> None:
    folder.make()
    with new_results(folder.results) as connection:
        for tables in parts:
            for name, rows in tables.items():
                if len(rows):
                    labelled = rows.assign(protocol_hash=protocol_hash)
                    database.insert(connection, metadata.tables[name], labelled)
