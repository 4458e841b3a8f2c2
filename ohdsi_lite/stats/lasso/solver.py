"""Proximal Newton steps on a working set of columns, for one model or for all folds at once.

The gradient is exact, and the optimality conditions of every column decide when to stop. The steps
in between read only the columns that are watched: the working set, and those that may join it. The
Hessian only steers: the folds share one, rescaled to each fold's own diagonal.
"""

from typing import NamedTuple

import numpy as np

from ohdsi_lite.core import Flags, Floats, Integers
from ohdsi_lite.stats.compiled import kernel
from ohdsi_lite.stats.lasso.curvature import TINY, Curvature, descend
from ohdsi_lite.stats.lasso.design import DesignMatrix
from ohdsi_lite.stats.lasso.lanes import WIDTH
from ohdsi_lite.stats.lasso.passes import (
    INFORMATION,
    SCORE,
    WEIGHT,
    Evaluation,
    FitRows,
    Likelihood,
)

_NEAR_PENALTY = 0.95  # columns whose score is this share of the penalty join the violators
_FAR_PENALTY = 0.75  # those under this share are not watched
_FEWEST_JOINING = 50
_SLOW_PROGRESS = 0.5
_STRAGGLERS = 2  # so few slow folds are solved sooner alone, each with its own Hessian
# The share of a violation that the quadratic model is solved to; a small model can afford less.
_INNER_PROGRESS, _SMALL_INNER_PROGRESS, _SMALL = 0.03, 0.003, 500
_STEP_PROGRESS = 0.04  # the share of a violation that a step usually leaves
_MAX_HALVINGS = 30


class _Standing(NamedTuple):
    """How far the columns that were last evaluated are from the optimum."""

    violations: Floats  # by lane, the worst
    working: Floats  # the same, in the working set alone
    pulls: Floats  # by column, its largest score; infinite if it has a coefficient


class Solver:
    """Holds coefficients by column and lane, the intercepts last, and improves them on request.

    `evaluation` covers the `columns`: after a request all that the model has, by default the
    design's. Those that are `likely` to matter spare a first pass over the others.
    """

    def __init__(
        self,
        design: DesignMatrix,
        sample: FitRows,
        start: Floats,
        used: Flags,
        *,
        every: Integers | None = None,
        likely: Integers | None = None,
    ) -> None:
        self._design, self._used, self._logistic = design, used, sample.logistic
        self._every: Integers = np.arange(design.n_columns) if every is None else every
        self._likelihood = Likelihood(design, sample, used)
        self._rounding = 1e-12 if len(used) == 1 else 1e-6
        self.coefficients = np.zeros((len(start), len(used)))
        self._in_play = start[:-1] != 0  # a column that is not has no coefficient in any lane
        held = np.append(np.flatnonzero(self._in_play), -1)
        self.coefficients[held] = start[held, None]
        self._curvature = Curvature(design, np.empty(0))
        self._evaluate(self._every if likely is None else np.union1d(likely, held[:-1]))

    def take(self, lanes: Integers, coefficients: Floats) -> None:
        """Go on from coefficients that were found elsewhere for these lanes."""
        self.coefficients[:, lanes] = coefficients
        self._in_play = self.coefficients[:-1].any(axis=1)
        self._curvature = Curvature(self._design, np.empty(0))
        self._evaluate(self._every)

    def scores(self, columns: Integers) -> Floats:
        """By column and lane."""
        self._evaluate(columns)
        return self.evaluation.sums[:, SCORE]

    def solve(self, penalty: float, tolerance: float, max_steps: int) -> Flags:
        """Return the lanes that are still unsolved.

        A lane is solved when no score is further from what the optimum requires than `tolerance`
        times the root of its column's information: a step of that many standard errors.
        """
        now, watched = self._standing(penalty), self.columns
        slow = np.zeros(len(self._used), bool)
        for step in range(max_steps):
            if self.columns is not self._every and now.violations.max() <= tolerance:
                now = self._checked(penalty)
            unsolved = now.violations > tolerance
            straggles = len(self._used) > 1 and slow.any() and unsolved.sum() <= _STRAGGLERS
            if straggles or not unsolved.any():
                break
            waiting = self._admit_columns(penalty, now.pulls, afresh=bool(slow.any()))
            if self.columns is self._every:
                is_near = now.pulls > _FAR_PENALTY * penalty
                watched = self._every[is_near | self._in_play[self._every]]
            is_last = not waiting and now.violations.max() * _STEP_PROGRESS <= tolerance
            steps, skews = self._newton_steps(penalty, now.violations, tolerance)
            # Later steps are short, or follow valleys in which the columns' changes must cancel.
            self._step(steps, skews * (step == 0), penalty, self._every if is_last else watched)
            before, now = now, self._standing(penalty)
            # A column that has only now come to matter is not slow progress.
            slow = now.working > np.maximum(_SLOW_PROGRESS * before.violations, tolerance)
        now = now if self.columns is self._every else self._checked(penalty)
        return now.violations > tolerance

    def _evaluate(self, asked: Integers) -> None:
        used, self.columns = np.flatnonzero(self._in_play), asked
        self.evaluation: Evaluation = self._likelihood.at(
            used, self.coefficients[used], self.coefficients[-1], asked
        )

    def _checked(self, penalty: float) -> _Standing:
        self._evaluate(self._every)
        return self._standing(penalty)

    def _standing(self, penalty: float) -> _Standing:
        here, pulls = self.evaluation, np.empty(len(self.columns))
        worst = np.zeros((2, len(self._used)))
        worst[1] = np.abs(here.totals[SCORE]) / np.sqrt(here.totals[INFORMATION] + TINY)
        _measure(here.sums, self.coefficients, self.columns, self._in_play, penalty, worst, pulls)
        worst[:, ~np.isfinite(here.loss + worst[1])] = np.inf
        worst[:, ~self._used] = 0
        return _Standing(worst.max(axis=0), worst[1], pulls)

    def _admit_columns(self, penalty: float, pulls: Floats, *, afresh: bool) -> bool:
        """Add all non-zero columns and the strongest violators, at most doubling the set.

        Return whether other violators must wait.
        """
        known = self._curvature.columns
        outside = pulls.copy()
        outside[self.columns.searchsorted(known)] = 0
        violators = np.count_nonzero(outside > penalty)
        if not (violators or afresh):
            return False
        # A Hessian that has to grow by much is as soon made anew, from the weights of the moment.
        if afresh or 2 * violators > len(known):
            self._curvature, outside = Curvature(self._design, self.evaluation.weights), pulls
        room = max(2 * int(np.isinf(outside).sum()) + len(known), _FEWEST_JOINING)
        near = np.flatnonzero(outside > _FAR_PENALTY * penalty)
        near = near[np.argsort(-outside[near], kind="stable")]
        count = min(int(np.count_nonzero(outside[near] > _NEAR_PENALTY * penalty)), room)
        joining = near[: -(-count // WIDTH) * WIDTH]  # a block costs no more for being full
        information = self.evaluation.sums[joining, INFORMATION, -1]
        self._curvature.extend(self.columns[joining[np.argsort(-information, kind="stable")]])
        self._in_play[:] = False
        self._in_play[self._curvature.columns] = True
        return int(np.count_nonzero(outside > penalty)) > len(joining)

    def _step(self, steps: Floats, skews: Floats, penalty: float, asked: Integers) -> None:
        """Take the steps, halving those of the lanes that they make worse."""
        here, moving = self.evaluation, np.append(self._curvature.columns, -1)
        start = self.coefficients[moving]

        def objective(evaluation: Evaluation, coefficients: Floats) -> Floats:
            return evaluation.loss + penalty * np.abs(coefficients[:-1]).sum(axis=0)

        size = np.abs(here.loss) + here.totals[WEIGHT]
        acceptable = objective(here, start) + self._rounding * size
        for _ in range(_MAX_HALVINGS):
            # A rare column's expected events grow as exp(step), which Newton takes for 1 + step.
            straight, bent = start + steps, start + steps / (1 + (skews * steps).clip(-0.5, 1) / 2)
            self.coefficients[moving] = reached = np.where(bent * straight > 0, bent, straight)
            self._evaluate(asked)
            worse = ~(objective(self.evaluation, reached) <= acceptable) & self._used
            if not worse.any():
                break
            steps[:, worse] /= 2

    def _newton_steps(
        self, penalty: float, violations: Floats, tolerance: float
    ) -> tuple[Floats, Floats]:
        """The changes in the working set's coefficients and in the intercept. Then, for rare
        Poisson columns of ones, the loss's third derivative over its second."""
        columns, lanes = self._curvature.columns, np.flatnonzero(violations > tolerance)
        sums = self.evaluation.sums[self.columns.searchsorted(columns)]
        score, weight, information = sums.T[lanes].astype(np.float64, order="C").swapaxes(0, 1)
        total_score, total_weight, _ = self.evaluation.totals[:, lanes, None]
        means, before = weight / total_weight, self.coefficients[columns].T[lanes]
        # The Hessian is shared, but its units are each lane's own.
        units = np.sqrt(information + TINY)
        # Newton overshoots badly on a rare column's events, so growth is bounded.
        reach = (2 * np.abs(before) + 1 / self._design.largest[columns]) * units
        target = np.ascontiguousarray(before * units)
        scores, penalties = (score - means * total_score) / units, penalty / units
        progress = _SMALL_INNER_PROGRESS if len(columns) <= _SMALL else _INNER_PROGRESS
        for k, violation in enumerate(violations[lanes].tolist()):
            accuracy = max(tolerance / 3, progress * min(violation, 1))
            descend(self._curvature.hessian, scores[k], target[k], penalties[k], reach[k], accuracy)
        change = target / units - before
        steps, skews = np.zeros((2, len(columns) + 1, len(self._used)))
        steps[:-1, lanes] = change.T
        steps[-1, lanes] = (total_score / total_weight)[:, 0] - (means * change).sum(axis=1)
        if not self._logistic:
            skews[:-1, lanes] = ((1 - 2 * means).clip(0) * (weight == information)).T
        return steps, skews


@kernel(error_model="numpy")
def _measure(
    sums: Floats,
    coefficients: Floats,
    columns: Integers,
    in_play: Flags,
    penalty: float,
    worst: Floats,
    pulls: Floats,
) -> None:
    """Find each lane's worst violation, outside the working set and in it, and the `pulls`."""
    for k in range(len(columns)):
        pull, inside = 0.0, np.int64(in_play[columns[k]])
        for lane in range(sums.shape[2]):
            size = abs(sums[k, SCORE, lane])
            pull = size if size > pull else pull
        pulls[k] = pull
        if not inside and pull <= penalty:
            continue
        for lane in range(sums.shape[2]):
            score, coefficient = sums[k, SCORE, lane], coefficients[columns[k], lane]
            gap = abs(score) - penalty
            if coefficient != 0:
                gap = abs(score - penalty) if coefficient > 0 else abs(score + penalty)
                pulls[k] = np.inf
            if not gap <= 0:
                gap /= np.sqrt(sums[k, INFORMATION, lane] + TINY)
                if not gap <= worst[inside, lane]:
                    worst[inside, lane] = gap if gap == gap else np.inf
