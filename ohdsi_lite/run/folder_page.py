"""The page that tells an output folder's results."""

from pathlib import Path

from ohdsi_lite.incidence.view import IncidenceView
from ohdsi_lite.methods_benchmark.view import BenchmarkView
from ohdsi_lite.network.view import NetworkView
from ohdsi_lite.prediction.on_cdm.view import POOLED_HEADERS, pooled_predictions
from ohdsi_lite.prediction.stats.performance import LABELS
from ohdsi_lite.report.labels import labelled
from ohdsi_lite.report.page import Page
from ohdsi_lite.results.schema import metadata
from ohdsi_lite.results.store import open_results
from ohdsi_lite.run.view.study import StudyView


def folder_page(folder: Path) -> Page:
    """Of a study, a benchmark or a network. It keeps no file open."""
    with open_results(folder) as results:
        shown = metadata.tables.keys() - {"likelihood_profile"}
        rows = labelled({name: results[name] for name in shown})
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
    return Page("study.html", study=StudyView(rows))
