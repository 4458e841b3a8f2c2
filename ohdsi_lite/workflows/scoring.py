"""The seven metrics of rows of the estimate table."""

from dataclasses import asdict

import numpy as np
import pandas as pd

from ohdsi_lite.core import Floats
from ohdsi_lite.stats.metrics import method_metrics
from ohdsi_lite.store.tables import Record


def metric_rows(controls: pd.DataFrame) -> list[Record]:
    """For all controls and each true size, before and after calibration, with and without those
    that have no estimate."""
    true_rr = controls.true_rr.to_numpy()
    sizes = [(np.nan, true_rr > 0), *((size, true_rr == size) for size in np.unique(true_rr))]
    rows = []
    for prefix in ("", "cal_"):
        log_rr, se, p = (_column(controls, prefix + name) for name in ("log_rr", "se_log_rr", "p"))
        with np.errstate(divide="ignore"):
            lower, upper = (
                np.log(_column(controls, f"{prefix}ci_95_{end}")) for end in ("lb", "ub")
            )
        if np.isnan(log_rr).all():
            continue
        for size, of_size in sizes:
            for estimable_only in (False, True):
                metrics = method_metrics(
                    log_rr[of_size],
                    se[of_size],
                    np.log(true_rr[of_size]),
                    log_lb=lower[of_size],
                    log_ub=upper[of_size],
                    p=p[of_size],
                    estimable_only=estimable_only,
                )
                keys = {
                    "true_rr": size,
                    "calibrated": bool(prefix),
                    "estimable_only": estimable_only,
                }
                rows.append(keys | asdict(metrics))
    return rows


def _column(controls: pd.DataFrame, name: str) -> Floats:
    return controls[name].to_numpy(np.float64)
