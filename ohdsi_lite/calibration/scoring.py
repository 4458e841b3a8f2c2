"""Scoring rows of the estimate table against their true effects."""

from dataclasses import asdict, replace

import numpy as np
import pandas as pd

from ohdsi_lite.core import Flags, Floats
from ohdsi_lite.stats.calibration.checks import share_below
from ohdsi_lite.stats.calibration.controls import numbers
from ohdsi_lite.stats.metrics import method_metrics, wald_p
from ohdsi_lite.store.tables import Record

ALPHAS = np.append(0.01, np.arange(1, 20) / 20)
MAX_SIZES = 12  # more true sizes than this are achieved ones, and no way to group controls


def metric_rows(controls: pd.DataFrame) -> list[Record]:
    """For all controls and each true size, before and after calibration, with and without those
    that have no estimate."""
    true_rr = controls.true_rr.to_numpy()
    sizes = _by_size(true_rr)
    rows = []
    for prefix in ("", "cal_"):
        log_rr, se, p = (numbers(controls[prefix + name]) for name in ("log_rr", "se_log_rr", "p"))
        with np.errstate(divide="ignore"):
            lower, upper = (
                np.log(numbers(controls[f"{prefix}ci_95_{end}"])) for end in ("lb", "ub")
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
                if size > 1:  # one size has an AUC only against the negative controls
                    both = of_size | (true_rr == 1)
                    ranked = method_metrics(
                        log_rr[both], se[both], np.log(true_rr[both]), estimable_only=estimable_only
                    )
                    metrics = replace(metrics, auc=ranked.auc)
                rows.append(keys | asdict(metrics))
    return rows


def level_rows(controls: pd.DataFrame, cal_p_at_truth: Floats) -> list[Record]:
    """How often tests reject and intervals cover, at every level."""
    true_rr, log_rr, se = (numbers(controls[name]) for name in ("true_rr", "log_rr", "se_log_rr"))
    stages = {
        False: (numbers(controls.p), wald_p(log_rr - np.log(true_rr), se)),
        True: (numbers(controls.cal_p), cal_p_at_truth),
    }
    rows: list[Record] = []
    for calibrated, (p, at_truth) in stages.items():
        for size, of_size in _by_size(true_rr):
            if (known := of_size & ~np.isnan(at_truth)).any():
                keys = {"true_rr": size, "calibrated": calibrated, "n": int(known.sum())}
                shares = (share_below(values[known], ALPHAS).tolist() for values in (p, at_truth))
                rows += [
                    keys | {"alpha": alpha, "significant": significant, "coverage": 1 - missed}
                    for alpha, significant, missed in zip(ALPHAS.tolist(), *shares, strict=True)
                ]
    return rows


def _by_size(true_rr: Floats) -> list[tuple[float, Flags]]:
    sizes = np.unique(true_rr)
    sizes = sizes if len(sizes) <= MAX_SIZES else sizes[sizes == 1]
    return [(np.nan, true_rr > 0), *((size, true_rr == size) for size in sizes)]
