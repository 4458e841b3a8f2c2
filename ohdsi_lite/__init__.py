"""Is this method valid for this question? Self-validating studies on an OMOP CDM."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ohdsi_lite.errors import InputError
from ohdsi_lite.version import __version__

if TYPE_CHECKING:
    from ohdsi_lite.prediction.model import RiskModel
    from ohdsi_lite.prediction.transport.summary_file import read_summary, write_summary
    from ohdsi_lite.simulation import simulate, simulate_benchmark
    from ohdsi_lite.stats.prediction.transport.summary import summarise_target
    from ohdsi_lite.workflows.developing import develop
    from ohdsi_lite.workflows.exporting import export_bundle
    from ohdsi_lite.workflows.network.combining import combine
    from ohdsi_lite.workflows.network.table_pooling import meta
    from ohdsi_lite.workflows.packing import pack_study
    from ohdsi_lite.workflows.reviewing import read_results
    from ohdsi_lite.workflows.study_run import run_benchmark, run_study, unblind
    from ohdsi_lite.workflows.table_calibration import calibrate
    from ohdsi_lite.workflows.thresholding import thresholds
    from ohdsi_lite.workflows.transporting import transport
    from ohdsi_lite.workflows.validating import validate

__all__ = [
    "InputError",
    "RiskModel",
    "__version__",
    "calibrate",
    "combine",
    "develop",
    "export_bundle",
    "meta",
    "pack_study",
    "read_results",
    "read_summary",
    "run_benchmark",
    "run_study",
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
    "RiskModel": "prediction.model",
    "calibrate": "workflows.table_calibration",
    "combine": "workflows.network.combining",
    "develop": "workflows.developing",
    "export_bundle": "workflows.exporting",
    "meta": "workflows.network.table_pooling",
    "pack_study": "workflows.packing",
    "read_results": "workflows.reviewing",
    "read_summary": "prediction.transport.summary_file",
    "run_benchmark": "workflows.study_run",
    "run_study": "workflows.study_run",
    "simulate": "simulation",
    "simulate_benchmark": "simulation",
    "summarise_target": "stats.prediction.transport.summary",
    "thresholds": "workflows.thresholding",
    "transport": "workflows.transporting",
    "unblind": "workflows.study_run",
    "validate": "workflows.validating",
    "write_summary": "prediction.transport.summary_file",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
