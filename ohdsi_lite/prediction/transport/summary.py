"""The summary of a target whose rows cannot be shared: making, writing and reading it."""

import math
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ohdsi_lite.core import Floats
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.documents import write_csv
from ohdsi_lite.io.table import header_key, read_table
from ohdsi_lite.prediction.people import level_key
from ohdsi_lite.prediction.stats.coarsening import MIN_CELL_COUNT, to_step
from ohdsi_lite.prediction.transport.stats.sample import (
    MAX_LEVELS,
    YES_NO,
    Moments,
    Shares,
    TargetSummary,
    holds_concepts,
    mean_and_sd,
)

MAX_SPREAD_OF_FEW = 0.9
MAX_ROUNDING = 0.02  # of the sum of a covariate's shares
MAX_LOG = 10.0


def summarise_target(
    people: pd.DataFrame, *, weight: str | None = None, min_cell_count: int = MIN_CELL_COUNT
) -> TargetSummary:
    """Summarise a target population whose rows cannot be shared, for `transport`.

    Text, categories, concept ids and columns of 0 and 1 give shares, and other numbers a mean and
    SD, over the values that are not missing. No extreme value is kept.

    Args:
        people: A row for each person, and a column for each covariate.
        weight: The column of survey weights, which is not summarised.
        min_cell_count: A level with fewer people is told as if it had half this many.

    Returns:
        The number of people `n`, and the figures of the `covariates`.

    Example:
        >>> ohdsi_lite.transport(source, ohdsi_lite.summarise_target(survey[["age", "sex"]]))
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


class _Row(NamedTuple):
    mean: float
    sd: float
    log_mean: float
    log_sd: float


def write_summary(summary: TargetSummary, path: str | PathLike[str]) -> None:
    """Write a target's summary as a CSV file that can be shared.

    Args:
        summary: From `summarise_target`. Its means and SDs are rounded, so that two summaries do
            not show the one person by whom they differ.
        path: The file to write.

    Example:
        >>> ohdsi_lite.write_summary(ohdsi_lite.summarise_target(survey), "summary.csv")
    """
    rows: list[dict[str, object]] = []
    for name, told in summary.covariates.items():
        if isinstance(told, Moments):
            rows.append({"covariate": name, **vars(coarse_moments(told, summary.n))})
        elif tuple(told) == YES_NO:
            rows.append({"covariate": name, "mean": told["1"]})
        else:
            rows += [{"covariate": name, "level": level, "mean": told[level]} for level in told]
    table = pd.DataFrame(rows, columns=["covariate", "level", "n", "mean", "sd"])
    write_csv(table.assign(n=summary.n), Path(path), shared=True)


def read_summary(path: str | PathLike[str]) -> TargetSummary:
    """Read a target's summary, as `write_summary` wrote it or as typed in from a paper.

    Args:
        path: A table of covariate, level, n, mean and sd, with a row for each number or level. A
            share goes in mean. log_mean and log_sd can stand for mean and sd.

    Returns:
        The summary, to give to `transport` as its target.

    Example:
        >>> ohdsi_lite.transport("cohort.csv", ohdsi_lite.read_summary("summary.csv"))
    """
    table = read_table(
        path,
        {"covariate": ("variable",), "n": (), "mean": ()},
        dict.fromkeys(("level", *_Row._fields[1:]), ()),
    )
    names, levels = table.text("covariate"), table.text("level")
    numbers = np.column_stack([table.numbers(column) for column in _Row._fields]).tolist()
    covariates: dict[str, Moments | Shares] = {}
    spelling: dict[str, str] = {}
    faults = []
    for row, (name, level, values) in enumerate(zip(names, levels, numbers, strict=True)):
        try:
            _add(covariates, spelling.setdefault(header_key(name), name), level, _Row(*values))
        except ValueError as advice:
            faults.append(f"{table.place(row)}: {advice}")
    faults = faults or [
        f"{path}: the shares of {name} add up to {sum(told.values()):.3g}, not 1. List every level."
        for name, told in covariates.items()
        if isinstance(told, dict) and abs(sum(told.values()) - 1) > MAX_ROUNDING
    ]
    sizes = table.numbers("n")
    size = np.median(sizes[np.isfinite(sizes)]) if np.isfinite(sizes).any() else 0
    if size < 2:
        faults.append(f"{path}: give the number of people in the column n.")
    if faults:
        raise InputError(faults)
    return TargetSummary(round(size), covariates)


def _add(covariates: dict[str, Moments | Shares], name: str, level: str, row: _Row) -> None:
    if not name:
        raise ValueError("name the covariate.")
    earlier = covariates.get(name)
    if isinstance(earlier, dict) and len(earlier) >= MAX_LEVELS:
        raise ValueError(f"{name} is over the limit of {MAX_LEVELS} levels. Merge some.")
    if earlier is not None and not (
        level and isinstance(earlier, dict) and level_key(level) not in map(level_key, earlier)
    ):
        raise ValueError(f"{f'{name} {level}'.strip()} is given twice. Remove one.")
    if not level and not (math.isnan(row.sd) and math.isnan(row.log_sd)):
        covariates[name] = _moments(name, row)
    elif not 0 <= row.mean <= 1:
        advice = "its share, from 0 to 1" if level else "an sd, or a share from 0 to 1"
        raise ValueError(f"{f'{name} {level}'.strip()} needs {advice} in the column mean.")
    elif level:
        covariates[name] = {**(earlier if isinstance(earlier, dict) else {}), level: row.mean}
    else:
        covariates[name] = dict(zip(YES_NO, (1 - row.mean, row.mean), strict=True))


def _moments(name: str, row: _Row) -> Moments:
    if row.sd < 0 or row.log_sd < 0:
        raise ValueError(f"the standard deviation of {name} is negative. Correct it.")
    if abs(row.log_mean) > 4 * MAX_LOG or row.log_sd > MAX_LOG:
        raise ValueError(
            f"log_mean and log_sd of {name} are too large. Give those of natural logs."
        )
    if math.isfinite(row.mean + row.sd):
        return Moments(row.mean, row.sd)
    if not math.isfinite(row.log_mean + row.log_sd):
        raise ValueError(f"{name} needs both mean and sd, or both log_mean and log_sd.")
    mean = math.exp(row.log_mean + row.log_sd**2 / 2)
    return Moments(mean, mean * math.sqrt(math.expm1(row.log_sd**2)))
