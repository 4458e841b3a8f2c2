"""Reading a user's people, events and codes into typed tables, with every fault at once."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ohdsi_lite.cdm.covariates.settings import AGE
from ohdsi_lite.cdm.schema import SEX_CONCEPTS
from ohdsi_lite.core import Flags, Floats, Integers
from ohdsi_lite.designs.settings import DAYS_A_YEAR
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.dates import looks_like_date
from ohdsi_lite.io.parse import LOST_DIGITS, MISSING, NO, YES, has_lost_digits, is_number
from ohdsi_lite.io.settings import suggest
from ohdsi_lite.io.table import Columns, Source, UserTable, header_key, read_table
from ohdsi_lite.plain.tables import PlainTables

MAX_BYTES = 4_000_000_000
MAX_ROWS = 200_000_000
MAX_COVARIATES = 2_000
MAX_NAME = 200
_ID = {"person_id": ["subject_id", "patient_id"]}
_PEOPLE = _ID | {"exposure": [], "start": ["start_date"], "end": ["end_date"]}
_OBSERVED: Columns = {
    "observation_start": ["observation_start_date", "observation_period_start_date"],
    "observation_end": ["observation_end_date", "observation_period_end_date"],
    "death": ["death_date"],
    "birth_date": ["date_of_birth"],
}
_SEXES = {"m": "male", "man": "male", "f": "female", "woman": "female"}
_SEXES |= {key: sex for sex, concept in SEX_CONCEPTS.items() for key in (sex, str(concept))}
_MOST_OTHER_SEXES = 0.1
_SAMPLED = 2_000
_FEW_LEVELS = 10
_OLDEST = 150
_FIRST_DAY, _LAST_DAY = -62_091, 84_005  # 1800 to 2199; all else is a slip or a placeholder


@dataclass(frozen=True)
class ColumnChoices:
    """What the study says of the columns of people, by their headers."""

    # Each analysis's only columns, which may be empty for all, and those that it leaves out.
    used: tuple[tuple[Collection[str], Collection[str]], ...] = (((), ()),)
    categories: Collection[str] = ()
    supplied: Collection[str] = ()

    def wants(self, name: str) -> bool:
        return any((not only or name in only) and name not in out for only, out in self.used)


def read_tables(
    people: Source, events: Source, codes: Source | None, choices: ColumnChoices
) -> PlainTables:
    faults: list[str] = []
    tables: dict[str, pd.DataFrame] = {}
    asked: tuple[tuple[str, Source | None, Columns, Columns], ...] = (
        ("people", people, _PEOPLE, _OBSERVED),
        ("events", events, _ID | {"outcome": [], "date": ["event_date", "outcome_date"]}, {}),
        (
            "codes",
            codes,
            _ID | {"code": ["covariate_id"]},
            {"value": ["covariate_value"], "start": []},
        ),
    )
    for name, source, columns, optional in asked:
        try:
            if source is not None:
                limits = {"max_bytes": MAX_BYTES, "max_rows": MAX_ROWS}
                table = read_table(source, columns, optional, name=name, **limits)
                tables |= _READERS[name](table, choices)
        except InputError as error:
            faults += error.faults
    if faults:
        raise InputError(faults)
    return PlainTables(tables)


def _people(table: UserTable, choices: ColumnChoices) -> dict[str, pd.DataFrame]:
    core = _parsed(table, ["exposure"], ["start", "end", *_OBSERVED])
    exposed = core.exposure.notna().to_numpy()
    idle = ~exposed & core.start.isna() & core.get("observation_start", core.start).notna()
    rules = [
        (~exposed & ~idle, "exposure", "name the exposure. Only observed time may go without."),
        (exposed & core.start.isna(), "start", "give the first day of exposure."),
        (exposed & core.end.isna(), "end", "give the last day of exposure, or of follow-up."),
        (core.end < core.start, "end", "it is before start. Correct one of them."),
        (
            exposed & core.duplicated(["person_id", "exposure", "start"]),
            "person_id",
            "an earlier row has this person, exposure and start. Keep one.",
        ),
    ]
    for name in ("observation_start", "observation_end"):
        if name in core:
            rules.append((core[name].isna(), name, "give the date, or remove the column."))
        elif idle.any():
            raise InputError(f"{table.name}: rows without an exposure need {name}. Add it.")
    _refuse(table, rules)

    headers = table.other_headers
    if twice := [
        h for h, same in zip(headers, pd.Index(headers).duplicated(), strict=True) if same
    ]:
        raise InputError(f"{table.name} has two columns headed {twice[0]}. Rename one.")
    if long := [h for h in headers if len(h) > MAX_NAME]:
        raise InputError(f"{table.name}: a header is over {MAX_NAME} characters: {long[0][:40]}...")
    names = [name for name in headers if choices.wants(name) and name not in choices.supplied]
    if len(names) > MAX_COVARIATES:
        raise InputError(
            f"{table.name} has over {MAX_COVARIATES:,} covariates. Give the flags as codes."
        )
    covariates: dict[str, Any] = {}
    supplied: dict[str, Floats] = {}
    for name in names:
        with table.noting():
            start = core.start.to_numpy()
            covariates[name] = _covariate(table, name, start, name in choices.categories)
    for name in choices.supplied:
        with table.noting():
            if name not in headers:
                raise InputError(f"{table.name} has no column {name}. {suggest(name, headers)}")
            supplied[name] = table.numbers(name)
    table.check()
    core = core.assign(**_birth_and_sex(table, core))
    if "birth_date" in table and not table.header(AGE) and choices.wants(AGE):
        covariates[AGE] = ((core.start - core.birth_day) / DAYS_A_YEAR).to_numpy()
        headers.append(AGE)
    core = core.drop(columns="birth_date", errors="ignore")
    order = core.sort_values(["person_id", "start", "exposure"], kind="stable").index
    frames = {"people": core, "covariates": covariates, "supplied": supplied}
    return {"headers": pd.DataFrame({"name": sorted(headers)}, dtype=object)} | {
        name: pd.DataFrame(frame, core.index).take(order).reset_index(drop=True).sort_index(axis=1)
        for name, frame in frames.items()
    }


def _events(table: UserTable, _: ColumnChoices) -> dict[str, pd.DataFrame]:
    rows = _parsed(table, ["outcome"], ["date"])
    rules = [
        (rows.outcome.isna(), "outcome", "name the outcome."),
        (rows.date.isna(), "date", "give the date. A person without the outcome needs no row."),
    ]
    _refuse(table, rules)
    rows = rows.drop_duplicates().sort_values(["outcome", "person_id", "date"], ignore_index=True)
    return {"events": rows}


def _codes(table: UserTable, _: ColumnChoices) -> dict[str, pd.DataFrame]:
    if table.header("date"):
        raise InputError(
            f"{table.name} has dates, which are not read: every code counts as known on day 0. "
            "Keep the rows from before it, and remove the column."
        )
    rows = _parsed(table, ["code"], ["start"])
    rows["value"] = np.nan_to_num(table.numbers("value"), nan=1, posinf=np.inf, neginf=np.inf)
    keys = [key for key in ("code", "person_id", "start") if key in rows]
    rules = [
        (rows.code.isna(), "code", "name the code."),
        (rows.value.abs() > 1e15, "value", "the number is too large. Correct it."),
    ]
    if "start" in rows:
        rules.append((rows.start.isna(), "start", "give the start of its row in people."))
    rows = rows.sort_values([*keys, "value"], kind="stable")
    again = np.append(False, np.logical_and.reduce([_same_as_last(rows[key]) for key in keys]))
    differs = pd.Series(again & ~np.append(True, _same_as_last(rows.value)), rows.index)
    rules.append((differs.sort_index(), "code", "the person has it with another value. Keep one."))
    _refuse(table, rules)
    return {"codes": rows[~again & (rows.value != 0)].reset_index(drop=True)}


_READERS = {"people": _people, "events": _events, "codes": _codes}


def _same_as_last(column: pd.Series) -> Flags:
    values = (column.cat.codes if column.dtype == "category" else column).to_numpy()
    return np.asarray(values[1:] == values[:-1])


def _refuse(table: UserTable, rules: list[tuple[Any, str, str]]) -> None:
    for rows, column, advice in rules:
        with table.noting():
            table.refuse(np.flatnonzero(rows).tolist(), column, advice)
    table.check()


def _parsed(table: UserTable, names: list[str], dates: list[str]) -> pd.DataFrame:
    columns: dict[str, Any] = {}
    with table.noting():
        columns["person_id"] = _person_ids(table)
    for name in names:
        with table.noting():
            columns[name] = _levels(table, name)
    dates = [name for name in dates if name in table]
    for name in dates:
        with table.noting():
            days = columns[name] = table.days(name, beside=dates)
            odd = np.flatnonzero((days < _FIRST_DAY) | (days > _LAST_DAY)).tolist()
            table.refuse(odd, name, "it looks like a placeholder. Give the real date.")
    table.check()
    return pd.DataFrame(columns)


def _person_ids(table: UserTable) -> Integers:
    """A whole number is itself, however it is padded. Any other id is a digest of its text."""
    if (ids := table.whole_numbers("person_id")) is not None:
        return ids
    distinct, places = table.distinct("person_id")
    cells = distinct.text("person_id")
    lost = [row for row, cell in enumerate(cells) if has_lost_digits(cell)]
    distinct.refuse(lost, "person_id", LOST_DIGITS)
    empty = [row for row, cell in enumerate(cells) if cell.lower() in MISSING]
    distinct.refuse(empty, "person_id", "give the person's id.")
    # 1.000 is 1 where every id has decimals, and otherwise a thousand.
    if all(re.fullmatch(r"\d+[.,]0+", cell) for cell in cells):
        cells = [re.sub(r"[.,]0+", "", cell) for cell in cells]
    ids = (pd.util.hash_array(np.array(cells, object), categorize=False) >> 1).astype(np.int64)
    spelt: dict[int, str] = {}
    twins = []
    for row, cell in enumerate(cells):
        if found := _WHOLE.fullmatch(cell):
            digits = re.sub(r"\D", "", found[1])
            ids[row] = number = int(digits)
            if spelt.setdefault(number, digits) != digits:
                twins.append(row)
        elif re.fullmatch(r"\de\+\d\d?", cell):  # as R writes 100000
            ids[row] = int(float(cell))
    distinct.refuse(twins, "person_id", _TWINS)
    return ids[places]


_TWINS = (
    "an earlier id differs from it only in leading zeros. If they are one person, spell them "
    "alike. If not, put a letter before every id, in every table."
)
_WHOLE = re.compile(r"(\d{1,18}|\d{1,3}(?:[,.' \u2019\u202f]\d{3}){1,5})(?:[.,]00?)?", re.ASCII)


def _levels(table: UserTable, name: str) -> pd.Categorical:
    """In order of their text. "None" is a level, as of an insurance or a treatment."""
    distinct, places = table.distinct(name)
    cells = [cell[:MAX_NAME] for cell in distinct.text(name)]
    # Beside other codes with a point, 401.0 is a code of its own, and not 401 saved as a float.
    if name not in ("outcome", "code") or not any(re.search(r"\d\.(?!0$)\d", c) for c in cells):
        cells = [re.sub(r"^(\d+)\.0$", r"\1", cell) for cell in cells]
    known = [None if cell.lower() in MISSING - {"none"} else cell for cell in cells]
    return pd.Categorical(known, pd.Index(sorted(set(filter(None, known))), object))[places]


def _covariate(table: UserTable, name: str, start: Floats, is_category: bool) -> Any:
    """Numbers with NaN for a missing value, or categories. A flag is 0 or 1."""
    if is_category or table.is_categorical(name):
        return _levels(table, name)
    if not table.is_numeric(name):
        cells = {cell.lower() for cell in table.sample(name, _SAMPLED)} - MISSING
        numbers = sum(map(is_number, cells))
        if cells and 2 * sum(map(looks_like_date, cells)) > len(cells):
            return _days_before(table, name, start)
        if not cells or numbers < (len(cells) if len(cells) <= _FEW_LEVELS else len(cells) / 2):
            levels = _levels(table, name)
            words = np.array([level.lower() for level in levels.categories], object)
            if not set(words) <= YES | NO:
                return levels
            return np.append(np.isin(words, list(YES)), np.nan)[levels.codes]
    try:
        values = table.numbers(name)
    except InputError as error:
        advice = f"If {name} is no number, list it under covariates.categories or exclude_columns."
        raise InputError([*error.faults, advice]) from None
    huge = np.flatnonzero(np.abs(values) > 1e19).tolist()
    table.refuse(huge, name, "the number is too large. Correct it, or leave the cell empty.")
    return values


def _days_before(table: UserTable, name: str, start: Floats) -> Floats:
    before = start - table.days(name, beside=["start", "end"])
    if (after := np.flatnonzero(before < 0)).size:
        raise InputError(
            f"{table.place(after[0])}, column {name}: the date is after start, so it is no "
            "baseline covariate. List the column under covariates.exclude_columns, or if it dates "
            "an outcome, move it to the events."
        )
    return before


def _birth_and_sex(table: UserTable, core: pd.DataFrame) -> Mapping[str, Any]:
    """For restrictions and matching. Ages in bands and sexes as 1 and 2 are only covariates."""
    found: dict[str, Any] = {}
    if "birth_date" in core:
        found["birth_day"] = core.birth_date
    elif header := table.header(AGE):
        try:
            age = table.numbers(header)
        except InputError:
            age = np.full(len(table), np.nan)
        age[(age < 0) | (age > _OLDEST)] = np.nan
        whole = 0.5 * bool((np.nan_to_num(age) % 1 == 0).all())
        found["birth_day"] = core.start - np.ceil((age + whole) * DAYS_A_YEAR)
    if header := table.header("sex", "gender"):
        levels = _levels(table, header)
        concepts = [
            SEX_CONCEPTS.get(_SEXES.get(header_key(each), ""), 0) for each in levels.categories
        ]
        sexes = np.append(concepts, 0).astype(np.int64)[levels.codes]
        # One sex beside many of another word is a foreign code, in which M may be mujer.
        if len(set(concepts) - {0}) < 2 and (sexes[levels.codes >= 0] == 0).sum() > (
            _MOST_OTHER_SEXES * np.count_nonzero(sexes)
        ):
            sexes[:] = 0
        found["gender_concept_id"] = sexes
    return found
