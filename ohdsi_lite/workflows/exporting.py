"""Writing a site's results for others to see."""

from os import PathLike
from pathlib import Path

from ohdsi_lite import zips
from ohdsi_lite.errors import InputError
from ohdsi_lite.release import bundles
from ohdsi_lite.release.allowed import ALLOWED
from ohdsi_lite.release.masking import masked
from ohdsi_lite.store.results import open_results
from ohdsi_lite.workflows.reviewing import run_state


def export_bundle(
    out: str | PathLike[str], site_name: str, file: str | PathLike[str], *, min_cell_count: int = 5
) -> Path:
    """Write the bundle of the run in the folder `out`, and give its path."""
    if run_state(Path(out)).state != "finished":
        raise InputError(f"The last run in {out} did not finish. Run the study again first.")
    with open_results(Path(out)) as results:
        tables = masked({n: results[n].assign(site=site_name) for n in ALLOWED}, min_cell_count)
    members = zips.with_manifest(
        bundles.bundle_members(tables),
        bundles.FORMAT,
        bundles.FORMAT_VERSION,
        site=site_name,
        protocol_hash=tables["study"].protocol_hash[0],
        min_cell_count=min_cell_count,
    )
    zips.write_zip(Path(file), members)
    return Path(file)
