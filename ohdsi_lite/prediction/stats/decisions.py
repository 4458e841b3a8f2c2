"""Net benefit: true positives less false ones, at the rate of exchange that a threshold implies."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import betaincinv

from ohdsi_lite.core import Z_95, Flags, Floats, Integers
from ohdsi_lite.prediction.stats.follow_up import AtHorizon
from ohdsi_lite.stats.intervals import Measure
from ohdsi_lite.stats.survival import incidence

SIDES = ("treated_risk", "spared_risk")
DECISION_COLUMNS = (
    *("threshold", "treated", "net_benefit", "lb", "ub", "treat_all", "avoided_per_100"),
    *(side + end for side in SIDES for end in ("", "_lb", "_ub")),
)
_CASE, _DIED, _LOST, _OUTLASTED = range(4)


def is_high(score: Floats, threshold: float) -> Flags:
    """A risk equal to the threshold is treated."""
    return score >= threshold


def benefit(true_positives: Any, false_positives: Any, threshold: Any) -> Any:
    """Of shares of all people, as numbers or as arrays."""
    return true_positives - false_positives * threshold / (1 - threshold)


def net_benefit(outcomes: AtHorizon, risk: Floats, threshold: float) -> Measure:
    """Of treating those whose risk is high; 0 if that is nobody."""
    treated = is_high(risk, threshold)
    if not treated.any():
        return Measure(0.0, lambda: np.zeros(risk.size))
    group, share = outcomes.follow_up.take(treated), treated.mean()
    observed = group.risk_by(outcomes.horizon)
    gain = benefit(observed, 1 - observed, threshold)

    def influence() -> Floats:
        values = (treated - share) * gain / risk.size
        values[treated] += share * group.risk_influence(outcomes.horizon) / (1 - threshold)
        return values

    return Measure(float(share * gain), influence)


def risk_scale(risks: Sequence[Floats]) -> float:
    """Grids for a rare outcome shrink to where its risks are."""
    top = max(np.quantile(risk, 0.99) for risk in risks)
    return next(scale for scale in (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0) if top <= scale)


def threshold_steps(scale: float) -> Floats:
    return np.round(np.arange(1, 100) * scale / 100, 10)


def decision_curve(
    outcomes: AtHorizon, risk: Floats, thresholds: ArrayLike, weights: Floats | None = None
) -> pd.DataFrame:
    """`DECISION_COLUMNS`, at rising thresholds. One that nobody reaches has no net benefit."""
    thresholds = np.asarray(thresholds, dtype=np.float64)
    weights = np.ones(risk.size) if weights is None else weights
    runs, total = _Runs(outcomes, weights), weights.sum()
    share, se = np.zeros(thresholds.size), np.full(thresholds.size, np.nan)
    sides = np.full((3, len(SIDES), thresholds.size), np.nan)
    reached = np.searchsorted(thresholds, risk, side="right")
    squares = np.square(weights).sum()
    for k, sums in runs.growing(reached - 1, range(thresholds.size)[::-1]):
        sides[:, 0, k], influence, own_squares = runs.risk_of(sums)
        share[k], observed = sums[0].sum() / total, sides[0, 0, k]
        of_share = benefit(observed, 1 - observed, thresholds[k]) / total
        own = (1 - share[k]) * of_share + share[k] * influence / (1 - thresholds[k])
        others = max(squares - own_squares.sum(), 0) * (share[k] * of_share) ** 2
        se[k] = math.sqrt(own_squares @ own**2 + others)
    for k, sums in runs.growing(reached, range(thresholds.size)):
        sides[:, 1, k] = runs.risk_of(sums)[0]
    observed = runs.risk_of(runs.sums(slice(None)))[0][0]
    return decision_table(thresholds, share, se, observed, *sides)


def decision_table(
    thresholds: Floats,
    share: Floats,
    se: Floats,
    observed: float,
    risks: Floats,
    variances: Floats,
    sizes: Floats,
) -> pd.DataFrame:
    """From the share treated, the net benefit's error, and everyone's risk.

    The last three have a row for each of `SIDES`. A side's limits are those of the number of people
    that its variance implies, and at most its size, so that a few without an event prove nothing.
    """
    net = share * benefit(risks[0], 1 - risks[0], thresholds)
    treat_all = benefit(observed, 1 - observed, thresholds)
    avoided = 100 * (net - treat_all) * (1 - thresholds) / thresholds
    risks = np.round(risks, 12)
    with np.errstate(divide="ignore", invalid="ignore"):
        implied = np.where(risks % 1 == 0, np.inf, risks * (1 - risks) / variances)
    by_side = np.stack([risks, *exact_limits(risks, np.minimum(implied, sizes))], axis=1)
    columns = thresholds, share, net, net - Z_95 * se, net + Z_95 * se, treat_all, avoided
    return pd.DataFrame(
        dict(zip(DECISION_COLUMNS, [*columns, *by_side[0], *by_side[1]], strict=True))
    )


def exact_limits(share: Any, size: Any) -> tuple[Floats, Floats]:
    """Clopper and Pearson's. `size` may be an effective number of people."""
    hits, misses = share * size, (1 - share) * size
    return (
        np.where(hits == 0, 0, betaincinv(hits, misses + 1, 0.025)),
        np.where(misses == 0, 1, betaincinv(hits + 1, misses, 0.975)),
    )


def beats_both(curve: pd.DataFrame) -> tuple[Flags, Flags]:
    """At which thresholds acting beats treating everyone and nobody: by the estimates, and surely.

    It beats nobody if the risk of the treated is above the threshold, and everyone if that of the
    spared is below it. Both must hold, so two 95% intervals need no further allowance.
    """
    rows = curve[list(DECISION_COLUMNS)].astype(float)
    likely = (rows.net_benefit > rows.treat_all.clip(lower=0) + 1e-12) & (rows.treated < 1)
    sure = likely & (rows.treated_risk_lb > rows.threshold) & (rows.spared_risk_ub < rows.threshold)
    return likely.to_numpy(), sure.to_numpy()


def stretches(thresholds: ArrayLike, chosen: Flags) -> list[tuple[float, float]]:
    """The first and last threshold of each unbroken run of chosen ones, the longest run first."""
    edges = np.flatnonzero(np.diff(np.r_[0, chosen, 0])).reshape(-1, 2)
    values = np.asarray(thresholds, dtype=np.float64).tolist()
    return [
        (values[a], values[b - 1]) for a, b in sorted(edges.tolist(), key=lambda e: e[0] - e[1])
    ]


class _Runs:
    """People who leave in turn and in the same way, taken together: no risk tells them apart."""

    def __init__(self, outcomes: AtHorizon, weights: Floats) -> None:
        people, self._weights, self._heaviest = outcomes.follow_up, weights, weights.max()
        early = people.time < outcomes.horizon
        kind = np.select([outcomes.case, outcomes.died, early], [_CASE, _DIED, _LOST], _OUTLASTED)
        order = people.order[np.argsort(people.stratum[people.order], kind="stable")]
        starts = np.diff(4 * people.stratum[order] + kind[order], prepend=-1) != 0
        self._run = np.empty(order.size, np.int64)
        self._run[order] = starts.cumsum() - 1
        self._kind, self._stratum = kind[order[starts]], people.stratum[order[starts]]

    def sums(self, rows: Any) -> Floats:
        """Of these people's weights and their squares, by run."""
        run, weights = self._run[rows], self._weights[rows]
        return np.array([np.bincount(run, each, self._kind.size) for each in (weights, weights**2)])

    def growing(self, joins_at: Integers, steps: range) -> Iterator[tuple[int, Floats]]:
        """The sums of those who have joined by each step, once anybody has."""
        order = np.argsort(joins_at.astype(np.int16), kind="stable")
        edges = np.searchsorted(joins_at[order], np.arange(len(steps) + 1))
        sums = np.zeros((2, self._kind.size))
        for k in steps:
            sums += self.sums(order[edges[k] : edges[k + 1]])
            if sums.any():
                yield k, sums

    def risk_of(self, sums: Floats) -> tuple[tuple[float, float, float], Floats, Floats]:
        """The risk with its variance and size, and by run the influence and the squared weights.

        The size is NaN where follow-up runs out before the horizon.
        """
        held = np.flatnonzero(sums[0] > 0)
        kind, weights, squares = self._kind[held], sums[0][held], sums[1][held]
        risk, influence = incidence(kind == _CASE, kind <= _DIED, self._stratum[held], weights)
        influence /= weights
        lost = weights @ (kind == _LOST)
        # Without both outcomes there is no variance, and only those who were not lost count.
        size = (weights.sum() - lost) / self._heaviest if round(risk, 12) % 1 == 0 else math.inf
        if lost and not (kind == _OUTLASTED).any():
            size = math.nan
        return (risk, float(squares @ influence**2), size), influence, squares
