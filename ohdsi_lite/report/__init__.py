"""Pages and plots, made from results alone."""

from pathlib import Path

from ohdsi_lite.store.folder import OutputFolder
from ohdsi_lite.store.results import open_results


def write_report(folder: Path) -> Path:
    """Write the report of the study, benchmark or network in a folder, and give its path."""
    # Commands that draw nothing should not wait for matplotlib.
    from ohdsi_lite.prediction.results import LABELS
    from ohdsi_lite.report.benchmark.view import BenchmarkView
    from ohdsi_lite.report.lookup import Lookup
    from ohdsi_lite.report.network.view import NetworkView
    from ohdsi_lite.report.page import write_page
    from ohdsi_lite.report.prediction.in_study import POOLED_HEADERS, pooled_predictions
    from ohdsi_lite.report.study import StudyView

    with open_results(folder) as results:
        rows, path = Lookup(results), OutputFolder(folder).report
        if predictions := pooled_predictions(rows):
            return write_page(
                path,
                "prediction/network.html",
                predictions=predictions,
                network=NetworkView(rows) if len(rows("pool_member")) else None,
                sites=list(rows("study").itertuples()),
                headers=POOLED_HEADERS,
                labels=LABELS,
            )
        if len(rows("pool_member")):
            return write_page(path, "network/network.html", network=NetworkView(rows))
        if len(rows("benchmark_pair")):
            return write_page(path, "benchmark.html", benchmark=BenchmarkView(rows))
        return write_page(path, "study.html", study=StudyView(rows))
