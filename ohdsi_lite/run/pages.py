"""The report of any result, as a page and as figures."""

from os import PathLike
from pathlib import Path

from ohdsi_lite.report.blocks import Reported
from ohdsi_lite.report.page import Page
from ohdsi_lite.run.folder_page import folder_page


def page_of(result: Reported | str | PathLike[str]) -> Page:
    """A path is the output folder of a study, a benchmark or a network."""
    return result._page() if isinstance(result, Reported) else folder_page(Path(result))
