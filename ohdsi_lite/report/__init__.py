"""Pages and plots, made from results alone."""

from pathlib import Path

from ohdsi_lite.store.folder import OutputFolder


def write_report(folder: Path) -> Path:
    """Write the report of the study, benchmark or network in a folder, and give its path."""
    # Commands that draw nothing should not wait for matplotlib.
    from ohdsi_lite.report.folder import folder_page

    return folder_page(folder).write(OutputFolder(folder).report)
