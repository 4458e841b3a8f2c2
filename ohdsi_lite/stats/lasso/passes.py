"""The pass over the data, which gives the likelihood and its derivatives in every lane at once.

It goes tile by tile and then column by column, so it costs only the columns that it is asked for.
"""

from typing import NamedTuple

import numpy as np

from ohdsi_lite.core import Floats, Integers
from ohdsi_lite.stats.compiled import kernel
from ohdsi_lite.stats.lasso.design import TILE, DesignMatrix, Entries
from ohdsi_lite.stats.lasso.lanes import (
    add_to,
    add_to_doubles,
    aligned_zeros,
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


class Likelihood:
    """Lane k leaves out fold k, so the last lane, which has no fold, sees all rows."""

    def __init__(self, design: DesignMatrix, sample: FitRows, width: int) -> None:
        self._entries, self._sample = design.entries, sample
        self._tile_starts = np.searchsorted(sample.rows, np.arange(0, design.n_rows + TILE, TILE))
        self._predictors = aligned_zeros((TILE,), width)
        self._derivatives = aligned_zeros((2, TILE), width)  # the rows' residuals, then weights
        self._observed: Floats | None = None
        self._training = aligned_zeros((width,), width)
        self._training[:] = 1 - np.eye(width) if width > 1 else 1

    def at(
        self, used: Integers, coefficients: Floats, intercepts: Floats, asked: Integers
    ) -> Evaluation:
        """`coefficients` are those of the columns `used`; all others are zero.

        A Poisson score is a column's observed events less its weight. So once all columns have been
        asked for, later passes sum the weights alone.
        """
        width, non_zero = len(intercepts), coefficients.any(axis=1)
        in_lanes = aligned_zeros((int(non_zero.sum()) + 1,), width)
        in_lanes[:-1], in_lanes[-1] = coefficients[non_zero], intercepts
        result = Evaluation(
            np.zeros((len(asked), 3, width)),
            np.zeros((3, width)),
            np.zeros(width),
            np.zeros(width),
            np.zeros(self._entries.n_rows),
        )
        _evaluate(
            self._entries,
            self._sample,
            self._tile_starts,
            used[non_zero],
            in_lanes,
            asked,
            self._observed is None,
            self._training,
            self._predictors,
            self._derivatives,
            result,
        )
        score, weight = result.sums[:, SCORE], result.sums[:, WEIGHT]
        if self._observed is not None:
            np.subtract(self._observed[asked], weight, out=score)
        elif self._has_few_events(result) and len(asked) == self._entries.n_columns:
            self._observed = (score + weight)[np.argsort(asked)]
        return result

    def _has_few_events(self, result: Evaluation) -> bool:
        """With many, observed or expected, the difference of two large sums would lose digits."""
        return not self._sample.logistic and np.abs(result.totals).max() < _FEW_EVENTS


@kernel(error_model="numpy")
def _evaluate(
    entries: Entries,
    sample: FitRows,
    tile_starts: Integers,
    used: Integers,
    coefficients: Floats,
    asked: Integers,
    scores_too: bool,
    training: Floats,
    predictors: Floats,
    derivatives: Floats,
    result: Evaluation,
) -> None:
    for tile in range(len(tile_starts) - 1):
        for row in range(TILE):
            store(predictors, row, load(coefficients, len(used)))
            store(derivatives, row, zeros(derivatives))
            store(derivatives, TILE + row, zeros(derivatives))
        _predict(entries, tile, used, coefficients, predictors)
        for start in range(tile_starts[tile], tile_starts[tile + 1], _BATCH):
            last = tile_starts[tile + 1]
            stop = start + _BATCH if start + _BATCH < last else last
            _compare(sample, start, stop, training, predictors, derivatives, result)
        _accumulate(entries, tile, asked, scores_too, derivatives, result.sums)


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
    sample: FitRows,
    start: int,
    stop: int,
    training: Floats,
    predictors: Floats,
    derivatives: Floats,
    result: Evaluation,
) -> None:
    """Turn some rows' predictors into residuals and weights, and add up their losses."""
    rows, y, offset, folds, logistic = sample
    trained_loss = held_out_loss = residuals = weights = zeros(training)
    for i in range(start, stop):
        row = rows[i] % TILE
        predictor = load(predictors, row) + offset[i]
        if logistic:
            sign = 2.0 * y[i] - 1.0
            margin = predictor * sign
            exponent = if_negative(margin, margin, 0.0 - margin)
            odds = exp(if_negative(exponent + _LARGEST_EXPONENT, -_LARGEST_EXPONENT, exponent))
            likelier = 1.0 / (1.0 + odds)
            residual = if_negative(margin, likelier, odds * likelier) * sign
            weight = odds * likelier * likelier
            loss = log1p(odds) - if_negative(margin, margin, 0.0)
        else:
            exponent = if_negative(predictor + _LARGEST_EXPONENT, -_LARGEST_EXPONENT, predictor)
            weight = exp(if_negative(exponent - _LARGEST_EXPONENT, exponent, _LARGEST_EXPONENT))
            residual = y[i] - weight
            loss = weight - predictor * y[i]
        trains = load(training, folds[i])
        store(derivatives, row, residual * trains)
        store(derivatives, TILE + row, weight * trains)
        residuals, weights = residuals + residual * trains, weights + weight * trains
        trained_loss = trained_loss + loss * trains
        held_out_loss = held_out_loss + loss * (1.0 - trains)
    for i in range(start, stop):
        result.weights[rows[i]] = derivatives[1, rows[i] % TILE, -1]
    add_to_doubles(result.totals, SCORE, residuals)
    add_to_doubles(result.totals, WEIGHT, weights)
    add_to_doubles(result.totals, INFORMATION, weights)
    add_to_doubles(result.loss, 0, trained_loss)
    add_to_doubles(result.held_out_loss, 0, held_out_loss)


@kernel(error_model="numpy")
def _accumulate(
    entries: Entries,
    tile: int,
    asked: Integers,
    scores_too: bool,
    derivatives: Floats,
    sums: Floats,
) -> None:
    one_starts, one_rows, other_starts, other_rows, other_values, _, n_columns = entries
    for k in range(len(asked)):
        cell = tile * n_columns + asked[k]
        score = weight = zeros(derivatives)
        if scores_too:
            for entry in range(one_starts[cell], one_starts[cell + 1]):
                row = np.int64(one_rows[entry])
                score = score + load(derivatives, row)
                weight = weight + load(derivatives, TILE + row)
        else:
            for entry in range(one_starts[cell], one_starts[cell + 1]):
                weight = weight + load(derivatives, TILE + np.int64(one_rows[entry]))
        information = weight
        for entry in range(other_starts[cell], other_starts[cell + 1]):
            row, value = np.int64(other_rows[entry]), other_values[entry]
            weighted = load(derivatives, TILE + row) * value
            score = score + load(derivatives, row) * value
            weight, information = weight + weighted, information + weighted * value
        add_to_doubles(sums, 3 * k + SCORE, score)
        add_to_doubles(sums, 3 * k + WEIGHT, weight)
        add_to_doubles(sums, 3 * k + INFORMATION, information)
