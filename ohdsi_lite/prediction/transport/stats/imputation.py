"""Multiple imputation by chained equations."""

from dataclasses import replace

import numpy as np
from scipy.special import expit

from ohdsi_lite.core import Floats
from ohdsi_lite.prediction.transport.stats.fitting import Regression
from ohdsi_lite.prediction.transport.stats.sample import RISK, Sample, by_name, indicators, log_odds

ROUNDS = 10
DONORS = 5


def impute(sample: Sample, rng: np.random.Generator) -> Sample:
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
    weight = rng.exponential(size=values.size)
    drawn = np.linalg.solve(model.information(weight), (weight * values) @ model.rows)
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
