"""The two-by-two table at each threshold, and the thresholds that are worth a look."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.special import betaincinv

from ohdsi_lite.core import Flags, Floats
from ohdsi_lite.prediction.stats.decisions import benefit
from ohdsi_lite.prediction.stats.interval import Interval

# Below this, the highest relative risk rests on a handful of people in the low group.
LEAST_SPECIFICITY = 0.1
Z_OF_RR = 1.96  # rounded as in RRPlot, whose tables then agree to the last digit
CELLS = ["true_positives", "false_positives", "false_negatives", "true_negatives"]


def thresholds_at_rates(score: Floats, event: Flags, rates: Sequence[float]) -> Floats:
    """A rate of a half or more is a specificity, and a lower one a false-negative rate."""
    return np.array([np.quantile(score[event == (rate < 0.5)], rate) for rate in rates])


def non_event_weight(event: Flags, prevalence: float) -> float:
    """How often each person without the event must count to give this prevalence."""
    return float((1 - prevalence) / prevalence * event.sum() / (~event).sum())


def accuracy(thresholds: Floats, cells: Floats, log_rr_variance: Floats) -> pd.DataFrame:
    """`cells` has a row for each of CELLS. What is undefined is NaN."""
    tp, fp, fn, tn = cells
    with np.errstate(divide="ignore", invalid="ignore"):
        sensitivity, specificity = tp / (tp + fn), tn / (tn + fp)
        ppv, risk_below = tp / (tp + fp), fn / (fn + tn)
        rr = np.where(fn > 0, ppv / risk_below, np.nan)
        factor = np.where(tp > 0, np.exp(Z_OF_RR * np.sqrt(log_rr_variance)), np.nan)
    return pd.DataFrame(
        {
            "threshold": thresholds,
            **dict(zip(CELLS, cells, strict=True)),
            "sensitivity": sensitivity,
            "specificity": specificity,
            "balanced_accuracy": (sensitivity + specificity) / 2,
            "ppv": ppv,
            "risk_below": risk_below,
            "rr": rr,
            "rr_lb": rr / factor,
            "rr_ub": rr * factor,
        }
    )


def crude_sweep(score: Floats, event: Flags, thresholds: Floats) -> pd.DataFrame:
    """An event at any time counts, and whoever is censored has none."""
    fn, tn = (np.searchsorted(np.sort(score[kind]), thresholds) * 1.0 for kind in (event, ~event))
    tp, fp = event.sum() - fn, (~event).sum() - tn
    with np.errstate(divide="ignore", invalid="ignore"):
        variance = 1 / tp - 1 / (tp + fp) + 1 / fn - 1 / (fn + tn)
    rows = accuracy(thresholds, np.array([tp, fp, fn, tn]), variance)
    return rows.assign(effective_cases=tp + fn, effective_controls=fp + tn)


def with_net_benefit(rows: pd.DataFrame, weight: float = 1.0) -> pd.DataFrame:
    """For thresholds that are risks. Each person without the event counts `weight` times.

    `net_benefit_per_row` is RRPlot's, which weights the false positives but not the total.
    """
    threshold = rows.threshold.where(rows.threshold < 1)
    cases = rows.true_positives + rows.false_negatives
    controls = rows.false_positives + rows.true_negatives
    gain = benefit(rows.true_positives, weight * rows.false_positives, threshold)
    return rows.assign(
        net_benefit=gain / (cases + weight * controls),
        treat_all=benefit(cases, weight * controls, threshold) / (cases + weight * controls),
        net_benefit_per_row=gain / (cases + controls),
    )


def with_exact_limits(rows: pd.DataFrame) -> pd.DataFrame:
    """Clopper and Pearson's. Under censoring, they are those of the effective number of people."""
    limits = {}
    for name, n in ("sensitivity", rows.effective_cases), ("specificity", rows.effective_controls):
        share = rows[name]
        hits, misses = share * n, (1 - share) * n
        limits[f"{name}_lb"] = np.where(share == 0, 0, betaincinv(hits, misses + 1, 0.025))
        limits[f"{name}_ub"] = np.where(share == 1, 1, betaincinv(hits + 1, misses, 0.975))
    return rows.assign(**limits)


def key_points(sweep: pd.DataFrame, targets: dict[str, float]) -> pd.DataFrame:
    """Rows of a rising sweep: those nearest to the targets, among them "at_high", and the extremes.

    A draw goes to the lower threshold.
    """
    eligible = (sweep.threshold <= targets["at_high"]) & (sweep.specificity > LEAST_SPECIFICITY)
    merits = {name: -(sweep.threshold - target).abs() for name, target in targets.items()} | {
        "max_balanced_accuracy": sweep.balanced_accuracy.round(12),
        "max_rr": sweep.rr.where(eligible).round(12),
        "full_sensitivity": -sweep.threshold,
    }
    rows = {name: merit.idxmax() for name, merit in merits.items() if merit.notna().any()}
    return sweep.loc[list(rows.values())].assign(point=list(rows))[["point", *sweep]]


def crude_auc(score: Floats, event: Flags) -> Interval:
    """With DeLong's limits."""
    placements = []
    for own, other in (event, ~event), (~event, event):
        others = np.sort(score[other])
        below = np.searchsorted(others, score[own]) + np.searchsorted(others, score[own], "right")
        placements.append(below / (2 * others.size))
    auc = float(placements[0].mean())
    if min(map(len, placements)) < 2:
        return Interval(auc)
    variance = sum(each.var(ddof=1) / each.size for each in placements)
    return Interval.normal(auc, np.sqrt(variance)).within(0, 1)
