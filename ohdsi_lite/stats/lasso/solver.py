"""Proximal Newton steps on a working set of columns, for one model or for all folds at once.

The gradient is exact, and the optimality conditions of every column decide when to stop; the steps
in between read only the working set. The Hessian only steers: the folds share one, rescaled to each
fold's own diagonal, and it is rebuilt only when progress slows.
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
_FAR_PENALTY = 0.6  # those under this share never do
_FEWEST_JOINING = 50
_SLOW_PROGRESS = 0.5
_STRAGGLERS = 2  # so few slow folds are solved sooner alone, each with its own Hessian
_INNER_PROGRESS = 0.03
_MAX_HALVINGS = 30


class Solver:
    """Holds coefficients by column and lane, the intercepts last, and improves them on request.

    Between requests, `evaluation` covers every column.
    """

    def __init__(self, design: Design, sample: Sample, start: Floats, used: Flags) -> None:
        self._design, self._used = design, used
        self._every = np.arange(design.n_columns)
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
        while True:
            violations, pulls = self._violations(self.evaluation, self._every, penalty)
            unsolved = ~(violations <= tolerance)
            if max_steps <= 0 or not unsolved.any():
                return unsolved
            self._admit_columns(penalty, pulls)
            working = self._curvature.columns
            max_steps = self._solve_working_set(penalty, tolerance, max_steps)
            self.evaluation = self._evaluate(working, self._every)

    def _solve_working_set(self, penalty: float, tolerance: float, max_steps: int) -> int:
        """Return the number of steps that are left."""
        columns = self._curvature.columns
        here = self.evaluation._replace(sums=self.evaluation.sums[columns])
        violations, _ = self._violations(here, columns, penalty)
        while max_steps > 0:
            max_steps -= 1
            steps = np.zeros((len(columns) + 1, len(self._used)))
            for lane in np.flatnonzero(~(violations <= tolerance)):
                accuracy = max(tolerance / 3, _INNER_PROGRESS * min(violations[lane], 1.0))
                steps[:, lane] = self._newton_step(here, int(lane), penalty, accuracy)
            here = self._search_line(here, steps, penalty)
            before, (violations, _) = violations, self._violations(here, columns, penalty)
            unsolved = ~(violations <= tolerance)
            if not unsolved.any():
                break
            if (violations > _SLOW_PROGRESS * before)[unsolved].any():
                if len(self._used) > 1 and unsolved.sum() <= _STRAGGLERS:
                    return 0
                self._curvature = Curvature(self._design, here.weights)
                break
        return max_steps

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

    def _admit_columns(self, penalty: float, pulls: Floats) -> None:
        """Add all non-zero columns and the strongest violators, at most doubling the set."""
        known = self._curvature.columns
        pulls[known] = 0
        if not (pulls > penalty).any():
            return
        non_zero = int(np.isinf(pulls).sum())
        near = min(int((pulls > _NEAR_PENALTY * penalty).sum()), 2 * non_zero + len(known))
        # Each admission follows a pass over all columns, so a few are let in ahead of need.
        ahead = min(int((pulls > _FAR_PENALTY * penalty).sum()), non_zero + _FEWEST_JOINING)
        joining = np.argsort(-pulls, kind="stable")[: max(near, ahead)]
        information = self.evaluation.sums[joining, INFORMATION, -1]
        self._curvature.extend(joining[np.argsort(-information, kind="stable")])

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

    def _search_line(self, here: Evaluation, steps: Floats, penalty: float) -> Evaluation:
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
            here = self._evaluate(columns, columns)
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
