"""The report of any result, as a page and as figures."""

from os import PathLike
from pathlib import Path

from ohdsi_lite.calibration.table import CalibratedTable
from ohdsi_lite.network.meta import MetaAnalysis
from ohdsi_lite.prediction.results import Development, Validation
from ohdsi_lite.prediction.thresholds.results import Thresholds
from ohdsi_lite.prediction.thresholds.view.view import thresholds_page
from ohdsi_lite.prediction.transport.stats.analysis import TransportAnalysis
from ohdsi_lite.prediction.transport.view.view import transport_page
from ohdsi_lite.prediction.validate.view.pages import development_page, validation_page
from ohdsi_lite.report.page import Page
from ohdsi_lite.run.folder_page import folder_page

Result = CalibratedTable | MetaAnalysis | Validation | Development | Thresholds | TransportAnalysis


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
        case TransportAnalysis():
            return transport_page(result)
    return folder_page(Path(result))
