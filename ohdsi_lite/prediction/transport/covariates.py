"""Reading one covariate alike from the source and the target: as numbers, or as categories."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ohdsi_lite.core import Floats
from ohdsi_lite.io.parse import MISSING, parse_flag
from ohdsi_lite.prediction.people import PersonTable, level_key
from ohdsi_lite.prediction.transport.stats.sample import (
    MAX_LEVELS,
    YES_NO,
    Moments,
    Shares,
    holds_concepts,
)

LARGEST_VALUE = 1e18
_NO_LEVEL = MISSING - {"none"}  # among words, "none" is an answer

TableColumn = tuple[PersonTable, str]  # a table, and the covariate's header in it


@dataclass(frozen=True)
class Covariate:
    values: list[Floats]  # for each table
    levels: tuple[str, ...] = ()
    unshared: tuple[str, ...] = ()  # levels that one side lacks, as a misspelt one would be


def read_covariate(
    columns: Sequence[TableColumn], *, categorical: bool, told: Moments | Shares | None = None
) -> Covariate:
    """Faults are noted with the tables. `told` is what a summary says of the target."""
    name = columns[0][1]
    stated = list(told) if isinstance(told, dict) else []
    categorical = categorical or holds_concepts(name)
    numbers, faults = zip(*map(_numbers, columns), strict=True)
    if any(faults):
        if categorical or not any(map(_mostly_numbers, columns)):
            return _categories(columns, [people.text(header) for people, header in columns], stated)
        for (people, _), own in zip(columns, faults, strict=True):
            people.faults += own
            if own:
                people.faults.append(
                    f"{people.name}: {name} is read as numbers. If it holds categories, spell "
                    f"them alike in source and target, and give --categorical {name}."
                )
        return Covariate(list(numbers))
    if all(np.isin(each[~np.isnan(each)], (0, 1)).all() for each in numbers) and all(
        _yes_or_no(level) for level in stated
    ):
        return Covariate(list(numbers), YES_NO)
    if categorical or stated:
        cells = [["" if math.isnan(x) else f"{x:.15g}" for x in each] for each in numbers]
        return _categories(columns, cells, stated)
    for (people, header), values in zip(columns, numbers, strict=True):
        people.refuse(np.abs(values) > LARGEST_VALUE, header, "is too large", "Correct it.")
    return Covariate(list(numbers))


def as_in_source(told: Moments | Shares, covariate: Covariate) -> Moments | Shares:
    """A summary's figures under the source's spelling of the levels. A ValueError gives advice."""
    if isinstance(told, dict):
        if covariate.levels == YES_NO:
            return {_yes_or_no(level): share for level, share in told.items()}
        names = {level_key(level): level for level in covariate.levels}
        shares = dict.fromkeys(covariate.levels, 0.0)
        for level, share in told.items():
            if level_key(level) in names:
                shares[names[level_key(level)]] += share
        return shares
    if covariate.levels == YES_NO and 0 <= told.mean <= 1:
        return dict(zip(YES_NO, (1 - told.mean, told.mean), strict=True))
    if covariate.levels:
        raise ValueError("is a category in the source. Give each level's share, from 0 to 1.")
    if abs(told.mean) + told.sd > LARGEST_VALUE:
        raise ValueError("is too large. Correct it.")
    if told.mean <= 0 and not (covariate.values[0] < 0).any():
        raise ValueError("is never negative in the source, so its mean must be above 0.")
    return told


def _numbers(column: TableColumn) -> tuple[Floats, list[str]]:
    people, header = column
    earlier, people.faults = people.faults, []
    values = people.numbers(header, allow_missing=True)
    faults, people.faults = people.faults, earlier
    return values, faults


def _mostly_numbers(column: TableColumn) -> bool:
    """A slip of the hand in a column of numbers must not turn it into categories."""
    cells = pd.Series(column[0].text(column[1]))
    cells = cells[~cells.str.lower().isin(MISSING)]
    return bool(cells.str.fullmatch(r"[+\u2212-]?[.,]?\d[\d.,]*(?:[eE][+-]?\d+)?").mean() > 0.5)


def _yes_or_no(level: str) -> str:
    try:
        return YES_NO[parse_flag(level)]
    except ValueError:
        return ""


def _categories(
    columns: Sequence[TableColumn], cells: list[list[str]], stated: list[str]
) -> Covariate:
    (source, name), distinct = columns[0], [sorted(set(each)) for each in cells]
    found = [_spellings(each) for each in (*distinct, stated)]
    spelling = found[-1] | found[-2] | found[0]
    keys = sorted(spelling, key=lambda key: (isinstance(key, str), key))
    theirs = found[-1] if stated else found[-2]
    if len(keys) > MAX_LEVELS:
        source.faults.append(
            f"{source.name}: {name} has {len(keys):,} categories, such as "
            f"{_some(spelling.values())}; the limit is {MAX_LEVELS}. "
            f"Merge them, or give --ignore {name}."
        )
    elif found[0] and theirs and found[0].keys().isdisjoint(theirs):
        source.faults.append(
            f"{name} is {_some(found[0].values())} in the source but {_some(theirs.values())} in "
            f"the target. Spell the categories alike, or give --ignore {name}."
        )
    code = {key: float(place) for place, key in enumerate(keys)}
    values = [
        pd.Series(each).map({cell: code.get(level_key(cell)) for cell in own}).to_numpy(np.float64)
        for each, own in zip(cells, distinct, strict=True)
    ]
    unshared = [key for key in keys if (key in found[0]) != (key in theirs)]
    return Covariate(values, *(tuple(spelling[key] for key in each) for each in (keys, unshared)))


def _spellings(cells: Iterable[str]) -> dict[str | float, str]:
    return {level_key(cell): cell for cell in cells if cell.lower() not in _NO_LEVEL}


def _some(levels: Iterable[str]) -> str:
    return ", ".join(repr(level[:30]) for level in list(levels)[:4])
