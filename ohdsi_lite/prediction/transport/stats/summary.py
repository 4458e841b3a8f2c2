"""What is told of a target whose rows cannot be shared."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ohdsi_lite.core import Floats
from ohdsi_lite.errors import InputError
from ohdsi_lite.prediction.stats.coarsening import to_step
from ohdsi_lite.prediction.transport.stats.sample import MAX_LEVELS, YES_NO, holds_concepts

MIN_CELL_COUNT = 5
MAX_SPREAD_OF_FEW = 0.9


@dataclass(frozen=True)
class Moments:
    mean: float
    sd: float


Shares = dict[str, float]


@dataclass(frozen=True)
class TargetSummary:
    """A yes-or-no covariate has the levels "0" and "1"."""

    n: int
    covariates: dict[str, Moments | Shares]


def summarise_target(
    people: pd.DataFrame, *, weight: str | None = None, min_cell_count: int = MIN_CELL_COUNT
) -> TargetSummary:
    """Summarise every column but `weight`, over the values that are not missing.

    Text, categories, concept ids and columns of 0 and 1 give shares. No extreme value is kept, and
    a level with fewer than `min_cell_count` people is told as if it had half that many.
    """
    weights = np.ones(len(people)) if weight is None else people[weight].to_numpy(np.float64)
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise InputError(f"{weight} must be 0 or more in every row.")
    people, weights = people[weights > 0], weights[weights > 0]
    columns = {str(name): values for name, values in people.items() if name != weight}
    fewest = max(min_cell_count, 2)
    if scarce := [name for name, values in columns.items() if values.count() < fewest]:
        raise InputError(
            f"{name} is known for fewer than {fewest} people, too few to summarise. Leave it out."
            for name in scarce
        )
    covariates: dict[str, Moments | Shares] = {}
    for name, column in columns.items():
        values, known_weight = column.dropna(), weights[column.notna()]
        values = values.infer_objects()
        if holds_concepts(name) or not pd.api.types.is_numeric_dtype(values):
            labels = values.astype(str).str.strip().to_numpy(str)
            covariates[name] = _shares(name, labels, known_weight, min_cell_count)
        elif np.isin(numbers := values.to_numpy(np.float64), (0, 1)).all():
            shares = _shares(name, numbers.astype(int).astype(str), known_weight, min_cell_count)
            covariates[name] = dict.fromkeys(YES_NO, 0.0) | shares
        elif not np.isfinite(numbers).all():
            raise InputError(f"{name} has an infinite value. Correct it.")
        elif _rests_on(numbers, min_cell_count - 1):
            raise InputError(
                f"The mean and SD of {name} would show the values of too few people. "
                "Cap its extremes, take its logarithm, or leave it out."
            )
        else:
            covariates[name] = Moments(*mean_and_sd(numbers, known_weight))
    return TargetSummary(len(people), covariates)


def coarse_moments(told: Moments, people: int, minimum: int = MIN_CELL_COUNT) -> Moments:
    """In steps that the minimum of people would make, so that two summaries show nobody between."""
    step = minimum * told.sd / max(people, 2 * minimum)
    return Moments(to_step(told.mean, step), to_step(told.sd, step))


def mean_and_sd(values: Floats, weight: Floats) -> tuple[float, float]:
    mean = float(np.average(values, weights=weight))
    variance = np.average((values - mean) ** 2, weights=weight)
    return mean, math.sqrt(variance * values.size / max(values.size - 1, 1))


def _rests_on(values: Floats, few: int) -> bool:
    """Whether that few people hold nearly all the spread about the median."""
    squares = np.sort((values - np.median(values)) ** 2)[::-1]
    return bool(squares[:few].sum() > MAX_SPREAD_OF_FEW * squares.sum())


def _shares(name: str, labels: NDArray[np.str_], weight: Floats, min_cell_count: int) -> Shares:
    levels, codes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    shares = np.bincount(codes, weight) / weight.sum()
    small = counts < min_cell_count
    shares[small] = min_cell_count / 2 / labels.size
    # The largest level takes up the difference, so that no small count follows by subtraction.
    largest = np.argmax(counts)
    shares[largest] += 1 - shares.sum()
    if levels.size > MAX_LEVELS or small.all() or shares[largest] <= 0:
        raise InputError(
            f"{name} has too few people in its {levels.size:,} levels to summarise. "
            "Merge levels, or leave it out."
        )
    return dict(zip(levels.tolist(), shares.tolist(), strict=True))
