"""Covariates that a study names itself: numbers, categories and flags, with missing values.

An id follows the covariate's name alone, so it is the same at every site, and neither an id nor a
name says what else the data hold. A number is one column. Only a model sees it as several.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import pandas as pd
from scipy import sparse

from ohdsi_lite.cdm.covariates.catalogue import FLAG, MISSING, NUMBER, own_id
from ohdsi_lite.cdm.covariates.matrix import Covariates, indicators
from ohdsi_lite.core import Floats, Integers

# A model's curve may bend at these centiles, and is level beyond the outer two.
CENTILES = (0.1, 5, 25, 50, 75, 95, 99.9)
_MEDIAN = CENTILES.index(50)
CODE = "Code: "  # leads the name of a covariate from a table of codes


def named(
    matrix: sparse.csc_array, names: Sequence[str], source: str | None, analysis: int = FLAG
) -> Covariates:
    """`source` is what the study calls these columns together."""
    reference = {
        "covariate_id": np.array([own_id(name, analysis) for name in names], np.int64),
        "covariate_name": pd.Series(names, dtype=object),
        "analysis_id": analysis,
        "concept_id": 0,
        "is_binary": analysis != NUMBER,
        "source": pd.Series([source] * len(names), dtype=object),
    }
    return Covariates(matrix.astype(np.float32, copy=False), pd.DataFrame(reference))


def from_numbers(name: str, values: Floats) -> Iterator[Covariates]:
    """NaN is missing. Numbers that are all 0 or 1 make a flag."""
    known = ~np.isnan(values)
    if not known.any():
        return
    is_flag = bool(((values == 0) | (values == 1))[known].all())
    column = _sparse([np.where(known, values, 0).astype(np.float32)])
    yield named(column, [name], name, FLAG if is_flag else NUMBER)
    if not known.all():
        lacking = named(_sparse([~known]), [name], name, MISSING)
        lacking.reference["covariate_name"] = f"{name}: missing"
        yield lacking


def from_levels(name: str, codes: Integers, levels: Sequence[str]) -> Covariates:
    """A code of -1 is missing, which is one more level."""
    labels = np.array([f"{name}: {level}" for level in (*levels, "missing")], object)
    columns, used = pd.factorize(codes)
    names, merged = np.unique(labels[used], return_inverse=True)
    matrix = indicators(np.arange(codes.size), merged[columns], (codes.size, names.size))
    return named(matrix, names.tolist(), name)


def joined(blocks: Sequence[Covariates]) -> Covariates:
    """Side by side, in the order given."""
    filled = [each for each in blocks if len(each.reference)] or blocks[:1]
    if len(filled) == 1:
        return filled[0]
    matrix = sparse.hstack([each.matrix for each in filled], format="csc", dtype=np.float32)
    return Covariates(matrix, pd.concat([each.reference for each in filled], ignore_index=True))


def model_terms(covariates: Covariates, rows: Integers) -> Covariates:
    """With each number as a line and the ramps that bend it, from the values of `rows`.

    A missing value sits at the median, from where its own covariate moves it. The line's `unit`
    is twice its SD, which gives it a flag's penalty however long its tails are.
    """
    is_number = covariates.reference.analysis_id == NUMBER
    if not is_number.any():
        return covariates
    blocks = [covariates.of_columns(~is_number)]
    for place in np.flatnonzero(is_number).tolist():
        values = covariates.values_of(place)
        known = values[rows][~np.isnan(values[rows])]
        if not known.size or known.min() == known.max():
            continue
        knots = np.percentile(known, CENTILES, method="inverted_cdf")
        if knots[0] == knots[-1]:
            knots[[0, -1]] = known.min(), known.max()
        median = knots[_MEDIAN]
        values = np.where(np.isnan(values), median, values)
        line = np.clip(values, knots[0], knots[-1]) - median
        pieces = np.flatnonzero(np.diff(knots) > 0)
        own = covariates.reference.iloc[[place] * (1 + pieces.size * (pieces.size > 1))]
        name = own.covariate_name.iloc[0]
        bends = [f"{name}, centiles {CENTILES[n]:g} to {CENTILES[n + 1]:g}" for n in pieces]
        columns = [line, *_ramps(values, np.unique(knots), median)][: len(own)]
        own = own.assign(
            covariate_name=[name, *bends][: len(own)],
            unit=[2 * line[rows].std(), *[np.nan] * (len(own) - 1)],
        )
        blocks.append(Covariates(_sparse(columns), own))
    return joined(blocks)


def _sparse(columns: Sequence[Floats]) -> sparse.csc_array:
    rows = [np.flatnonzero(column).astype(np.int32) for column in columns]
    values = np.concatenate([c[r] for c, r in zip(columns, rows, strict=True)], dtype=np.float32)
    starts = np.cumsum([0, *map(len, rows)], dtype=np.int32)
    return sparse.csc_array((values, np.concatenate(rows), starts), (len(columns[0]), len(rows)))


def _ramps(x: Floats, knots: Floats, centre: float) -> list[Floats]:
    """A linear spline: for each piece between knots, the share of it from `centre`, a knot, to x.

    Most rows are 0 in most pieces, and each rises with x, so an L1 penalty favours a level curve.
    """
    return [
        np.clip((x - low) / (high - low), 0, 1) - (high <= centre) for low, high in pairwise(knots)
    ]
