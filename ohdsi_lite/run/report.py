"""Pages and plots, made from results alone."""

from pathlib import Path

from ohdsi_lite.store.folder import OutputFolder


def last_report(folder: Path) -> str:
    """For `write_report`, to spare it drawing. New results remove the page, so read it first."""
    try:
        return OutputFolder(folder).report.read_text("utf-8", "replace")
    except OSError:
        return ""


def write_report(folder: Path, earlier_page: str = "") -> Path:
    """Write the report of the study, benchmark or network in a folder, and give its path."""
    # Commands that draw nothing should not wait for matplotlib.
    from ohdsi_lite.run.folder_page import folder_page

    return folder_page(folder).write(OutputFolder(folder).report, earlier_page)
