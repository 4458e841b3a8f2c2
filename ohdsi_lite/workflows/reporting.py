"""The report of any result, as a page and as figures."""

from os import PathLike
from pathlib import Path

from ohdsi_lite.prediction.results import Development, Validation
from ohdsi_lite.prediction.thresholds.results import Thresholds
from ohdsi_lite.report.folder import folder_page
from ohdsi_lite.report.page import Page
from ohdsi_lite.report.prediction.pages import development_page, validation_page
from ohdsi_lite.report.thresholds.view import thresholds_page
from ohdsi_lite.report.transport.view import transport_page
from ohdsi_lite.stats.prediction.transport.results import Transport
from ohdsi_lite.workflows.network.table_pooling import MetaAnalysis
from ohdsi_lite.workflows.table_calibration import CalibratedTable

Result = CalibratedTable | MetaAnalysis | Validation | Development | Thresholds | Transport


def page_of(result: Result | str | PathLike[str]) -> Page:
    """A path is the output folder of a study, a benchmark or a network."""
    match result:
        case CalibratedTable() | MetaAnalysis():
            return result.page()
        case Validation():
            return validation_page(result)
        case Development():
            return development_page(result)
        case Thresholds():
            return thresholds_page(result)
        case Transport():
            return transport_page(result)
    return folder_page(Path(result))
