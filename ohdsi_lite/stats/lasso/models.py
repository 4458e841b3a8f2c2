"""Fitting at a given penalty, and choosing the penalty by cross-validation.

The objective is -log-likelihood + penalty * sum(|coefficients|), with the likelihood summed over
rows and the intercept free. A Laplace prior of variance 2 / penalty^2 has the same mode.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np

from ohdsi_lite.core import Flags, Floats, Integers
from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.stats.lasso.design import DesignMatrix
from ohdsi_lite.stats.lasso.lanes import WIDTH
from ohdsi_lite.stats.lasso.passes import SCORE, FitRows
from ohdsi_lite.stats.lasso.solver import Solver

Family = Literal["logistic", "poisson"]

MAX_FOLDS = WIDTH - 1

# Tolerances are in standard errors of a single coefficient; see Solver.solve.
_FINAL_TOLERANCE = 1e-8
_FLAT_TOLERANCE = 1e-5
_FOLD_TOLERANCE = 3e-3
_MAX_STEPS = 50
_MAX_SHARED_STEPS = 15

_PENALTY_RATIO = 0.7
_FINER = 4  # the final penalty may lie this many times closer than those of the path
_MAX_PENALTIES = 30
_CLEARLY_WORSE = 4.0  # a smaller rise in deviance may be noise ahead of a later fall
_FAR_WORSE = 10.0  # after such a rise a second is not waited for
_NEARLY_PERFECT = 1e-3  # share of the first deviance
_STRONG = 0.7  # share of the largest score
_ONE_LANE = np.array([True])


@dataclass(frozen=True, eq=False)
class LassoFit:
    intercept: float
    coefficients: Floats
    penalty: float
    linear_predictor: Floats  # of all rows, included or not; with the intercept, without the offset
    penalties: Floats = field(default_factory=lambda: np.empty(0))  # tried, from the largest down
    held_out_deviance: Floats = field(default_factory=lambda: np.empty(0))  # summed over all folds


class _Path(NamedTuple):
    penalties: Floats
    deviances: Floats  # held out
    # At the best penalty: all rows' coefficients, and the columns that have one or are near to it.
    start: Floats
    likely: Integers


def fit(
    design: DesignMatrix,
    y: Floats | Integers | Flags,
    *,
    family: Family,
    penalty: float,
    offset: Floats | None = None,
    included: Flags | None = None,
) -> LassoFit:
    """Fit the `included` rows. The others' `y` and `offset` are never read."""
    if not 0 < penalty < math.inf:
        raise ValueError("The penalty must be positive and finite.")
    sample = _sample(design, y, family, offset, included)
    return _final_fit(design, sample, _rough_null_model(design, sample), float(penalty))


def cross_validate(
    design: DesignMatrix,
    y: Floats | Integers | Flags,
    *,
    family: Family,
    seed: int,
    offset: Floats | None = None,
    included: Flags | None = None,
    folds: int = 10,
    repeats: int = 1,
) -> LassoFit:
    """Fit at the penalty with the least held-out deviance, summed over `repeats` sets of folds.

    Folds follow the seed and the order of the included rows, so keep that order fixed.
    """
    if not 2 <= folds <= MAX_FOLDS:
        raise ValueError(f"Cross-validation takes from 2 to {MAX_FOLDS} folds.")
    sample = _sample(design, y, family, offset, included)
    with_event = np.count_nonzero(sample.y)
    if with_event < 2 or (sample.logistic and len(sample.y) - with_event < 2):
        raise NotEstimableError(
            "Only one person differs from the rest, which is too few to cross-validate a model."
        )
    # With no column in the model, the penalty plays no part.
    rough = _rough_null_model(design, sample)
    alone = Solver(design, sample, rough, _ONE_LANE, every=np.empty(0, np.int64))
    null = _solved(alone, 1.0, _FINAL_TOLERANCE)

    def walk(repeat: int) -> _Path:
        folded = sample._replace(folds=assign_folds(sample.y, folds, seed + repeat))
        used = np.arange(WIDTH) <= folded.folds.max()
        used[-1] = True
        solver = Solver(design, folded, null, used)
        # The least penalty that leaves only the intercept; any will do if no column has a score.
        largest = float(np.abs(alone.scores(_strong(solver))).max(initial=0)) or 1.0
        return _walk_path(design, folded, solver, largest)

    penalties, deviances, start, likely = walk(0)
    for _, more, *_ in map(walk, range(1, repeats)):
        shared = min(len(deviances), len(more))
        penalties, deviances = penalties[:shared], deviances[:shared] + more[:shared]
    penalty = _best_penalty(penalties, deviances)
    final = _final_fit(design, sample, null if penalty == penalties[0] else start, penalty, likely)
    return replace(final, penalties=penalties, held_out_deviance=deviances)


def assign_folds(y: Floats, folds: int, seed: int) -> Integers:
    """Deal the shuffled rows round the folds, those with events first, so that events spread."""
    shuffled = np.random.default_rng(seed).permutation(len(y))
    has_event, assigned = (y != 0)[shuffled], np.empty(len(y), np.uint8)
    dealt = np.concatenate([shuffled[has_event], shuffled[~has_event]])
    assigned[dealt] = np.tile(np.arange(folds, dtype=np.uint8), -(-len(y) // folds))[: len(y)]
    return assigned


def _sample(
    design: DesignMatrix,
    y: Floats | Integers | Flags,
    family: Family,
    offset: Floats | None,
    included: Flags | None,
) -> FitRows:
    if family not in ("logistic", "poisson"):
        raise ValueError(f"There is no family called {family!r}.")
    if any(a is not None and np.shape(a) != (design.n_rows,) for a in (y, offset, included)):
        raise ValueError("y, offset and included need one value for each row.")
    rows = np.arange(design.n_rows) if included is None else np.flatnonzero(included)
    y = np.asarray(y, np.float64)[rows]
    offset = np.zeros(len(rows)) if offset is None else np.asarray(offset, np.float64)[rows]
    logistic = family == "logistic"
    possible = (y == 0) | (y == 1) if logistic else np.isfinite(y) & (y >= 0)
    if not (possible.all() and np.isfinite(offset).all()):
        raise ValueError(f"An included row has a y or offset that no {family} model can have.")
    if len(rows) == 0:
        raise NotEstimableError("There is nobody to fit a model to.")
    if y.min() == y.max():
        raise NotEstimableError("Everyone has the same value, so there is nothing to model.")
    return FitRows(rows, y, offset, np.zeros(len(rows), np.uint8), logistic)


def _rough_null_model(design: DesignMatrix, sample: FitRows) -> Floats:
    """Exact, except for a logistic model whose offset varies."""
    coefficients = np.zeros(design.n_columns + 1)
    mean = sample.y.mean()
    if sample.logistic:
        coefficients[-1] = math.log(mean / (1 - mean)) - sample.offset.mean()
    else:
        top = sample.offset.max()
        coefficients[-1] = math.log(mean / np.exp(sample.offset - top).mean()) - top
    return coefficients


def _solved(solver: Solver, penalty: float, tolerance: float) -> Floats:
    """The coefficients of one model, in double precision."""
    # Columns that differ only in perfectly predicted rows leave a valley too flat to follow to its
    # end, and predictions hardly change along it.
    for required in (tolerance, max(tolerance, _FLAT_TOLERANCE)):
        if not solver.solve(penalty, required, _MAX_STEPS).any():
            return solver.coefficients[:, 0].copy()
    raise NotEstimableError("The regularised regression did not converge.")


def _final_fit(
    design: DesignMatrix,
    sample: FitRows,
    start: Floats,
    penalty: float,
    likely: Integers | None = None,
) -> LassoFit:
    solver = Solver(design, sample, start, _ONE_LANE, likely=likely)
    solution = _solved(solver, penalty, _FINAL_TOLERANCE)
    intercept, coefficients = float(solution[-1]), solution[:-1]
    return LassoFit(intercept, coefficients, penalty, intercept + design.times(coefficients))


def _strong(solver: Solver) -> Integers:
    """The columns whose scores, on all rows, are not far from the largest."""
    sizes = np.abs(solver.evaluation.sums[:, SCORE, -1])
    return solver.columns[sizes > _STRONG * sizes.max(initial=0)]


def _walk_path(design: DesignMatrix, sample: FitRows, solver: Solver, largest: float) -> _Path:
    """Lower the penalty until two in a row score worse than the best, or one far worse."""
    counts = sample.y[sample.y > 0]
    saturated_loss = 0.0 if sample.logistic else (counts - counts * np.log(counts)).sum()
    penalties = largest * _PENALTY_RATIO ** np.arange(_MAX_PENALTIES)
    deviances: list[float] = []
    best, start, likely = 0, solver.coefficients[:, -1].copy(), _strong(solver)
    for index, penalty in enumerate(penalties.tolist()):
        _solve_folds(design, sample, solver, penalty)
        held_out = solver.evaluation.held_out_loss[: sample.folds.max() + 1]
        deviances.append(2 * (held_out.sum() - saturated_loss))
        if deviances[-1] < deviances[best]:
            best, start, likely = index, solver.coefficients[:, -1].copy(), _strong(solver)
        enough = _CLEARLY_WORSE if index >= best + 2 else _FAR_WORSE
        past_best = deviances[-1] > deviances[best] + enough
        if past_best or deviances[-1] < _NEARLY_PERFECT * deviances[0]:
            break
    return _Path(penalties[: len(deviances)], np.array(deviances), start, likely)


def _solve_folds(design: DesignMatrix, sample: FitRows, solver: Solver, penalty: float) -> None:
    """Solve the folds together, then singly any that the shared Hessian suits too poorly."""

    def alone(lane: int) -> Floats:
        keep = sample.folds != lane
        rows, y, offset = sample.rows[keep], sample.y[keep], sample.offset[keep]
        training = FitRows(rows, y, offset, np.zeros(len(rows), np.uint8), sample.logistic)
        own = Solver(design, training, solver.coefficients[:, lane], _ONE_LANE)
        return _solved(own, penalty, _FOLD_TOLERANCE)

    unsolved = np.flatnonzero(solver.solve(penalty, _FOLD_TOLERANCE, _MAX_SHARED_STEPS))
    if unsolved.size:
        solver.take(unsolved, np.column_stack([alone(lane) for lane in unsolved.tolist()]))


def _best_penalty(penalties: Floats, deviances: Floats) -> float:
    """The low point of the parabola, in log penalty, through the best score and its neighbours.

    It is rounded to a grid. The folds are solved loosely, and greedy matching would turn that noise
    in the penalty into other matched sets, and so into another estimate on another processor.
    """
    best = int(deviances.argmin())
    if best in (0, len(penalties) - 1):
        return float(penalties[best])
    before, after = deviances[[best - 1, best + 1]] - deviances[best]
    steps = round(_FINER * (before - after) / (2 * (before + after))) / _FINER
    return float(penalties[best] * _PENALTY_RATIO**steps)
