"""The estimates of a HADES results folder, as one table to calibrate."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from ohdsi_lite.core import Status, Verdict
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.table import header_key
from ohdsi_lite.network.hades import reading
from ohdsi_lite.network.hades.folder import RESULTS, holds_results, read_folder
from ohdsi_lite.store.tables import TableBuilder

_IDS = ["analysis_id", "target_id", "comparator_id", "nesting_id", "outcome_id"]
_COLUMNS = [
    *("database_id", "analysis", "comparison", "target", "comparator", "nesting", "outcome"),
    *_IDS,
    *("status", "true_rr", "log_rr", "se_log_rr", "rr", "ci_95_lb", "ci_95_ub", "p"),
]
_APART = ["analysis", "comparison"]


@dataclass(frozen=True)
class HadesEstimates:
    rows: pd.DataFrame
    by: list[str]  # the columns that tell apart what shares no null
    unsound: pd.Series  # controls that fail a diagnostic
    blinded: pd.Series


def hades_estimates(path: Path) -> HadesEstimates | None:
    """Of a folder, a zip, or a table of results with its true effects beside it. Else None."""
    try:
        if path.stem in RESULTS and _lacks_true_effects(path):
            return _estimates(path.parent, path.stem)
        if path.is_dir() or _is_zip_of_results(path):
            return _estimates(path, "")
    except InputError as error:
        raise InputError(f"{path}: {fault}" for fault in error.faults) from None
    return None


def _is_zip_of_results(path: Path) -> bool:
    """The reader of tables says what is wrong with any other zip."""
    with suppress(InputError):
        return path.suffix.lower() == ".zip" and holds_results(path)
    return False


def _lacks_true_effects(path: Path) -> bool:
    try:
        with path.open(encoding="utf-8", errors="replace") as file:
            header = header_key(file.readline(10_000))
    except OSError:
        return False
    return path.suffix == ".csv" and not any(word in header for word in ("true", "effectsize"))


def _estimates(path: Path, only: str) -> HadesEstimates:
    folder, built = read_folder(path, describing=False, nested=not only), TableBuilder()
    names = reading.cohort_names([folder])
    for module in reading.modules_of(folder):
        if only.startswith(module.prefix) or not only:
            rows = reading.question_rows(folder, module, names)
            if f"{module.prefix}_diagnostics_summary" not in folder.tables:
                rows["verdict"] = Verdict.OPEN.value
            estimates = reading.estimate_rows(rows, module).assign(database_id=folder.database_id)
            estimates = estimates.rename(columns={"control_set": "comparison"})[_COLUMNS]
            built.add({"rows": estimates.assign(sound=reading.is_sound(rows, module))})
    if (rows := built.build().get("rows")) is None:
        raise InputError("It has no estimates.")
    rows = rows.astype(dict.fromkeys(_IDS, "Int64"))
    return HadesEstimates(
        rows[_COLUMNS],
        _APART if len(rows[_APART].drop_duplicates()) > 1 else [],
        rows.true_rr.notna() & ~rows.sound,
        rows.status == Status.BLINDED,
    )
