"""Fitting at the penalty that cross-validation chooses.

The objective is -log-likelihood + penalty * sum(|coefficients|), with the likelihood summed over
rows and the intercept free. A Laplace prior of variance 2 / penalty^2 has the same mode.
"""

import math
from dataclasses import dataclass
from typing import Literal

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
_NEARLY_PERFECT = 1e-3  # share of the first deviance


@dataclass(frozen=True, eq=False)
class LassoFit:
    intercept: float
    coefficients: Floats
    penalty: float
    linear_predictor: Floats  # of all rows, included or not; with the intercept, without the offset
    penalties: Floats  # tried, from the largest down
    held_out_deviance: Floats  # summed over all folds


def cross_validate(
    design: DesignMatrix,
    y: Floats | Integers | Flags,
    *,
    family: Family,
    seed: int,
    offset: Floats | None = None,
    included: Flags | None = None,
    folds: int = 10,
) -> LassoFit:
    """Fit the `included` rows at the penalty with the least held-out deviance.

    The others' `y` and `offset` are never read.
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
    # This penalty keeps every column out.
    null = _solved(design, sample, _rough_null_model(design, sample), 1e100, _FINAL_TOLERANCE)
    # The least penalty that leaves only the intercept; any will do if no column has a score.
    largest = float(np.abs(null.evaluation.sums[:, SCORE]).max(initial=0)) or 1.0

    folded = sample._replace(folds=assign_folds(sample.y, folds, seed))
    penalties, deviances, start = _walk_path(design, folded, null.coefficients[:, 0], largest)
    penalty = _best_penalty(penalties, deviances)
    if penalty == largest:
        start = null.coefficients[:, 0]
    solution = _solved(design, sample, start, penalty, _FINAL_TOLERANCE).coefficients[:, 0]
    intercept, coefficients = float(solution[-1]), solution[:-1]
    predictor = intercept + design.times(coefficients)
    return LassoFit(intercept, coefficients, penalty, predictor, penalties, deviances)


def assign_folds(y: Floats, folds: int, seed: int) -> Integers:
    """Deal the shuffled rows round the folds, those with events first, so that events spread."""
    shuffled = np.random.default_rng(seed).permutation(len(y))
    assigned = np.empty(len(y), np.uint8)
    assigned[shuffled[np.argsort(y[shuffled] == 0, kind="stable")]] = np.arange(len(y)) % folds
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


def _solved(
    design: DesignMatrix, sample: FitRows, start: Floats, penalty: float, tolerance: float
) -> Solver:
    """One model, in double precision."""
    solver = Solver(design, sample, start, used=np.array([True]))
    # Columns that differ only in perfectly predicted rows leave a valley too flat to follow to its
    # end, and predictions hardly change along it.
    for required in (tolerance, max(tolerance, _FLAT_TOLERANCE)):
        if not solver.solve(penalty, required, _MAX_STEPS).any():
            return solver
    raise NotEstimableError("The regularised regression did not converge.")


def _walk_path(
    design: DesignMatrix, sample: FitRows, null: Floats, largest: float
) -> tuple[Floats, Floats, Floats]:
    """Lower the penalty until two in a row score worse than the best.

    Returns the penalties, their held-out deviances, and all rows' coefficients at the best.
    """
    used = np.arange(WIDTH) <= sample.folds.max()
    used[-1] = True
    solver = Solver(design, sample, null, used)
    counts = sample.y[sample.y > 0]
    saturated_loss = 0.0 if sample.logistic else (counts - counts * np.log(counts)).sum()
    penalties = largest * _PENALTY_RATIO ** np.arange(_MAX_PENALTIES)
    deviances: list[float] = []
    best, start = 0, null
    for index, penalty in enumerate(penalties.tolist()):
        _solve_folds(design, sample, solver, penalty)
        deviances.append(2 * (solver.evaluation.held_out_loss.sum() - saturated_loss))
        if deviances[-1] < deviances[best]:
            best, start = index, solver.coefficients[:, -1].copy()
        past_best = index >= best + 2 and deviances[-1] > deviances[best] + _CLEARLY_WORSE
        if past_best or deviances[-1] < _NEARLY_PERFECT * deviances[0]:
            break
    return penalties[: len(deviances)], np.array(deviances), start


def _solve_folds(design: DesignMatrix, sample: FitRows, solver: Solver, penalty: float) -> None:
    """Solve the folds together, then singly any that the shared Hessian suits too poorly."""
    unsolved = solver.solve(penalty, _FOLD_TOLERANCE, _MAX_SHARED_STEPS)
    for lane in np.flatnonzero(unsolved):
        keep = sample.folds != lane
        rows, y, offset = sample.rows[keep], sample.y[keep], sample.offset[keep]
        training = FitRows(rows, y, offset, np.zeros(len(rows), np.uint8), sample.logistic)
        alone = _solved(design, training, solver.coefficients[:, lane], penalty, _FOLD_TOLERANCE)
        solver.coefficients[:, lane] = alone.coefficients[:, 0]
    if unsolved.any():
        solver.move_to(solver.coefficients)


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
