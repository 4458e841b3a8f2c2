"""The pass over the data, which gives the likelihood and its derivatives in every lane at once."""

from typing import NamedTuple

import numpy as np

from ohdsi_lite.core import Floats, Integers
from ohdsi_lite.stats.compiled import kernel
from ohdsi_lite.stats.lasso.design import Design, Entries
from ohdsi_lite.stats.lasso.lanes import (
    add_to,
    add_to_doubles,
    aligned_zeros,
    exp,
    if_negative,
    load,
    log1p,
    store,
)

# Each column's sums over rows: residual * x, weight * x, and weight * x^2.
SCORE, WEIGHT, INFORMATION = 0, 1, 2

_BATCH = 64  # rows that go through each stage together, so that their latencies overlap
_SPAN = 256 * _BATCH  # rows summed in the lanes' own precision before moving to double
_LARGEST_EXPONENT = 40.0  # keeps single precision clear of overflow and of slow subnormals


class Sample(NamedTuple):
    """The rows that a model is fitted to."""

    rows: Integers
    y: Floats
    offset: Floats
    folds: Integers
    logistic: bool


class Evaluation(NamedTuple):
    sums: Floats  # by column, kind of sum and lane; the last column is the intercept's
    loss: Floats  # by lane: minus the log-likelihood, less the terms in y alone
    held_out_loss: Floats
    weights: Floats  # by row, in the last lane


class Likelihood:
    """Lane k leaves out fold k, so the last lane, which has no fold, sees all rows."""

    def __init__(self, design: Design, sample: Sample, width: int) -> None:
        self._entries, self._sample = design.entries, sample
        self._coefficients = aligned_zeros((design.n_columns + 1,), width)
        self._partial_sums = aligned_zeros((2, design.n_columns + 1, 2), width)
        self._batch = aligned_zeros((2 * _BATCH + 2,), width)
        self._training = aligned_zeros((width,), width)
        self._training[:] = 1 - np.eye(width) if width > 1 else 1

    def at(self, coefficients: Floats) -> Evaluation:
        self._coefficients[:] = coefficients
        width = coefficients.shape[1]
        result = Evaluation(
            np.zeros((len(coefficients), 3, width)),
            np.zeros(width),
            np.zeros(width),
            np.empty(len(self._sample.rows)),
        )
        _evaluate(
            self._entries,
            self._sample,
            self._coefficients,
            self._training,
            self._batch,
            self._partial_sums,
            result,
        )
        return result


@kernel(error_model="numpy")
def _evaluate(
    entries: Entries,
    sample: Sample,
    coefficients: Floats,
    training: Floats,
    batch: Floats,
    partial_sums: Floats,
    result: Evaluation,
) -> None:
    n_rows, width = len(sample.rows), coefficients.shape[1]
    for start in range(0, n_rows, _BATCH):
        stop = start + _BATCH if start + _BATCH < n_rows else n_rows
        _predict(entries, sample, start, stop, coefficients, batch)
        _compare(sample, start, stop, training, batch)
        _accumulate(entries, sample, start, stop, batch, partial_sums)
        for i in range(start, stop):
            result.weights[i] = batch[_BATCH + i - start, width - 1]
        for lane in range(width):
            result.loss[lane] += batch[2 * _BATCH, lane]
            result.held_out_loss[lane] += batch[2 * _BATCH + 1, lane]
        if stop % _SPAN == 0 or stop == n_rows:
            _move_sums(partial_sums, result.sums)


@kernel(error_model="numpy")
def _predict(
    entries: Entries, sample: Sample, start: int, stop: int, coefficients: Floats, batch: Floats
) -> None:
    """Put the rows' linear predictors in the batch."""
    one_starts, one_columns, other_starts, other_columns, other_values = entries
    rows, offset = sample.rows, sample.offset
    intercept = load(coefficients, len(coefficients) - 1)
    for i in range(start, stop):
        row = rows[i]
        total = intercept + offset[i]
        for entry in range(one_starts[row], one_starts[row + 1]):
            total = total + load(coefficients, one_columns[entry])
        for entry in range(other_starts[row], other_starts[row + 1]):
            total = total + load(coefficients, other_columns[entry]) * other_values[entry]
        store(batch, i - start, total)


@kernel(error_model="numpy")
def _compare(sample: Sample, start: int, stop: int, training: Floats, batch: Floats) -> None:
    """Turn the batch's predictors into residuals, then weights, then the two summed losses."""
    _, y, _, folds, logistic = sample
    trained_loss = held_out_loss = load(training, 0) * 0.0
    for i in range(start, stop):
        predictor = load(batch, i - start)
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
        store(batch, i - start, residual * trains)
        store(batch, _BATCH + i - start, weight * trains)
        trained_loss = trained_loss + loss * trains
        held_out_loss = held_out_loss + loss * (1.0 - trains)
    store(batch, 2 * _BATCH, trained_loss)
    store(batch, 2 * _BATCH + 1, held_out_loss)


@kernel(error_model="numpy")
def _accumulate(
    entries: Entries, sample: Sample, start: int, stop: int, batch: Floats, sums: Floats
) -> None:
    """Add the batch to its columns' sums.

    `sums[0]` has the score and the weight of the ones, which is all that most columns need and so
    is kept compact for the cache. `sums[1]` has the weight and information of other values.
    """
    one_starts, one_columns, other_starts, other_columns, other_values = entries
    rows, others = sample.rows, 2 * sums.shape[1]
    for i in range(start, stop):
        row = rows[i]
        residual, weight = load(batch, i - start), load(batch, _BATCH + i - start)
        add_to(sums, others - 2, residual)  # the intercept
        add_to(sums, others - 1, weight)
        for entry in range(one_starts[row], one_starts[row + 1]):
            at = 2 * np.int64(one_columns[entry])
            add_to(sums, at, residual)
            add_to(sums, at + 1, weight)
        for entry in range(other_starts[row], other_starts[row + 1]):
            at, value = 2 * np.int64(other_columns[entry]), other_values[entry]
            add_to(sums, at, residual * value)
            add_to(sums, others + at, weight * value)
            add_to(sums, others + at + 1, weight * (value * value))


@kernel(error_model="numpy")
def _move_sums(partial_sums: Floats, sums: Floats) -> None:
    others = 2 * len(sums)
    for column in range(len(sums)):
        at, to = 2 * column, 3 * column
        ones = load(partial_sums, at + 1)
        add_to_doubles(sums, to + SCORE, load(partial_sums, at))
        add_to_doubles(sums, to + WEIGHT, ones + load(partial_sums, others + at))
        add_to_doubles(sums, to + INFORMATION, ones + load(partial_sums, others + at + 1))
        for part in (at, at + 1, others + at, others + at + 1):
            store(partial_sums, part, if_negative(ones, 0.0, 0.0))  # zero, even after an overflow
