"""Finding columns that are no baseline covariates. The arms are pooled, and no count is told."""

import re
from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from ohdsi_lite.cdm.covariates.catalogue import NUMBER
from ohdsi_lite.cdm.covariates.matrix import Covariates
from ohdsi_lite.core import Flags, Floats, Integers
from ohdsi_lite.plain.tables import PlainTables
from ohdsi_lite.stats.events import Events
from ohdsi_lite.stats.metrics import rank_auc

# No measurement before day 0 foretells an outcome, or its day, this well.
TELLING = 0.95
FEWEST_CASES = 10
_FEWEST_PEOPLE = 50
_RARE_OUTCOME = 0.25
_AS_ALIKE = 0.01
_SAMPLED = 1_000
_ID_WORDS = re.compile(
    r"(?i:(^|[\W_])(id|mrn|uid|uuid|key|ssn|nhs|patid|eid)($|[\W_]))|[a-z]I[dD]$"
)


def id_columns(tables: PlainTables) -> Iterator[str]:
    """Text, or whole numbers in a run or under an id's name, that most people have their own of."""
    first = np.unique(tables.person, return_index=True)[1]
    for name, column in tables.columns.items():
        values = column.iloc[first].dropna()
        if len(values) < _FEWEST_PEOPLE:
            continue
        if column.dtype == "category":
            if 2 * values.nunique() > len(values):
                yield str(name)
        elif (values[:_SAMPLED] % 1 == 0).all() and 2 * (distinct := values.nunique()) > len(
            values
        ):
            in_a_run = distinct == len(values) and np.ptp(values) < 10 * len(tables.people)
            is_copy = (values == tables.people.person_id[values.index]).all()
            if in_a_run or is_copy or _ID_WORDS.search(str(name)):
                yield str(name)


def placeholders(tables: PlainTables) -> Iterator[tuple[str, float]]:
    """Numbers so far from the rest that they may stand for a missing value."""
    for name, column in tables.columns.select_dtypes("number").items():
        values = column.dropna().to_numpy()
        if values.size >= _FEWEST_PEOPLE:
            for end in (values.min(), values.max()):
                if re.fullmatch(r"-?(9{2,}|8{3,}|7{3,})|-[19]", f"{end:g}"):
                    others = values[values != end]
                    if others.size and _stands_apart(end, others):
                        yield str(name), float(end)


def _stands_apart(value: float, others: Floats) -> bool:
    low, high = others.min(), others.max()
    return bool(low < high and max(low - value, value - high) > (high - low) / 2)


def telling_columns(
    tables: PlainTables, rows: Integers, covariates: Covariates, outcomes: Mapping[str, Events]
) -> dict[str, str]:
    """By column or code, what it gives away. `covariates` are those of `rows` of people."""
    person, known = tables.person[rows], covariates.reference
    start, end = (tables.people[key].to_numpy()[rows].astype(np.int64) for key in ("start", "end"))
    last = tables.periods.groupby("person_id").end_day.max().reindex(tables.ids, fill_value=0)
    observed = np.maximum(last.to_numpy()[person], start)
    sources, found = covariates.sources.to_numpy(), {}
    numbers = np.flatnonzero(~known.is_binary)
    by_row = covariates.matrix[:, numbers].tocsr()
    is_valued = (known.analysis_id == NUMBER).to_numpy()[numbers]

    def values_in(chosen: Flags) -> tuple[Integers, Floats]:
        places = np.flatnonzero(chosen)
        places = places[:: -(-places.size // _SAMPLED) or 1]
        return places, by_row[places].toarray()

    def following(what: str, chosen: Flags, days: Integers) -> None:
        places, values = values_in(chosen)
        if places.size >= 2 * FEWEST_CASES and np.ptp(days[places]) and is_valued.any():
            ranks = pd.DataFrame(values[:, is_valued], columns=numbers[is_valued]).rank()
            with np.errstate(invalid="ignore", divide="ignore"):
                alike, dated = (
                    ranks.corrwith(pd.Series(each[places]).rank()).abs() for each in (days, start)
                )
            # Where all are followed to one date, the year of entry rightly tells for how long.
            telling = (alike >= TELLING) & ~(dated >= alike - _AS_ALIKE)
            found.update(dict.fromkeys(sources[alike.index[telling]], what))

    following("follows the days from start to end", np.ones(rows.size, bool), end - start)
    for name, events in outcomes.items():
        free = events.within(person, start * 0 - 2**29, start - 1).count == 0
        for until in (end, observed)[: 1 + (observed != end).any()]:
            later = events.within(person, start, until)
            case, other = free & (later.count > 0), free & (later.count == 0)
            if min(case.sum(), other.sum()) < FEWEST_CASES:
                continue
            telling = _telling_flags(covariates, case, other) & known.is_binary.to_numpy()
            both = np.vstack([cases := values_in(case)[1], values_in(other)[1]])
            is_case = np.arange(len(both)) < len(cases)
            areas = np.array([rank_auc(column, is_case) for column in both.T])
            telling[numbers] = np.abs(areas - 0.5) >= TELLING - 0.5
            following(f"follows the days until {name}", case, later.survival_days)
            found.update(dict.fromkeys(sources[telling], f"all but tells who goes on to {name}"))
    return found


def _telling_flags(covariates: Covariates, case: Flags, other: Flags) -> Flags:
    """Those that part cases from the others, or that hardly anybody but cases has."""
    cases, others = (covariates.matrix.T @ each.astype(np.float32) for each in (case, other))
    apart = np.abs(cases / case.sum() - others / other.sum()) >= 2 * TELLING - 1
    only_cases = (cases >= 2 * FEWEST_CASES) & (cases >= TELLING * (cases + others))
    return np.asarray(apart | (only_cases & (case.sum() < _RARE_OUTCOME * (case | other).sum())))
