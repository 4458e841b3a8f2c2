"""Writing a site's results for others to see."""

import tempfile
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Literal

import pandas as pd

from ohdsi_lite import zips
from ohdsi_lite.errors import InputError
from ohdsi_lite.release import bundles, hades_reading, hades_tables
from ohdsi_lite.release.allowed import ALLOWED
from ohdsi_lite.release.hades_writing import hades_tables as in_hades_model
from ohdsi_lite.release.masking import masked
from ohdsi_lite.release.predictions import PREDICTION_TABLES, masked_predictions
from ohdsi_lite.release.typed_csv import as_results, result_types, to_csv
from ohdsi_lite.store import database, private
from ohdsi_lite.store.folder import OutputFolder
from ohdsi_lite.store.results import open_results
from ohdsi_lite.store.tables import Tables
from ohdsi_lite.study.site import MAX_MIN_CELL_COUNT
from ohdsi_lite.writing import write_whole

DEFAULT_MIN_CELL_COUNT = 5
MAX_NAME = 200
STEWARD_PAGE = "steward.html"
MASKED_REPORT = "report-masked.html"


def export_bundle(
    out: str | PathLike[str],
    site_name: str,
    file: str | PathLike[str],
    *,
    min_cell_count: int | None = None,
    layout: Literal["bundle", "hades"] = "bundle",
) -> Path:
    """Write the bundle of the run in the folder `out`, and the steward's page beside it."""
    site, path = site_name.strip(), Path(file)
    if not (0 < len(site) <= MAX_NAME and site.isprintable()):
        raise InputError(f"--site-name must be one line of 1 to {MAX_NAME} characters.")
    results, minimum = _shareable(Path(out), min_cell_count)
    shared = masked(results, minimum) | masked_predictions(results, minimum)
    tables = {name: rows.assign(site=site) for name, rows in shared.items()}
    if layout == "hades":
        kind, version = hades_reading.FORMAT, hades_reading.FORMAT_VERSION
        written, types = in_hades_model(tables, minimum), hades_tables.TABLES
        discloses = hades_tables.DISCLOSES
    else:
        kind, version = bundles.FORMAT, bundles.FORMAT_VERSION
        written, types = tables, {name: result_types(name) for name in tables}
        discloses = {
            name: allowed.discloses for name, allowed in (ALLOWED | PREDICTION_TABLES).items()
        }
    members = {f"{name}.csv": to_csv(rows, types[name]) for name, rows in written.items()}
    members[STEWARD_PAGE] = _steward_page(tables, written, discloses, minimum)
    facts = {"site": site, "protocol_hash": tables["study"].protocol_hash[0]}
    zips.write_zip(
        path, zips.with_manifest(members, kind, version, **facts, min_cell_count=minimum)
    )
    # Should writing fail, the page of an earlier bundle must not pass for this one's.
    steward_page_of(path).unlink(missing_ok=True)
    write_whole(steward_page_of(path), members[STEWARD_PAGE])
    return path


def steward_page_of(bundle: Path) -> Path:
    return bundle.with_suffix(f".{STEWARD_PAGE}")


def write_masked_report(out: str | PathLike[str], *, min_cell_count: int | None = None) -> Path:
    """The site's report, from no more than its bundle would hold."""
    from ohdsi_lite.report.sharing import write_masked_page

    results, minimum = _shareable(Path(out), min_cell_count)
    if results["estimate"].verdict.isna().all() and results["prediction"].empty:
        raise InputError(f"{out} holds a benchmark, and --masked is for a study's report.")
    tables = masked(results, minimum) | masked_predictions(results, minimum)
    return write_masked_page(Path(out) / MASKED_REPORT, as_results(tables), minimum)


def _shareable(out: Path, asked_minimum: int | None) -> tuple[Tables, int]:
    """The tables that may leave, not yet masked, and the minimum cell count."""
    folder = OutputFolder(out)
    if not folder.private.is_file():
        raise InputError(f"{out} holds no study. Name the folder that `ohdsi-lite run` wrote.")
    # The private store's lock keeps a run from replacing the results meanwhile.
    with database.open_store(folder.private, "private", read_only=True) as connection:
        run = private.PrivateStore(connection).latest_run()
        if run is None or not run.finished:
            raise InputError(f"The last run in {out} did not finish. Run the study again first.")
        for_pooling = database.read(connection, private.pool_profile)
        with open_results(out) as results:
            tables = {name: results[name] for name in ALLOWED | PREDICTION_TABLES}
    if len(for_pooling):
        labelled = for_pooling.assign(site=run.site, protocol_hash=run.protocol_hash)
        profiles = [tables["likelihood_profile"], labelled]
        tables["likelihood_profile"] = pd.concat(profiles, ignore_index=True)
    return tables, _minimum(asked_minimum, run.min_cell_count)


def _minimum(asked: int | None, of_site: int | None) -> int:
    if asked is None:
        return of_site or DEFAULT_MIN_CELL_COUNT
    if not 1 <= asked <= MAX_MIN_CELL_COUNT:
        raise InputError(f"--min-cell-count must be from 1 to {MAX_MIN_CELL_COUNT:,}, not {asked}.")
    if of_site and asked < of_site:
        raise InputError(
            f"--min-cell-count {asked} is under the site file's {of_site}. Leave it out, or change "
            "the site file and run the study again."
        )
    return asked


def _steward_page(
    tables: Tables, written: Tables, discloses: Mapping[str, str], minimum: int
) -> bytes:
    from ohdsi_lite.report.sharing import write_steward_page

    with tempfile.TemporaryDirectory(prefix="ohdsi-lite-") as folder:
        page = write_steward_page(Path(folder, STEWARD_PAGE), tables, written, discloses, minimum)
        return page.read_bytes()
