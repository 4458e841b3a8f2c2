"""Writing a site's results for others to see."""

import json
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

import pandas as pd
from threadpoolctl import threadpool_limits

from ohdsi_lite.calibration.interaction import interactions
from ohdsi_lite.errors import InputError
from ohdsi_lite.io import zips
from ohdsi_lite.io.digest import short_digest
from ohdsi_lite.io.writing import write_whole
from ohdsi_lite.network import bundles
from ohdsi_lite.network.export import hades, strategus
from ohdsi_lite.network.export.absolute import masked_absolute_effects
from ohdsi_lite.network.export.descriptive import masked_descriptions
from ohdsi_lite.network.export.estimates import released
from ohdsi_lite.network.export.evidence import masked_evidence
from ohdsi_lite.network.export.masking import masked, of_everyone
from ohdsi_lite.network.export.noise import SECRET, Noise, site_secret
from ohdsi_lite.network.export.policy import OF_SUBGROUPS
from ohdsi_lite.network.export.predictions import (
    coarse_protocol,
    masked_predictions,
)
from ohdsi_lite.network.hades import model
from ohdsi_lite.network.typed_csv import as_results, result_types, to_csv
from ohdsi_lite.results.store import open_results
from ohdsi_lite.run.sites import Site
from ohdsi_lite.store import database, private
from ohdsi_lite.store.folder import OutputFolder
from ohdsi_lite.store.tables import Tables
from ohdsi_lite.study.site import MAX_MIN_CELL_COUNT
from ohdsi_lite.surveillance.view import looks_remain

if TYPE_CHECKING:
    from ohdsi_lite.report.page import Page

DEFAULT_MIN_CELL_COUNT = 5
MAX_NAME = 200
STEWARD_PAGE = "steward.html"
# Released figures are worked out from these, which stay at the site.
_ONLY_READ = ("arm_size", "prediction_decisions")


class Shareable(NamedTuple):
    tables: Tables
    minimum: int
    exact: bool  # the site file allows exact profiles
    source: str  # the same for every run of one protocol on the same data


def export_bundle(
    out: str | PathLike[str],
    site_name: str,
    file: str | PathLike[str],
    *,
    min_cell_count: int | None = None,
    layout: Literal["bundle", "hades", "strategus"] = "bundle",
) -> Path:
    """Write a site's masked results for `combine`, and beside them a page for the data steward.

    Args:
        out: The output folder of a finished run, or the results that it gave.
        site_name: This site's name in the network.
        file: The zip to write.
        min_cell_count: Smaller counts are protected. By default it is the site file's, or 5.
        layout: "strategus" writes a Strategus results folder, and "hades" its cm_ tables alone.

    Returns:
        The path of the bundle, which is the one file to share.

    Example:
        >>> export_bundle("results", "North", "north.zip")
    """
    site, path = site_name.strip(), Path(file)
    if not (0 < len(site) <= MAX_NAME and site.isprintable()):
        raise InputError(f"--site-name must be one line of 1 to {MAX_NAME} characters.")
    shared = _shareable(Path(out), min_cell_count)
    minimum = shared.minimum
    tables = {name: rows.assign(site=site) for name, rows in shared.tables.items()}
    if layout != "bundle":  # those have no place for a subgroup
        tables = of_everyone(tables)
    if layout == "hades":
        kind, version = model.FORMAT, model.FORMAT_VERSION
        written, discloses = hades.hades_tables(tables, minimum), hades.DISCLOSES
        members = {f"{n}.csv": to_csv(rows, model.types_of(n)) for n, rows in written.items()}
    elif layout == "strategus":
        kind, version = model.STRATEGUS_FORMAT, model.FORMAT_VERSION
        written, shape = strategus.strategus_tables(tables, minimum)
        members, discloses = strategus.strategus_members(written, shape), strategus.DISCLOSES
        discloses = discloses | {n: "Nothing." for n, rows in written.items() if rows.empty}
    else:
        kind, version = bundles.FORMAT, bundles.FORMAT_VERSION
        written = tables
        members = {f"{n}.csv": to_csv(rows, result_types(n)) for n, rows in tables.items()}
        discloses = {name: allowed.discloses for name, allowed in bundles.POLICIES.items()}
    members[STEWARD_PAGE] = _steward_page(tables, written, discloses, shared)
    facts = {
        "site": site,
        "protocol_hash": tables["study"].protocol_hash[0],
        "source": shared.source,
        "min_cell_count": minimum,
        "exact_profiles": shared.exact,
    }
    zips.write_zip(path, zips.with_manifest(members, kind, version, **facts))
    # Should writing fail, the page of an earlier bundle must not pass for this one's.
    steward_page_of(path).unlink(missing_ok=True)
    write_whole(steward_page_of(path), members[STEWARD_PAGE], shared=True)
    return path


def steward_page_of(bundle: Path) -> Path:
    return bundle.with_suffix(f".{STEWARD_PAGE}")


def write_masked_report(
    out: str | PathLike[str], *, min_cell_count: int | None = None, in_full: bool = False
) -> Path:
    folder = OutputFolder(Path(out))
    page = masked_report(folder.path, min_cell_count, in_full=in_full)
    return page.write(folder.masked_report, shared=True)


def masked_report(out: Path, min_cell_count: int | None, *, in_full: bool = True) -> "Page":
    """The site's report, from no more than its bundle would hold."""
    from ohdsi_lite.network.export.steward import masked_page

    shared = _shareable(out, min_cell_count)
    described = shared.tables.keys() & {"prediction", "incidence"}
    if shared.tables["estimate"].verdict.isna().all() and not described:
        raise InputError(f"{out} holds a benchmark, and --masked is for a study's report.")
    about = shared.tables["study"].iloc[0]
    tests = interactions(shared.tables["estimate"], json.loads(about.protocol))
    tables = shared.tables | {name: rows.assign(site=about.site) for name, rows in tests.items()}
    return masked_page(as_results(tables), shared.minimum, exact=shared.exact, in_full=in_full)


def _shareable(out: Path, asked_minimum: int | None) -> Shareable:
    folder = OutputFolder(out)
    if not folder.private.is_file():
        raise InputError(f"{out} holds no study. Name the folder that `ohdsi-lite run` wrote.")
    # The private store's lock keeps a run from replacing the results meanwhile.
    with database.open_store(folder.private, "private", read_only=True) as connection:
        run = private.PrivateStore(connection).latest_run()
        if run is None or not run.finished:
            raise InputError(f"The last run in {out} did not finish. Run the study again first.")
        for_pooling, pool_counts, entries, cohorts = (
            database.read(connection, private.STUDY_TABLES[name])
            for name in ("pool_profile", "pool_count", "cohort", "cohort_definition")
        )
        with open_results(out) as results:
            if looks_remain(run.study, results["look"]):
                raise InputError(
                    f"The surveillance in {out} has looks to come. Successive exports would differ "
                    "by a few people's events, so nothing leaves the site until the last look."
                )
            tables = {name: results[name] for name in (*bundles.POLICIES, *_ONLY_READ)}
        tables = of_everyone(tables, but=OF_SUBGROUPS)
    if len(for_pooling):
        labelled = for_pooling.assign(site=run.site, protocol_hash=run.protocol_hash)
        profiles = [tables["likelihood_profile"], labelled]
        tables["likelihood_profile"] = pd.concat(profiles, ignore_index=True)
    tables["study"] = tables["study"].assign(protocol=tables["study"].protocol.map(coarse_protocol))
    minimum = _minimum(asked_minimum, run.min_cell_count)
    site = Site.from_connection(run.site, run.source, 1, run.reach)
    noise = None
    if not site.exact_profiles:
        names = cohorts.set_index("cohort_definition_id").cohort_definition_name
        entries = pd.DataFrame(
            {
                "cohort": entries.cohort_definition_id.map(names),
                "subject_id": entries.subject_id.to_numpy("int64"),
                "day": entries.cohort_start_date.to_numpy("datetime64[D]").astype("int64"),
            }
        )
        secret = site_secret(folder.private.with_name(SECRET), site.secret_file)
        noise = Noise(secret, entries)
        with threadpool_limits(1):
            tables = released(tables, pool_counts, noise, minimum)
    described = masked_predictions(tables, minimum) | masked_descriptions(tables, noise, minimum)
    described |= masked_absolute_effects(tables, noise, minimum)
    shared = masked(tables, minimum)
    _keep_to_one_refresh(folder, run)
    return Shareable(
        shared | described | masked_evidence(tables, shared, minimum),
        minimum,
        site.exact_profiles,
        short_digest(run.protocol_hash, run.fingerprint),
    )


def _keep_to_one_refresh(folder: OutputFolder, run: private.RunRecord) -> None:
    """A surveillance stays unblinded as its data grow, also after its last look."""
    if "surveillance" not in json.loads(run.study):
        return
    record = folder.private.with_name(f"released-{short_digest(run.protocol_hash)}")
    if not record.exists():
        write_whole(record, run.fingerprint.encode())
    elif record.read_bytes() != run.fingerprint.encode():
        raise InputError(
            f"The surveillance in {folder.path} has been exported or masked already, from other "
            "data. The two would differ by a few people's events. Share the earlier files, or run "
            "the study on those data again."
        )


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
    tables: Tables, written: Tables, discloses: Mapping[str, str], shared: Shareable
) -> bytes:
    from ohdsi_lite.network.export.steward import steward_page

    page = steward_page(tables, written, discloses, shared.minimum, exact=shared.exact)
    return page.html().encode()
