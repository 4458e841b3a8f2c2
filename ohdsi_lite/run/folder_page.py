"""The page that tells an output folder's results."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import pandas as pd

from ohdsi_lite.errors import InputError
from ohdsi_lite.incidence.view import IncidenceView
from ohdsi_lite.methods_benchmark.view import BenchmarkView
from ohdsi_lite.network.view import NetworkView, calibration_forest
from ohdsi_lite.prediction.on_cdm.view import POOLED_HEADERS, pooled_predictions
from ohdsi_lite.prediction.stats.performance import LABELS
from ohdsi_lite.report.labels import labelled
from ohdsi_lite.report.lookup import Lookup
from ohdsi_lite.report.page import Page
from ohdsi_lite.results.schema import POOLED, metadata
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
    "pool_member",
    "pool_diagnostic",
    "pooled_estimate",
}


def overview_page(folder: Path) -> Page | None:
    """Of a study or a network with many comparisons; None for anything else."""
    with open_results(folder) as results:
        if not needs_overview(_asked(results, results["estimate"])):
            return None
        rows = _rows(results, ())
    if len(rows("pool_member")):
        network = NetworkView(rows)
        across = {"tally": tally(network.questions), "grid": Grid(network.questions)}
        return _network_page(rows, network, "network/overview.html", **across)
    study = StudyView(rows)
    return Page(
        "overview.html", study=study, tally=tally(study.findings), grid=Grid(study.findings)
    )


def comparison_page(folder: Path, number: int) -> Page:
    with open_results(folder) as results:
        every = comparisons(_asked(results, labelled(results)("estimate")))
        if not every:
            raise InputError(f"{folder} holds no questions of a study. Omit --comparison.")
        if not 1 <= number <= len(every):
            raise InputError(
                f"There is no comparison {number}. Give a number from 1 to {len(every)}."
            )
        rows = _rows(results, every[number - 1].exposure_ids)
    if len(rows("pool_member")):
        return _network_page(rows, NetworkView(rows, only=every[number - 1]))
    return Page("study.html", study=StudyView(rows, only=every[number - 1]))


def _asked(results: Results, estimates: pd.DataFrame) -> pd.DataFrame:
    """A study's own estimates, or a network's pooled ones. A benchmark asks no question."""
    if len(results["pool_member"]):
        return estimates[estimates.site == POOLED]
    own = results["study"].fingerprint.notna().all()
    return estimates if own and not len(results["benchmark_pair"]) else estimates[:0]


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
    if len(rows("pool_member")):
        return _network_page(rows, NetworkView(rows))
    # A site's own results have their data's fingerprint, and a network's have none.
    if rows("study").fingerprint.isna().all():
        return _network_page(rows, None, "network/incidence.html")
    if len(rows("benchmark_pair")):
        return Page("benchmark.html", benchmark=BenchmarkView(rows))
    return Page("study.html", study=StudyView(rows), in_full=in_full)


def _network_page(
    rows: Lookup, network: NetworkView | None, template: str = "network/network.html", **values: Any
) -> Page:
    """Any risk models come ahead of what `template` has."""
    sites = list(rows("study").itertuples())
    values |= {"network": network, "incidence": IncidenceView.of(rows), "sites": sites}
    if not (predictions := pooled_predictions(rows)):
        return Page(template, **values)
    return Page(
        "prediction/network.html",
        frame=template if network else "page.html",
        predictions=predictions,
        forests={each.about.prediction: calibration_forest(each) for each in predictions},
        headers=POOLED_HEADERS,
        labels=LABELS,
        **values,
    )
