"""The page that tells an output folder's results."""

from collections.abc import Collection
from pathlib import Path

from ohdsi_lite.errors import InputError
from ohdsi_lite.incidence.view import IncidenceView
from ohdsi_lite.methods_benchmark.view import BenchmarkView
from ohdsi_lite.network.view import NetworkView
from ohdsi_lite.prediction.on_cdm.view import POOLED_HEADERS, pooled_predictions
from ohdsi_lite.prediction.stats.performance import LABELS
from ohdsi_lite.report.labels import labelled
from ohdsi_lite.report.lookup import Lookup
from ohdsi_lite.report.page import Page
from ohdsi_lite.results.schema import metadata
from ohdsi_lite.results.store import Results, open_results
from ohdsi_lite.run.view.across import Grid
from ohdsi_lite.run.view.comparisons import comparisons, needs_overview, tally
from ohdsi_lite.run.view.study import StudyView

# An overview reads none of these, and a comparison's report only its own rows.
_DETAILS = {name for name, table in metadata.tables.items() if "exposure_id" in table.columns} - {
    "estimate",
    "diagnostic",
    "interaction",
    "recomputed",
    "imputed_control",
    "positive_control",
}


def overview_page(folder: Path) -> Page | None:
    """Of a study with many comparisons; None for anything else."""
    with open_results(folder) as results:
        if not (_is_study(results) and needs_overview(results["estimate"])):
            return None
        study = StudyView(_rows(results, ()))
    return Page(
        "overview.html", study=study, tally=tally(study.findings), grid=Grid(study.findings)
    )


def comparison_page(folder: Path, number: int) -> Page:
    with open_results(folder) as results:
        every = comparisons(labelled(results)("estimate")) if _is_study(results) else []
        if not every:
            raise InputError(f"{folder} holds no questions of one site's study. Omit --comparison.")
        if not 1 <= number <= len(every):
            raise InputError(
                f"There is no comparison {number}. Give a number from 1 to {len(every)}."
            )
        rows = _rows(results, every[number - 1].exposure_ids)
    return Page("study.html", study=StudyView(rows, only=every[number - 1]))


def _is_study(results: Results) -> bool:
    own = results["study"].fingerprint.notna().all()
    return own and not (len(results["pool_member"]) or len(results["benchmark_pair"]))


def _rows(results: Results, exposure_ids: Collection[str] | None = None) -> Lookup:
    return labelled(
        {
            name: results.of_exposures(name, exposure_ids)
            if name in _DETAILS and exposure_ids is not None
            else results[name]
            for name in metadata.tables.keys() - {"likelihood_profile"}
        }
    )


def folder_page(folder: Path, *, in_full: bool = False) -> Page:
    """All of a study, a benchmark or a network. It keeps no file open."""
    with open_results(folder) as results:
        rows = _rows(results)
    network = NetworkView(rows) if len(rows("pool_member")) else None
    # A site's own results have their data's fingerprint, and a network's have none.
    incidence = IncidenceView.of(rows) if rows("study").fingerprint.isna().all() else None
    if predictions := pooled_predictions(rows):
        return Page(
            "prediction/network.html",
            predictions=predictions,
            network=network,
            incidence=incidence,
            sites=list(rows("study").itertuples()),
            headers=POOLED_HEADERS,
            labels=LABELS,
        )
    if network:
        return Page("network/network.html", network=network, incidence=incidence)
    if incidence:
        sites = list(rows("study").itertuples())
        return Page("network/incidence.html", incidence=incidence, sites=sites)
    if len(rows("benchmark_pair")):
        return Page("benchmark.html", benchmark=BenchmarkView(rows))
    return Page("study.html", study=StudyView(rows), in_full=in_full)
