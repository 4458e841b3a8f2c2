"""Missing data: covariates are imputed by chained equations, and lost outcomes weighted for."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import expit

from ohdsi_lite.core import Floats, Integers
from ohdsi_lite.prediction.stats.cox import CoxModel
from ohdsi_lite.prediction.stats.follow_up import FollowUp
from ohdsi_lite.prediction.transport.stats.sample import (
    RISK,
    PersonRows,
    Term,
    by_name,
    design,
    indicators,
    log_odds,
)
from ohdsi_lite.stats.newton import Derivatives, Regression, maximise
from ohdsi_lite.stats.splines import quantile_knots, spline_terms

ROUNDS = 10
DONORS = 5
KNOTS = 4
LOSSES_A_TERM = 10
# On standardised terms. It settles those that are redundant, or mark people who are never lost.
RIDGE = 0.25
_LARGEST_LOG_WEIGHT = 30.0


def impute(sample: PersonRows, rng: np.random.Generator) -> PersonRows:
    """One completed copy. The outcome, the risk and the survey weight help to predict."""
    gaps = {name: np.isnan(sample.columns[name]) for name in by_name(sample.columns)}
    gaps = {name: missing for name, missing in gaps.items() if missing.any()}
    filled = {name: values.copy() for name, values in sample.columns.items()}
    for name, missing in gaps.items():
        filled[name][missing] = rng.choice(filled[name][~missing], missing.sum())
    helpers = [np.nan_to_num(sample.outcome), np.log(sample.weight), 1.0 * sample.lost]

    def predictors(name: str) -> Floats:
        if name in sample.levels:
            return indicators(filled[name], sample.levels[name])
        return log_odds(filled[name]) if name == RISK else filled[name]

    for _ in range(ROUNDS if len(gaps) > 1 else 1):
        for name, missing in gaps.items():
            others = np.column_stack(
                helpers + [predictors(other) for other in by_name(filled) if other != name]
            )
            draw = _draw_levels if name in sample.levels else _draw_numbers
            filled[name][missing] = draw(
                others[~missing], filled[name][~missing], others[missing], rng
            )
    return replace(sample, columns=filled)


def _draw_numbers(
    known: Floats, values: Floats, wanted: Floats, rng: np.random.Generator
) -> Floats:
    """Predictive mean matching: each gap takes a value that somebody like it has."""
    model = Regression(known)
    fitted = model.rows @ model.linear(values)
    # A fit to a Bayesian bootstrap of the rows carries the uncertainty of the coefficients.
    drawn = model.linear(values, rng.exponential(size=values.size))
    aim = model.standardised(wanted) @ drawn

    order = np.argsort(fitted, kind="stable")
    ranked, width = fitted[order], min(2 * DONORS, values.size)
    first = (np.searchsorted(ranked, aim) - DONORS).clip(0, values.size - width)
    around = first[:, None] + np.arange(width)
    nearest = np.argsort(np.abs(ranked[around] - aim[:, None]), axis=1, kind="stable")
    gap = np.arange(aim.size)
    donor = around[gap, nearest[gap, rng.integers(min(DONORS, width), size=aim.size)]]
    # With only categories to predict from, many tie, and all of them are equally near.
    tied = [np.searchsorted(ranked, ranked[donor], side) for side in ("left", "right")]
    return values[order[rng.integers(tied[0], tied[1])]]


def _draw_levels(known: Floats, values: Floats, wanted: Floats, rng: np.random.Generator) -> Floats:
    """A logistic draw for each level in turn, among those who have no earlier one."""
    *earlier, last = np.unique(values)
    drawn = np.full(len(wanted), last)
    for level in earlier:
        left = values >= level
        model = Regression(known[left])
        fit = model.logistic(1.0 * (values[left] == level), rng.exponential(size=left.sum()))
        chosen = rng.random(drawn.size) < expit(model.standardised(wanted) @ fit)
        drawn[chosen & (drawn == last)] = level
    return drawn


class LossWeights:
    """A Cox model of being lost before the horizon, on the terms and the log odds of the risk."""

    def __init__(self, terms: Sequence[Term], source: PersonRows) -> None:
        self._source, self._lost = source, source.lost
        if not self._lost.any():
            return
        assert source.time is not None
        # Whoever has the event or dies at the time of a loss was not at risk of that loss.
        self._turn = 2.0 * np.unique(source.time, return_inverse=True)[1] + self._lost
        self._terms = _standardised_terms(terms, source)
        cox, size = self._cox(np.arange(len(source))), len(self._terms)
        self._fit = maximise(lambda at: _penalised(cox, at), np.zeros(size), np.ones(size))
        self._weights = self._inverse_chance(cox, self._fit.coefficients)

    def weights(self) -> Floats:
        """0 for the lost, and for the rest one over the chance of being followed as long."""
        return self._weights if self._lost.any() else self._source.weight

    def redraw(self, rng: np.random.Generator) -> Floats:
        """The weights in one bootstrap sample, to which the model takes one step of Newton's."""
        counts = self._source.redraw(rng)
        if not counts[self._lost].any():
            return counts * self._source.weight * ~self._lost
        cox = self._cox(np.repeat(np.arange(counts.size), counts.astype(np.int64)))
        step = self._fit.covariance @ _penalised(cox, self._fit.coefficients)[1]
        return counts * self._inverse_chance(cox, self._fit.coefficients + step)

    def _cox(self, rows: Integers) -> CoxModel:
        return CoxModel(
            FollowUp(self._turn[rows], self._lost[rows]), self._terms.take(rows, axis=1)
        )

    def _inverse_chance(self, cox: CoxModel, coefficients: Floats) -> Floats:
        relative = np.exp(coefficients @ self._terms - coefficients @ cox.means)
        hazard = cox.baseline(coefficients).at(self._turn) * relative
        return np.exp(np.minimum(hazard, _LARGEST_LOG_WEIGHT)) * ~self._lost


def _standardised_terms(terms: Sequence[Term], source: PersonRows) -> Floats:
    """Numbers may bend, where the losses are enough to show it."""
    lines = [*design(terms, source)[1].T, *source.of_loss]
    if RISK in source.columns:
        lines.append(log_odds(source.columns[RISK]))
    numbers = (x for x in lines if np.unique(x).size > KNOTS)
    bends = [bend for x in numbers for bend in spline_terms(x, quantile_knots(x, KNOTS))[1:]]
    if source.lost.sum() >= LOSSES_A_TERM * (len(lines) + len(bends)):
        lines += bends
    # The row of ones has no effect, and leaves a term where nothing else varies.
    return Regression(np.column_stack(lines)).rows.T


def _penalised(cox: CoxModel, coefficients: Floats) -> Derivatives:
    value, gradient, information = cox.derivatives(coefficients)
    return (
        value - RIDGE * float(coefficients @ coefficients) / 2,
        gradient - RIDGE * coefficients,
        information + RIDGE * np.eye(coefficients.size),
    )
