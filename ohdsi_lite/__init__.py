"""Is this method valid for this question? Self-validating studies on an OMOP CDM."""

import ast
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

# The one list of public names. Type checkers read it as it stands, and "as" marks each as public.
if TYPE_CHECKING:
    from ohdsi_lite.calibration.table import CalibratedTable as CalibratedTable
    from ohdsi_lite.calibration.table import calibrate as calibrate
    from ohdsi_lite.errors import InputError as InputError
    from ohdsi_lite.io.progress import Progress as Progress
    from ohdsi_lite.network.combine import combine as combine
    from ohdsi_lite.network.export.writing import export_bundle as export_bundle
    from ohdsi_lite.network.meta import MetaAnalysis as MetaAnalysis
    from ohdsi_lite.network.meta import meta as meta
    from ohdsi_lite.network.packing import pack_study as pack_study
    from ohdsi_lite.paper.manuscript import write_manuscript as write_manuscript
    from ohdsi_lite.paper.protocol import write_protocol as write_protocol
    from ohdsi_lite.prediction.develop.develop import Development as Development
    from ohdsi_lite.prediction.develop.develop import develop as develop
    from ohdsi_lite.prediction.model import RiskModel as RiskModel
    from ohdsi_lite.prediction.thresholds.result import Thresholds as Thresholds
    from ohdsi_lite.prediction.thresholds.thresholds import thresholds as thresholds
    from ohdsi_lite.prediction.transport.result import Transport as Transport
    from ohdsi_lite.prediction.transport.summary import read_summary as read_summary
    from ohdsi_lite.prediction.transport.summary import summarise_target as summarise_target
    from ohdsi_lite.prediction.transport.summary import write_summary as write_summary
    from ohdsi_lite.prediction.transport.transport import transport as transport
    from ohdsi_lite.prediction.validate.result import Validation as Validation
    from ohdsi_lite.prediction.validate.validate import validate as validate
    from ohdsi_lite.run.folder import read_results as read_results
    from ohdsi_lite.run.pipeline import run_benchmark as run_benchmark
    from ohdsi_lite.run.pipeline import run_study as run_study
    from ohdsi_lite.run.pipeline import unblind as unblind
    from ohdsi_lite.run.plain_words import CheckedStudy as CheckedStudy
    from ohdsi_lite.run.plain_words import check_study as check_study
    from ohdsi_lite.run.searching import search_concepts as search_concepts
    from ohdsi_lite.run.sources import load_cdm as load_cdm
    from ohdsi_lite.run.study_results import StudyResults as StudyResults
    from ohdsi_lite.run.study_results import open_results as open_results
    from ohdsi_lite.simulation import simulate as simulate
    from ohdsi_lite.simulation import simulate_benchmark as simulate_benchmark
    from ohdsi_lite.study.strategus.converting import (
        convert_specification as convert_specification,
    )
    from ohdsi_lite.surveillance.maxsprt import critical_value as critical_value
    from ohdsi_lite.surveillance.sequential import SequentialTest as SequentialTest
    from ohdsi_lite.surveillance.sequential import sequential as sequential
    from ohdsi_lite.version import __version__ as __version__
else:
    # Each is loaded on first use: the numerical libraries take seconds, and `--help` needs none.
    _HOMES = {
        name.name: line.module
        for line in ast.walk(ast.parse(Path(__file__).read_bytes()))
        if isinstance(line, ast.ImportFrom)
        for name in line.names
        if name.asname
    }
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return __all__
