"""Pages and plots, made from results alone."""

from pathlib import Path

from ohdsi_lite.store.folder import OutputFolder
from ohdsi_lite.store.results import open_results


def write_report(folder: Path) -> Path:
    """Write the study report from the results in an output folder, and give its path."""
    # Commands that draw nothing should not wait for matplotlib.
    from ohdsi_lite.report.lookup import Lookup
    from ohdsi_lite.report.page import write_page
    from ohdsi_lite.report.study import StudyView

    with open_results(folder) as results:
        study = StudyView(Lookup(results))
        return write_page(OutputFolder(folder).report, "study.html", study=study)
