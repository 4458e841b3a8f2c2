"""A target's summary as a file: a row for each covariate, or for each level of one."""

import math
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from ohdsi_lite.errors import InputError
from ohdsi_lite.io.documents import write_csv
from ohdsi_lite.io.table import header_key, read_table
from ohdsi_lite.prediction.people import level_key
from ohdsi_lite.prediction.transport.stats.sample import MAX_LEVELS, YES_NO
from ohdsi_lite.prediction.transport.stats.summary import (
    Moments,
    Shares,
    TargetSummary,
    coarse_moments,
)

MAX_ROUNDING = 0.02  # of the sum of a covariate's shares
MAX_LOG = 10.0


class _Row(NamedTuple):
    mean: float
    sd: float
    log_mean: float
    log_sd: float


def write_summary(summary: TargetSummary, path: str | PathLike[str]) -> None:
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
