"""Proximal Newton steps on a working set of columns, for one model or for all folds at once.

The gradient is exact, and the optimality conditions of every column decide when to stop; the steps
in between read only the working set. The Hessian only steers: the folds share one, rescaled to each
fold's own diagonal, and it is rebuilt only when progress slows.
"""

import numpy as np

from ohdsi_lite.core import Flags, Floats, Integers
from ohdsi_lite.stats.compiled import kernel
from ohdsi_lite.stats.lasso.curvature import TINY, Curvature, descend
from ohdsi_lite.stats.lasso.design import DesignMatrix
from ohdsi_lite.stats.lasso.passes import (
    INFORMATION,
    SCORE,
    WEIGHT,
    Evaluation,
    FitRows,
    Likelihood,
)

_NEAR_PENALTY = 0.95  # columns whose score is this share of the penalty join the violators
_FAR_PENALTY = 0.6  # those under this share never do
_FEWEST_JOINING = 50
_SLOW_PROGRESS = 0.5
_STRAGGLERS = 2  # so few slow folds are solved sooner alone, each with its own Hessian
_INNER_PROGRESS = 0.03
_STEP_PROGRESS = 0.05  # the share of a violation that a step usually leaves
_ROUND_PROGRESS = 1e-3  # the share that is left when all columns are next checked
_MAX_HALVINGS = 30


class Solver:
    """Holds coefficients by column and lane, the intercepts last, and improves them on request.

    Between requests, `evaluation` covers every column.
    """

    def __init__(self, design: DesignMatrix, sample: FitRows, start: Floats, used: Flags) -> None:
        self._design, self._used = design, used
        self._every: Integers = np.arange(design.n_columns)
        self._likelihood = Likelihood(design, sample, len(used))
        self._rounding = 1e-12 if len(used) == 1 else 1e-6
        self.move_to(np.repeat(start[:, None], len(used), axis=1))

    def move_to(self, coefficients: Floats) -> None:
        self.coefficients = coefficients
        self.evaluation = self._evaluate(self._every, self._every)
        self._curvature = Curvature(self._design, self.evaluation.weights)

    def solve(self, penalty: float, tolerance: float, max_steps: int) -> Flags:
        """Return the lanes that are still unsolved.

        A lane is solved when no score is further from what the optimum requires than `tolerance`
        times the root of its column's information: a step of that many standard errors.
        """
        here, columns, goal = self.evaluation, self._every, tolerance
        violations, pulls = self._violations(here, columns, penalty)
        slow = np.zeros(len(self._used), bool)
        for steps_left in reversed(range(max_steps)):
            if columns is self._every:
                unsolved = ~(violations <= tolerance)
                if not unsolved.any():
                    break
                if slow[unsolved].any():
                    if len(self._used) > 1 and unsolved.sum() <= _STRAGGLERS:
                        break
                    self._curvature = Curvature(self._design, here.weights)
                # Precision on the working set is wasted while other columns may yet join it.
                waiting = self._admit_columns(penalty, pulls)
                goal = np.inf if waiting else max(tolerance, _ROUND_PROGRESS * violations.max())
                here = here._replace(sums=here.sums[self._curvature.columns])
            working, before = self._curvature.columns, violations
            steps = np.zeros((len(working) + 1, len(self._used)))
            for lane in np.flatnonzero(~(violations <= tolerance)):
                accuracy = max(tolerance / 3, _INNER_PROGRESS * min(violations[lane], 1.0))
                steps[:, lane] = self._newton_step(here, int(lane), penalty, accuracy)
            ends_round = not steps_left or violations.max() * _STEP_PROGRESS <= goal
            columns = self._every if ends_round else working
            here = self._search_line(here, steps, penalty, columns)
            violations, pulls = self._violations(here, columns, penalty)
            slow = (violations > _SLOW_PROGRESS * before) & (violations > tolerance)
            if not ends_round and (slow.any() or violations.max() <= goal):
                here, columns = self._evaluate(working, self._every), self._every
                violations, pulls = self._violations(here, columns, penalty)
            elif ends_round:  # a column that has only now come to matter is not slow progress
                inside = here._replace(sums=here.sums[working])
                slow &= self._violations(inside, working, penalty)[0] > _SLOW_PROGRESS * before
            self.evaluation = here
        return ~(violations <= tolerance)

    def _evaluate(self, used: Integers, asked: Integers) -> Evaluation:
        return self._likelihood.at(used, self.coefficients[used], self.coefficients[-1], asked)

    def _violations(
        self, evaluation: Evaluation, columns: Integers, penalty: float
    ) -> tuple[Floats, Floats]:
        totals, pulls = evaluation.totals, np.zeros(len(columns))
        violations = np.abs(totals[SCORE]) / np.sqrt(totals[INFORMATION] + TINY)
        lanes = np.flatnonzero(self._used)
        _measure(evaluation.sums, self.coefficients, columns, lanes, penalty, violations, pulls)
        violations[~np.isfinite(evaluation.loss) | np.isnan(violations)] = np.inf
        return np.where(self._used, violations, 0), pulls

    def _admit_columns(self, penalty: float, pulls: Floats) -> bool:
        """Add all non-zero columns and the strongest violators, at most doubling the set.

        Return whether other violators must wait.
        """
        known = self._curvature.columns
        pulls[known] = 0
        if not (pulls > penalty).any():
            return False
        non_zero = int(np.isinf(pulls).sum())
        near = min(int((pulls > _NEAR_PENALTY * penalty).sum()), 2 * non_zero + len(known))
        # Each admission follows a pass over all columns, so a few are let in ahead of need.
        ahead = min(int((pulls > _FAR_PENALTY * penalty).sum()), non_zero + _FEWEST_JOINING)
        joining = np.argsort(-pulls, kind="stable")[: max(near, ahead)]
        information = self.evaluation.sums[joining, INFORMATION, -1]
        self._curvature.extend(joining[np.argsort(-information, kind="stable")])
        return int((pulls > penalty).sum()) > len(joining)

    def _newton_step(self, here: Evaluation, lane: int, penalty: float, accuracy: float) -> Floats:
        """The change in the working set's coefficients, then in the intercept."""
        columns = self._curvature.columns
        sums, totals = here.sums[:, :, lane], here.totals[:, lane]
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

    def _search_line(
        self, here: Evaluation, steps: Floats, penalty: float, asked: Integers
    ) -> Evaluation:
        """Take the steps, halving those of the lanes that they make worse."""
        columns = self._curvature.columns
        moving = np.append(columns, self._design.n_columns)
        start = self.coefficients[moving]

        def objective(evaluation: Evaluation, coefficients: Floats) -> Floats:
            return evaluation.loss + penalty * np.abs(coefficients[:-1]).sum(axis=0)

        size = np.abs(here.loss) + here.totals[WEIGHT]
        acceptable = objective(here, start) + self._rounding * size
        for _ in range(_MAX_HALVINGS):
            self.coefficients[moving] = start + steps
            here = self._evaluate(columns, asked)
            worse = ~(objective(here, start + steps) <= acceptable)
            if not worse.any():
                break
            steps[:, worse] /= 2
        return here


@kernel(error_model="numpy")
def _measure(
    sums: Floats,
    coefficients: Floats,
    columns: Integers,
    lanes: Integers,
    penalty: float,
    violations: Floats,
    pulls: Floats,
) -> None:
    """Find each lane's worst violation, and each column's largest score (infinite if non-zero)."""
    for k in range(len(columns)):
        for lane in lanes:
            score, coefficient = sums[k, SCORE, lane], coefficients[columns[k], lane]
            if coefficient != 0:
                gap = abs(score - penalty) if coefficient > 0 else abs(score + penalty)
                pulls[k] = np.inf
            else:
                gap = abs(score) - penalty
                pulls[k] = abs(score) if abs(score) > pulls[k] else pulls[k]
            if not gap <= 0:
                gap /= np.sqrt(sums[k, INFORMATION, lane] + TINY)
                if not gap <= violations[lane]:
                    violations[lane] = gap if gap == gap else np.inf
