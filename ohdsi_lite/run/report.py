"""Pages and plots, made from results alone."""

from pathlib import Path

from ohdsi_lite.store.folder import OutputFolder


def last_report(folder: Path) -> str:
    """For `write_report`, to spare it drawing. New results remove the page, so read it first."""
    try:
        return OutputFolder(folder).report.read_text("utf-8", "replace")
    except OSError:
        return ""


def write_report(folder: Path, earlier_page: str = "", *, in_full: bool = False) -> Path:
    """Write the report of the study, benchmark or network in a folder, and give its path.

    That of many comparisons is an overview, unless it is asked for `in_full`.
    """
    # Commands that draw nothing should not wait for matplotlib.
    from ohdsi_lite.run.folder_page import folder_page, overview_page

    page = (None if in_full else overview_page(folder)) or folder_page(folder, in_full=in_full)
    return page.write(OutputFolder(folder).report, earlier_page)


def write_comparison_report(folder: Path, number: int) -> Path:
    """Write the whole report of one comparison of a study, by its number in the overview."""
    from ohdsi_lite.run.folder_page import comparison_page

    return comparison_page(folder, number).write(OutputFolder(folder).comparison_report(number))
