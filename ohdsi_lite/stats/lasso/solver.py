"""Proximal Newton steps on a working set of columns, for one model or for all folds at once.

The gradient is always exact and covers every column, so the optimality conditions decide when to
stop. The Hessian only steers: the folds share one, rescaled to each fold's own diagonal, and it is
rebuilt only when progress slows.
"""

import numpy as np

from ohdsi_lite.core import Flags, Floats, Integers
from ohdsi_lite.stats.compiled import kernel
from ohdsi_lite.stats.lasso.curvature import TINY, Curvature, descend
from ohdsi_lite.stats.lasso.design import Design
from ohdsi_lite.stats.lasso.passes import (
    INFORMATION,
    SCORE,
    WEIGHT,
    Evaluation,
    Likelihood,
    Sample,
)

_NEAR_PENALTY = 0.95  # columns whose score is this share of the penalty join the violators
_FEWEST_JOINING = 50
_SLOW_PROGRESS = 0.5
_STRAGGLERS = 2  # so few slow folds are solved sooner alone, each with its own Hessian
_INNER_PROGRESS = 0.03
_MAX_HALVINGS = 30


class Solver:
    """Holds coefficients by column and lane, the intercepts last, and improves them on request."""

    def __init__(self, design: Design, sample: Sample, start: Floats, used: Flags) -> None:
        self._design, self._rows, self._used = design, sample.rows, used
        self._likelihood = Likelihood(design, sample, len(used))
        self._rounding = 1e-12 if len(used) == 1 else 1e-6
        self.move_to(np.repeat(start[:, None], len(used), axis=1))
        self._forget_curvature()

    def move_to(self, coefficients: Floats) -> None:
        self.coefficients = coefficients
        self.evaluation = self._likelihood.at(coefficients)

    def solve(self, penalty: float, tolerance: float, max_steps: int) -> Flags:
        """Return the lanes that are still unsolved.

        A lane is solved when no score is further from what the optimum requires than `tolerance`
        times the root of its column's information: a step of that many standard errors.
        """
        violations, pulls = self._violations(penalty)
        slow = np.zeros(len(self._used), bool)
        for _ in range(max_steps):
            unsolved = ~(violations <= tolerance)
            if not unsolved.any():
                break
            if slow[unsolved].any():
                if len(self._used) > 1 and unsolved.sum() <= _STRAGGLERS:
                    break
                self._forget_curvature()
            self._admit_columns(penalty, pulls)
            steps = np.zeros((len(self._curvature.columns) + 1, len(self._used)))
            for lane in np.flatnonzero(unsolved):
                accuracy = max(tolerance / 3, _INNER_PROGRESS * min(violations[lane], 1.0))
                steps[:, lane] = self._newton_step(int(lane), penalty, accuracy)
            self._search_line(steps, penalty)
            before = violations
            violations, pulls = self._violations(penalty)
            slow = violations > _SLOW_PROGRESS * before
        return ~(violations <= tolerance)

    def _forget_curvature(self) -> None:
        self._curvature = Curvature(self._design, self._rows, self.evaluation.weights)

    def _violations(self, penalty: float) -> tuple[Floats, Floats]:
        violations, pulls = np.zeros(len(self._used)), np.zeros(self._design.n_columns)
        sums = self.evaluation.sums
        _measure(sums, self.coefficients, np.flatnonzero(self._used), penalty, violations, pulls)
        violations[~np.isfinite(self.evaluation.loss) & self._used] = np.inf
        return violations, pulls

    def _admit_columns(self, penalty: float, pulls: Floats) -> None:
        """Add all non-zero columns and the strongest violators, at most doubling the set."""
        known = self._curvature.columns
        pulls[known] = 0
        if not (pulls > penalty).any():
            return
        non_zero = int(np.isinf(pulls).sum())
        near = min(int((pulls > _NEAR_PENALTY * penalty).sum()), 2 * non_zero + len(known))
        # Each admission reads the whole matrix, so a few are let in ahead of need.
        ahead = min(int((pulls > 0).sum()), non_zero + _FEWEST_JOINING)
        self._curvature.extend(np.argsort(-pulls, kind="stable")[: max(near, ahead)])

    def _newton_step(self, lane: int, penalty: float, accuracy: float) -> Floats:
        """The change in the working set's coefficients, then in the intercept."""
        columns = self._curvature.columns
        sums, totals = self.evaluation.sums[columns, :, lane], self.evaluation.sums[-1, :, lane]
        start = self.coefficients[columns, lane]
        means = sums[:, WEIGHT] / totals[WEIGHT]
        # The Hessian is shared, but its units are this lane's own.
        units = np.sqrt(sums[:, INFORMATION] + TINY)
        # Newton overshoots badly on a rare column's events, so growth is bounded.
        reach = 2 * np.abs(start) + 1 / self._design.largest[columns]
        target = start * units
        descend(
            self._curvature.hessian,
            (sums[:, SCORE] - means * totals[SCORE]) / units,
            target,
            penalty / units,
            reach * units,
            accuracy,
        )
        step = target / units - start
        return np.append(step, totals[SCORE] / totals[WEIGHT] - (means * step).sum())

    def _search_line(self, steps: Floats, penalty: float) -> None:
        """Take the steps, halving those of the lanes that they make worse."""
        moving = np.append(self._curvature.columns, self._design.n_columns)
        start = self.coefficients[moving]

        def objective(evaluation: Evaluation, coefficients: Floats) -> Floats:
            return evaluation.loss + penalty * np.abs(coefficients[:-1]).sum(axis=0)

        size = np.abs(self.evaluation.loss) + self.evaluation.sums[-1, WEIGHT]
        acceptable = objective(self.evaluation, start) + self._rounding * size
        for _ in range(_MAX_HALVINGS):
            self.coefficients[moving] = start + steps
            self.move_to(self.coefficients)
            worse = ~(objective(self.evaluation, start + steps) <= acceptable)
            if not worse.any():
                return
            steps[:, worse] /= 2


@kernel(error_model="numpy")
def _measure(
    sums: Floats,
    coefficients: Floats,
    lanes: Integers,
    penalty: float,
    violations: Floats,
    pulls: Floats,
) -> None:
    """Find each lane's worst violation, and each column's largest score (infinite if non-zero)."""
    for column in range(len(sums)):
        for lane in lanes:
            score, coefficient = sums[column, SCORE, lane], coefficients[column, lane]
            if column == len(pulls):
                gap = abs(score)
            elif coefficient != 0:
                gap = abs(score - penalty) if coefficient > 0 else abs(score + penalty)
                pulls[column] = np.inf
            else:
                gap = abs(score) - penalty
                pulls[column] = abs(score) if abs(score) > pulls[column] else pulls[column]
            if not gap <= 0:
                gap /= np.sqrt(sums[column, INFORMATION, lane] + TINY)
                if not gap <= violations[lane]:
                    violations[lane] = gap if gap == gap else np.inf
