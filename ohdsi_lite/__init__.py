"""Is this method valid for this question? Self-validating studies on an OMOP CDM."""

from importlib import import_module
from typing import TYPE_CHECKING

from ohdsi_lite.errors import InputError
from ohdsi_lite.io.progress import Progress
from ohdsi_lite.version import __version__

__all__ = [
    "CalibratedTable",
    "CheckedStudy",
    "Development",
    "InputError",
    "MetaAnalysis",
    "Progress",
    "RiskModel",
    "StudyResults",
    "Thresholds",
    "Transport",
    "Validation",
    "__version__",
    "calibrate",
    "check_study",
    "combine",
    "develop",
    "export_bundle",
    "meta",
    "open_results",
    "pack_study",
    "read_results",
    "read_summary",
    "run_benchmark",
    "run_study",
    "search_concepts",
    "simulate",
    "simulate_benchmark",
    "summarise_target",
    "thresholds",
    "transport",
    "unblind",
    "validate",
    "write_summary",
]

# Loaded on first use: the numerical libraries take seconds to import, and `--help` needs none.
_HOMES = {
    "run.api": [
        "CheckedStudy",
        "check_study",
        "combine",
        "open_results",
        "run_benchmark",
        "run_study",
        "unblind",
    ],
    "run.study_results": ["StudyResults"],
    "prediction.develop.develop": ["Development", "develop"],
    "prediction.thresholds.result": ["Thresholds"],
    "prediction.thresholds.thresholds": ["thresholds"],
    "prediction.transport.result": ["Transport"],
    "prediction.transport.transport": ["transport"],
    "prediction.validate.result": ["Validation"],
    "prediction.validate.validate": ["validate"],
    "calibration.table": ["CalibratedTable", "calibrate"],
    "network.meta": ["MetaAnalysis", "meta"],
    "prediction.model": ["RiskModel"],
    "prediction.transport.summary": ["read_summary", "summarise_target", "write_summary"],
    "simulation": ["simulate", "simulate_benchmark"],
    "network.export.writing": ["export_bundle"],
    "network.packing": ["pack_study"],
    "run.folder": ["read_results"],
    "run.sources": ["search_concepts"],
}

if TYPE_CHECKING:
    from ohdsi_lite.calibration.table import CalibratedTable, calibrate
    from ohdsi_lite.network.export.writing import export_bundle
    from ohdsi_lite.network.meta import MetaAnalysis, meta
    from ohdsi_lite.network.packing import pack_study
    from ohdsi_lite.prediction.develop.develop import Development, develop
    from ohdsi_lite.prediction.model import RiskModel
    from ohdsi_lite.prediction.thresholds.result import Thresholds
    from ohdsi_lite.prediction.thresholds.thresholds import thresholds
    from ohdsi_lite.prediction.transport.result import Transport
    from ohdsi_lite.prediction.transport.summary import (
        read_summary,
        summarise_target,
        write_summary,
    )
    from ohdsi_lite.prediction.transport.transport import transport
    from ohdsi_lite.prediction.validate.result import Validation
    from ohdsi_lite.prediction.validate.validate import validate
    from ohdsi_lite.run.api import (
        CheckedStudy,
        check_study,
        combine,
        open_results,
        run_benchmark,
        run_study,
        unblind,
    )
    from ohdsi_lite.run.folder import read_results
    from ohdsi_lite.run.sources import search_concepts
    from ohdsi_lite.run.study_results import StudyResults
    from ohdsi_lite.simulation import simulate, simulate_benchmark
else:

    def __getattr__(name: str) -> object:
        for module, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
