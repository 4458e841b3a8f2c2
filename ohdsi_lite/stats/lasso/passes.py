"""The pass over the data, which gives the likelihood and its derivatives in every lane at once.

It goes tile by tile and then column by column, so it costs only the columns that it is asked for.
"""

from typing import NamedTuple

import numpy as np

from ohdsi_lite.core import Flags, Floats, Integers
from ohdsi_lite.stats.compiled import kernel
from ohdsi_lite.stats.lasso.design import TILE, DesignMatrix, Entries
from ohdsi_lite.stats.lasso.lanes import (
    add_to,
    add_to_doubles,
    aligned_empty,
    at_least,
    at_most,
    exp,
    if_negative,
    load,
    log1p,
    store,
    zeros,
)

# Each column's sums over rows: residual * x, weight * x, and weight * x^2.
SCORE, WEIGHT, INFORMATION = 0, 1, 2

_BATCH = 64  # rows whose losses are summed in the lanes' own precision before moving to double
_FEW_EVENTS = 1e5
_LARGEST_EXPONENT = 40.0  # keeps single precision clear of overflow and of slow subnormals


class FitRows(NamedTuple):
    """The rows that a model is fitted to, in ascending order."""

    rows: Integers
    y: Floats
    offset: Floats
    folds: Integers
    logistic: bool


class Evaluation(NamedTuple):
    sums: Floats  # by column asked for, kind of sum and lane
    totals: Floats  # the same for the intercept
    loss: Floats  # by lane: minus the log-likelihood, less the terms in y alone
    held_out_loss: Floats
    weights: Floats  # by row of the design, in the last lane


class _Tiled(NamedTuple):
    """The rows that are fitted and those that are not, each by its place in its tile."""

    starts: Integers
    places: Integers
    y: Floats
    offset: Floats
    folds: Integers
    absent_starts: Integers
    absent_places: Integers


class Likelihood:
    """Lane k leaves out fold k, so the last lane, which has no fold, sees all rows.

    A lane that is not `used` sees none.
    """

    def __init__(self, design: DesignMatrix, sample: FitRows, used: Flags) -> None:
        width, self._entries, self._logistic = len(used), design.entries, sample.logistic
        # Residuals, and predictors that then give way to weights.
        self._residuals, self._weights = aligned_empty((2, TILE), width)
        self._training = aligned_empty((width,), width)
        self._training[:] = used * (1 - np.eye(width)) if width > 1 else 1
        absent = np.ones(design.n_rows, bool)
        absent[sample.rows] = False
        edges = np.arange(0, design.n_rows + TILE, TILE)
        present, absent_ = (
            (rows.searchsorted(edges), rows.astype(np.uint16) & np.uint16(TILE - 1))
            for rows in (sample.rows, np.flatnonzero(absent))
        )
        y, offset = (each.astype(self._weights.dtype) for each in (sample.y, sample.offset))
        self._rows = _Tiled(*present, y, offset, sample.folds, *absent_)
        self._observed = aligned_empty((0,), width)

    def at(
        self, used: Integers, coefficients: Floats, intercepts: Floats, asked: Integers
    ) -> Evaluation:
        """`coefficients` are those of the columns `used`; all others are zero.

        A Poisson score is a column's observed events less its weight. So once all columns have been
        asked for, later passes sum the weights alone.
        """
        width, non_zero = len(intercepts), coefficients.any(axis=1)
        in_lanes = aligned_empty((int(non_zero.sum()) + 1,), width)
        in_lanes[:-1], in_lanes[-1] = coefficients[non_zero], intercepts
        result = Evaluation(
            aligned_empty((len(asked), 3), width),
            np.zeros((3, width)),
            np.zeros(width),
            np.zeros(width),
            np.zeros(self._entries.n_rows, np.float32),
        )
        _evaluate(
            self._entries,
            self._rows,
            self._logistic,
            used[non_zero],
            in_lanes,
            asked,
            self._observed,
            self._training,
            self._residuals,
            self._weights,
            result,
        )
        is_whole = len(asked) == self._entries.n_columns
        if is_whole and not len(self._observed) and self._has_few_events(result):
            self._observed = aligned_empty((len(asked),), width)
            self._observed[asked] = result.sums[:, SCORE] + result.sums[:, WEIGHT]
        return result

    def _has_few_events(self, result: Evaluation) -> bool:
        """With many, observed or expected, the difference of two large sums would lose digits."""
        return not self._logistic and np.abs(result.totals).max() < _FEW_EVENTS


@kernel(error_model="numpy")
def _evaluate(
    entries: Entries,
    rows: _Tiled,
    logistic: bool,
    used: Integers,
    coefficients: Floats,
    asked: Integers,
    observed: Floats,
    training: Floats,
    residuals: Floats,
    weights: Floats,
    result: Evaluation,
) -> None:
    sums, scores_too, nothing = result.sums, not len(observed), zeros(weights)
    for k in range(3 * len(asked)):
        store(sums, k, nothing)
    for tile in range(len(rows.starts) - 1):
        left = entries.n_rows - tile * TILE
        for row in range(TILE if left > TILE else left):
            store(weights, row, load(coefficients, len(used)))
        _predict(entries, tile, used, coefficients, weights)
        _compare(rows, tile, logistic, scores_too, training, residuals, weights, result)
        for k in range(rows.absent_starts[tile], rows.absent_starts[tile + 1]):
            store(residuals, rows.absent_places[k], nothing)
            store(weights, rows.absent_places[k], nothing)
        _accumulate(entries, tile, asked, weights, True, sums)
        if scores_too:  # apart, since the cache holds only one of the two
            _accumulate(entries, tile, asked, residuals, False, sums)
    if not scores_too:
        for k in range(len(asked)):
            store(sums, 3 * k + SCORE, load(observed, asked[k]) - load(sums, 3 * k + WEIGHT))


@kernel(error_model="numpy")
def _predict(
    entries: Entries, tile: int, used: Integers, coefficients: Floats, predictors: Floats
) -> None:
    one_starts, one_rows, other_starts, other_rows, other_values, _, n_columns = entries
    for k in range(len(used)):
        cell, coefficient = tile * n_columns + used[k], load(coefficients, k)
        for entry in range(one_starts[cell], one_starts[cell + 1]):
            add_to(predictors, one_rows[entry], coefficient)
        for entry in range(other_starts[cell], other_starts[cell + 1]):
            add_to(predictors, other_rows[entry], coefficient * other_values[entry])


@kernel(error_model="numpy")
def _compare(
    rows: _Tiled,
    tile: int,
    logistic: bool,
    scores_too: bool,
    training: Floats,
    residuals: Floats,
    weights: Floats,
    result: Evaluation,
) -> None:
    """Turn a tile's predictors, in `weights`, into residuals and weights, and add up the losses."""
    starts, places, y, offset, folds, _, _ = rows
    last, by_row = starts[tile + 1], result.weights[tile * TILE :]
    for start in range(starts[tile], last, _BATCH):
        trained_loss = held_out_loss = all_residuals = all_weights = zeros(training)
        batch = range(
            np.uint64(start), np.uint64(start + _BATCH if start + _BATCH < last else last)
        )
        for i in batch:
            predictor = load(weights, places[i]) + offset[i]
            if logistic:
                sign = 2.0 * y[i] - 1.0
                margin = predictor * sign
                odds = exp(at_least(at_most(margin, 0.0 - margin), -_LARGEST_EXPONENT))
                likelier = 1.0 / (1.0 + odds)
                residual = if_negative(margin, likelier, odds * likelier) * sign
                weight = odds * likelier * likelier
                loss = log1p(odds) - at_most(margin, 0.0)
            else:
                weight = exp(at_most(at_least(predictor, -_LARGEST_EXPONENT), _LARGEST_EXPONENT))
                residual = y[i] - weight
                loss = weight - predictor * y[i]
            trains = load(training, folds[i])
            residual, weight, trained = residual * trains, weight * trains, loss * trains
            store(weights, places[i], weight)
            if scores_too:
                store(residuals, places[i], residual)
            all_residuals, all_weights = all_residuals + residual, all_weights + weight
            trained_loss, held_out_loss = trained_loss + trained, held_out_loss + (loss - trained)
        for i in batch:
            by_row[places[i]] = weights[places[i], -1]
        add_to_doubles(result.totals, SCORE, all_residuals)
        add_to_doubles(result.totals, WEIGHT, all_weights)
        add_to_doubles(result.totals, INFORMATION, all_weights)
        add_to_doubles(result.loss, 0, trained_loss)
        add_to_doubles(result.held_out_loss, 0, held_out_loss)


@kernel(error_model="numpy")
def _accumulate(
    entries: Entries, tile: int, asked: Integers, by_row: Floats, are_weights: bool, sums: Floats
) -> None:
    one_starts, one_rows, other_starts, other_rows, other_values, _, n_columns = entries
    for k in range(len(asked)):
        cell, total = np.uint64(tile * n_columns + asked[k]), zeros(by_row)
        following = cell + np.uint64(1)
        for entry in range(one_starts[cell], one_starts[following]):
            total = total + load(by_row, one_rows[entry])
        squared = total
        for entry in range(other_starts[cell], other_starts[following]):
            product = load(by_row, other_rows[entry]) * other_values[entry]
            total, squared = total + product, squared + product * other_values[entry]
        if are_weights:
            add_to(sums, 3 * k + WEIGHT, total)
            add_to(sums, 3 * k + INFORMATION, squared)
        else:
            add_to(sums, 3 * k + SCORE, total)
