"""From the sites' bundles to a network's store and report."""

import json
from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import get_args

import pandas as pd
from threadpoolctl import threadpool_limits

from ohdsi_lite.errors import InputError
from ohdsi_lite.io.progress import Progress
from ohdsi_lite.network.bundles import Bundle, read_bundles
from ohdsi_lite.network.pooling import ASKED, KEY, Member, PooledComparison
from ohdsi_lite.network.predictions import comparable, pooled_predictions
from ohdsi_lite.results.multiplicity import with_q_values
from ohdsi_lite.results.schema import POOLED, metadata
from ohdsi_lite.results.store import new_results, open_results
from ohdsi_lite.run.report import write_report
from ohdsi_lite.stats import calibration
from ohdsi_lite.stats.meta import Method, check_method
from ohdsi_lite.store import database
from ohdsi_lite.store.folder import OutputFolder
from ohdsi_lite.store.tables import TableBuilder, Tables


def combine(
    bundles: Iterable[str | PathLike[str]],
    *,
    out: str | PathLike[str],
    method: Method = "bayesian",
    progress: Progress | None = None,
) -> Path:
    """Pool the sites' bundles into the folder `out`, and give the path of its report."""
    folder, progress = OutputFolder(Path(out)), progress or Progress()
    check_method(method)
    check_out_folder(folder.path)
    with progress.stage("Reading the bundles"):
        sites = comparable(sorted(read_bundles(bundles), key=lambda bundle: bundle.site))
    with threadpool_limits(1):
        tables = pool_bundles(sites, method, progress)
    with progress.stage("Writing the results"):
        _write(folder, tables, sites[0].protocol_hash)
    with progress.stage("Writing the report"):
        return write_report(folder.path)


def pool_bundles(bundles: Sequence[Bundle], method: Method, progress: Progress) -> list[Tables]:
    """The pooled tables, and then each site's."""
    if any(bundle.site.strip().casefold() == POOLED for bundle in bundles):
        raise InputError(f"A site is named {POOLED!r}, as the pool is. Export it by another name.")
    predicted = pooled_predictions(bundles, method)
    if all(bundle.tables["estimate"].empty for bundle in bundles):
        return [predicted, *(bundle.tables for bundle in bundles)]
    members, settings = tuple(map(Member, bundles)), _calibration_settings(bundles[0])
    every = pd.concat([bundle.tables["estimate"][ASKED] for bundle in bundles], ignore_index=True)
    every["cluster"] = every.groupby(KEY).cluster.transform("first")  # an older bundle has none
    asked = every[~every.believed_effect.eq(True)].drop_duplicates(KEY)
    if not asked.true_rr.isna().any():
        raise InputError("The bundles hold controls alone. `combine` pools a study's questions.")
    comparisons, tables = asked.groupby(["analysis", "control_set"], sort=False), TableBuilder()
    with progress.stage("Pooling", len(comparisons)) as advance:
        for (analysis, control_set), rows in comparisons:
            comparison = PooledComparison(rows, members, method, settings)
            comparison.add_to(tables, analysis=analysis, control_set=control_set)
            advance(1)
    pooled = tables.build()
    analyses = json.loads(bundles[0].tables["study"].protocol[0])["analyses"]
    pooled["estimate"] = with_q_values(pooled["estimate"], analyses)
    return [pooled | predicted, *(member.shown() for member in members)]


def _calibration_settings(bundle: Bundle) -> tuple[calibration.Method, calibration.Form]:
    """The study's. An export of HADES names none."""
    given = json.loads(bundle.tables["study"].protocol[0]).get("calibration", {})
    if isinstance(given, dict):
        method, form = given.get("method", "integrated"), given.get("error_model", "sd")
        if method in get_args(calibration.Method) and form in get_args(calibration.Form):
            return method, form
    raise InputError(f"{bundle.site!r} calibrates in a way that is not known. Upgrade ohdsi-lite.")


def check_out_folder(out: Path) -> None:
    """Only the output of an earlier `combine` is ever replaced."""
    folder = OutputFolder(out)
    if folder.path.exists() and not folder.path.is_dir():
        raise InputError(f"--out {folder.path} is a file. Name a folder.")
    taken = folder.private.exists() or folder.report.exists()
    if folder.results.exists() and not folder.private.exists():
        with open_results(folder.path) as results:
            taken = results["pool_member"].empty and results["pooled_prediction"].empty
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
