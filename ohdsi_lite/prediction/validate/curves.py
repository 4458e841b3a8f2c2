"""A validation's curves, on grids, so that no row stands for a person."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np
import pandas as pd

from ohdsi_lite.core import Floats
from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.prediction.stats.calibration import risk_groups
from ohdsi_lite.prediction.stats.decisions import decision_curve
from ohdsi_lite.prediction.stats.follow_up import AtHorizon
from ohdsi_lite.prediction.stats.performance import Performance
from ohdsi_lite.prediction.stats.predictions import risk_of
from ohdsi_lite.prediction.validate.description import survival_curves
from ohdsi_lite.stats.intervals import Interval

GRID_POINTS = 60
TIME_POINTS = 10
# Fewer events give a concordance whose interval cannot be trusted.
MIN_EVENTS = 10


def curve_tables(
    models: Mapping[str, Performance], times: Sequence[float] | None
) -> dict[str, pd.DataFrame]:
    first = next(iter(models.values()))
    outcomes, scale = first.outcomes, _scale([each.predictions.risk for each in models.values()])
    parts: dict[str, list[pd.DataFrame]] = {}
    for name, model in models.items():
        found = dict(_at_horizon(model, scale))
        if not model.binary:
            found["over_time"] = _over_time(model, times)
        for table, rows in found.items():
            if len(rows):
                parts.setdefault(table, []).append(rows.assign(model=name)[["model", *rows]])
    tables = {name: pd.concat(frames, ignore_index=True) for name, frames in parts.items()}
    return tables if first.binary else tables | {"survival": survival_curves(outcomes.follow_up)}


def grid(values: Floats) -> Floats:
    """Between the 1st and 99th centiles, beyond which a curve rests on too few."""
    low, high = np.quantile(values, [0.01, 0.99])
    return np.linspace(low, high, GRID_POINTS)


def _scale(risks: list[Floats]) -> float:
    """Grids for a rare outcome shrink to where its risks are."""
    top = max(np.quantile(risk, 0.99) for risk in risks)
    return next(scale for scale in (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0) if top <= scale)


def _at_horizon(model: Performance, scale: float) -> Iterator[tuple[str, pd.DataFrame]]:
    outcomes, given = model.outcomes, model.predictions
    edges = np.array([0, *np.round(np.arange(1, 100, 2) * scale / 100, 10), 1])
    counts = np.bincount(np.searchsorted(edges[1:-1], given.risk), minlength=edges.size - 1)
    yield "histogram", pd.DataFrame({"above": edges[:-1], "up_to": edges[1:], "people": counts})
    yield "risk_groups", risk_groups(outcomes, given.risk)
    thresholds = np.round(np.arange(1, 100) * scale / 100, 10)
    thresholds = np.union1d(thresholds, [model.threshold] if model.threshold else [])
    yield "decisions", decision_curve(outcomes, given.risk, thresholds)
    with suppress(NotEstimableError):  # the metrics' notices say why
        curve = model.curve
        lp = grid(curve.lp)
        yield "calibration", curve.at(lp)
        yield "oe_by_lp", model.time_range.oe_by_lp(lp)


def _over_time(model: Performance, times: Sequence[float] | None) -> pd.DataFrame:
    people, given, rows = model.outcomes.follow_up, model.predictions, []
    if times is None:
        times = (np.linspace(0, model.outcomes.horizon, TIME_POINTS + 1)[1:]).tolist()
    for time in times:
        outcomes, found = AtHorizon(people, time), {}
        if outcomes.case.sum() >= MIN_EVENTS:
            found["harrell_c"] = model.ranking.harrell_c(time).interval().within(0, 1)
            found["uno_c"] = model.ranking.uno_c(time).interval().within(0, 1)
            found["auc"] = model.ranking.auc(outcomes).interval().within(0, 1)
        if given.baseline is not None:
            mean = risk_of(given.lp - given.center, given.baseline.at(time)).mean()
            found["mean_risk"] = Interval(float(mean))
        rows += [{"metric": name, "time": time, **each.as_record()} for name, each in found.items()]
    return pd.DataFrame(rows)
