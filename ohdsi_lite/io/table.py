"""The one reader of the tables that users bring, as files or as DataFrames."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from decimal import Decimal
from functools import cached_property
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any, Protocol, TypeAlias, TypeVar
from unicodedata import normalize

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import ArrayLike

from ohdsi_lite.core import Floats, Integers
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.dates import date_orders, parse_day
from ohdsi_lite.io.digest import digest
from ohdsi_lite.io.documents import unescaped
from ohdsi_lite.io.parse import (
    COMMA,
    MISSING,
    POINT,
    decimal_marks,
    parse_concept_id,
    parse_flag,
    parse_number,
)
from ohdsi_lite.io.table_files import (
    Cells,
    Columns,
    Request,
    as_text,
    check_headers,
    gives_units,
    header_key,
    read_cells,
)

__all__ = ["Columns", "Source", "UserTable", "fingerprint", "header_key", "read_table"]


class ArrowTable(Protocol):
    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


Source: TypeAlias = pd.DataFrame | ArrowTable | str | PathLike[str]
Value = TypeVar("Value")

MAX_BYTES = 5_000_000
MAX_ROWS = 100_000
MAX_FAULTS = 10
_UNREADABLE = "\N{REPLACEMENT CHARACTER}"
_TOTALS = {"total", "totals", "grandtotal", "sum", "average", "summe", "gesamt", "totaal", "totale"}


def read_table(
    source: Source,
    columns: Columns,
    optional: Columns | None = None,
    *,
    name: str = "The table",
    max_bytes: int = MAX_BYTES,
    max_rows: int = MAX_ROWS,
) -> "UserTable":
    """A table that has these `columns`, and perhaps the `optional` ones.

    Messages call a DataFrame by `name`. The limits are on a file.
    """
    wanted = {**columns, **(optional or {})}
    if not isinstance(source, pd.DataFrame | str | PathLike):
        source = _as_pandas(source, name)
    if isinstance(source, pd.DataFrame):
        check_headers(name, list(map(str, source.columns)), columns)
        return UserTable(name, Cells(source), wanted, is_file=False)
    cells = read_cells(Request(Path(source), columns, max_bytes, max_rows))
    check_headers(source, list(cells.frame.columns), columns)
    return UserTable(str(source), cells, wanted, is_file=True)


def _as_pandas(frame: Any, name: str) -> pd.DataFrame:
    """Polars and other libraries hand over their tables as Arrow."""
    if not hasattr(frame, "__arrow_c_stream__") or isinstance(frame, pd.Series):
        raise InputError(
            f"{name} is a {type(frame).__name__}. Give a pandas or Polars DataFrame, or a file."
        )
    table = frame.to_arrow() if hasattr(frame, "to_arrow") else pa.table(frame)
    # pandas takes only signed codes of categories.
    columns = [
        column.cast(pa.dictionary(pa.int32(), column.type.value_type))
        if pa.types.is_dictionary(column.type)
        else column
        for column in table.columns
    ]
    table = pa.table(columns, names=table.column_names)
    return table.to_pandas(integer_object_nulls=True, date_as_object=False)


class UserTable:
    """Columns are asked for by our names, and are parsed only then."""

    def __init__(self, name: str, cells: Cells, wanted: Columns, *, is_file: bool) -> None:
        self.name, self._cells, frame = name, cells, cells.frame
        self.unit = "line" if cells.separator else "row"
        self.faults: list[str] = []
        if len(frame) and gives_units("".join(map(str, frame.iloc[0].dropna()))):
            frame = frame.iloc[1:]
        if not len(frame):
            raise InputError(f"{name} has no rows under its header. Add some.")
        self.frame, self.lines = frame, frame.index
        self.headers = [unescaped(h) if cells.separator else str(h) for h in frame.columns]
        self._keys = [header_key(header) for header in self.headers]
        self._position = {h: place for place, h in reversed(list(enumerate(self.headers)))}
        # A program means the very name that it gives, whatever other columns look like it.
        exact = [] if is_file else [each for each in wanted if self.headers.count(each) == 1]
        found = {k: k if k in exact else self.header(k, *others) for k, others in wanted.items()}
        self._asked = {k: self._position[header] for k, header in found.items() if header}
        self._position |= self._asked
        last = str(frame.iloc[-1, 0]) if is_file else ""
        if header_key(last) in _TOTALS and (frame.iloc[:, 0] == last).sum() == 1:
            raise InputError(
                f"{self.place(-1)}: {last!r} is a summary, and would count the other rows twice. "
                "Remove the row."
            )

    def __len__(self) -> int:
        return len(self.frame)

    def __contains__(self, column: str) -> bool:
        return column in self._position

    @property
    def other_headers(self) -> list[str]:
        """Columns that were not asked for. They can be read under their own headers."""
        taken = set(self._asked.values())
        return [header for i, header in enumerate(self.headers) if header and i not in taken]

    def header(self, *names: str) -> str | None:
        """The table's own spelling of the first of these that it has."""
        key = next((key for key in map(header_key, names) if key in self._keys), None)
        if key is not None and self._keys.count(key) > 1:
            raise InputError(f"{self.name} has two columns for {names[0]}. Remove or rename one.")
        return None if key is None else self.headers[self._keys.index(key)]

    def spelt(self, column: str) -> str:
        return self.headers[self._position[column]]

    def place(self, row: int) -> str:
        return f"{self.name}, {self.unit} {self.lines[row]}"

    def is_numeric(self, column: str) -> bool:
        """Whether the column is stored as numbers, and not as text that may spell them."""
        return pd.api.types.is_numeric_dtype(self._values(column))

    def is_categorical(self, column: str) -> bool:
        return isinstance(self._values(column).dtype, pd.CategoricalDtype)

    def distinct(self, column: str) -> tuple["UserTable", Integers]:
        """The column's first row with each value, and for every row its place among those."""
        values = self._values(column)
        try:
            places = pd.factorize(values, use_na_sentinel=False)[0]
        except TypeError:
            raise InputError(f"{self.name}: {column} holds lists or tables. Remove it.") from None
        first = np.flatnonzero(np.diff(np.maximum.accumulate(places), prepend=-1))
        return self._part(column, first), places

    def sample(self, column: str, size: int) -> list[str]:
        """The text of evenly spaced cells that are not empty."""
        values = self._values(column)
        filled = values.notna().to_numpy()
        rows = np.flatnonzero(filled & (values != "") if self._cells.separator else filled)
        return self._part(column, rows[:: rows.size // size + 1]).text(column)

    def _part(self, column: str, rows: Integers) -> "UserTable":
        part = copy(self)
        part.frame, part._position = self._values(column).iloc[rows].to_frame(), {column: 0}
        part.lines = part.frame.index
        return part

    def whole_numbers(self, column: str) -> Integers | None:
        """If every cell plainly is one, padded alike. A float has only 15 sure digits."""
        values = self._values(column)
        if self._cells.separator:
            plain = values.str.fullmatch(r"0|[1-9][0-9]{0,17}").all() or (
                values.str.fullmatch(r"[0-9]{1,18}").all() and values.str.len().nunique() == 1
            )
            return np.asarray(pa.array(values).cast(pa.int64())) if plain else None
        if values.isna().any() or not (values.dtype.kind in "iu" or values.dtype == np.float64):
            return None
        numbers = values.to_numpy()
        most = 1e15 if values.dtype.kind == "f" else 1e18
        plain = ((numbers >= 0) & (numbers < most) & (numbers % 1 == 0)).all()
        return numbers.astype(np.int64) if plain else None

    def days(self, column: str, beside: Sequence[str] = ()) -> Floats:
        """Days since 1970, or NaN. The columns `beside` may show whether day or month is first."""
        values = self._values(column)
        if pd.api.types.is_datetime64_any_dtype(values) and not self._cells.separator:
            if isinstance(values.dtype, pd.DatetimeTZDtype):
                values = values.dt.tz_localize(None)
            if isinstance(values.dtype, np.dtype):
                days = values.to_numpy().astype("datetime64[D]")
                return np.where(np.isnat(days), np.nan, days.astype(np.int64))
        distinct, places = self.distinct(column)
        cells = distinct.text(column)
        orders = date_orders(cells)
        if any("/" in cell or not cell[:4].isdigit() for cell in cells if cell):
            for other in set(beside) - {column}:
                orders |= date_orders(self.distinct(other)[0].text(other))
        found = distinct._parsed(column, cells, lambda cell: parse_day(cell, orders))
        return np.array(found, np.float64)[places]

    def codes(self, column: str) -> Floats | None:
        """The numbers behind a column of value labels."""
        codes = self._cells.codes.get(self.spelt(column))
        if codes is None or not pd.api.types.is_numeric_dtype(codes):
            return None
        return codes.loc[self.lines].to_numpy(np.float64)

    def text(self, column: str) -> list[str]:
        """Empty cells where a value is missing, or an optional column is absent."""
        if column not in self:
            return [""] * len(self)
        values = self._values(column)
        if self._cells.separator:
            cells = values.to_numpy(object).tolist()
        elif values.dtype == np.float32:  # Past 2**24 it has lost digits, and must show it.
            cells = [as_text(float(str(x))) if abs(x) < 2**24 else f"{x:.6E}" for x in values.array]
        else:
            cells = list(map(as_text, values.tolist()))
        for row in np.flatnonzero(values.isna()).tolist():
            cells[row] = ""
        whole = "\n".join(cells)
        if _UNREADABLE in whole:  # Two words that differ only in such letters would become one.
            row = next(row for row, cell in enumerate(cells) if _UNREADABLE in cell)
            self._raise(column, {row: "the text is not UTF-8. Save the file as CSV UTF-8."})
        if not whole.isascii():  # What looks the same is the same, on whatever it was typed.
            cells = [normalize("NFC", cell).replace("\N{NO-BREAK SPACE}", " ") for cell in cells]
        return list(map(unescaped, cells)) if self._cells.separator and "'" in whole else cells

    def numbers(self, column: str) -> Floats:
        """NaN for a missing value."""
        if column not in self:
            return np.full(len(self), np.nan)
        values = self._values(column)
        if self.is_numeric(column):
            return values.to_numpy(np.float64, copy=True, na_value=np.nan)
        cells = self.text(column)
        if self._cells.separator:
            return self._spelt_numbers(column, cells)
        # A stored number is in no doubt, and says nothing of how the text beside it is spelt.
        stored = np.fromiter(map(_is_stored_number, values), bool, len(self))
        texts = ["" if is_stored else cell for is_stored, cell in zip(stored, cells, strict=True)]
        numbers = self._spelt_numbers(column, texts)
        numbers[stored] = values.to_numpy(object)[stored]
        return numbers

    def concept_ids(self, column: str) -> list[int | None]:
        return self.parsed(column, parse_concept_id)

    def flags(self, column: str) -> list[bool | None]:
        return self.parsed(column, parse_flag)

    def parsed(self, column: str, parse: Callable[[str], Value]) -> list[Value | None]:
        return self._parsed(column, self.text(column), parse)

    def refuse(self, rows: Sequence[int], column: str, advice: str) -> None:
        """Raise a fault for each of these rows, if there is any."""
        cells = self.text(column) if len(rows) else []
        faults = {row: f"{cells[row][:40]!r}: {advice}" for row in rows[:MAX_FAULTS]}
        self._raise(column, faults, len(rows) - len(faults))

    @contextmanager
    def noting(self) -> Iterator[None]:
        """Adds to `faults` what would be raised, so that `check` can tell all at once."""
        try:
            yield
        except InputError as error:
            self.faults += error.faults

    def check(self) -> None:
        if self.faults:
            raise InputError(self.faults)

    def _values(self, column: str) -> pd.Series:
        return self.frame.iloc[:, self._position[column]]

    def _spelt_numbers(self, column: str, cells: list[str]) -> Floats:
        whole = "\n".join(cells)
        is_marked = POINT in whole or COMMA in whole
        marks = (decimal_marks(whole) or self._decimal_marks) if is_marked else set()
        if "_" not in whole and not (COMMA in marks and POINT in whole):
            plain = (cell.replace(COMMA, POINT) for cell in cells) if marks == {COMMA} else cells
            # Unless all are plain, each is read and judged on its own.
            with suppress(ValueError):
                return np.fromiter((float(cell or "nan") for cell in plain), np.float64, len(cells))
        values = self._parsed(column, cells, lambda cell: parse_number(cell, marks))
        return np.array(values, np.float64)

    def _parsed(
        self, column: str, cells: list[str], parse: Callable[[str], Value]
    ) -> list[Value | None]:
        values: dict[str, Value | None] = {}
        advice: dict[str, str] = {}
        for cell in dict.fromkeys(cells):
            try:
                values[cell] = None if cell.lower() in MISSING else parse(cell)
            except ValueError as error:
                advice[cell] = str(error)
        if advice:
            rows = (row for row, cell in enumerate(cells) if cell in advice)
            faults = {r: f"{cells[r][:40]!r}: {advice[cells[r]]}" for r in islice(rows, MAX_FAULTS)}
            self._raise(column, faults, sum(1 for _ in rows))
        return [values[cell] for cell in cells]

    def _raise(self, column: str, faults: Mapping[int, str], more: int = 0) -> None:
        shown = [f"{self.place(row)}, column {column}: {fault}" for row, fault in faults.items()]
        if more:
            shown.append(f"{self.name}: {more:,} more such rows in {column}.")
        if shown:
            raise InputError(shown)

    @cached_property
    def _decimal_marks(self) -> set[str]:
        """Of the whole table's text, for a column that does not show its own."""
        marks: set[str] = set()
        for _, values in self.frame.select_dtypes(exclude="number").items():
            texts = (cell for cell in values.to_numpy(object) if isinstance(cell, str))
            marks |= decimal_marks("\n".join(texts))
        # Where files have semicolons, 1.234 is often a thousand and more.
        return marks or ({POINT, COMMA} if self._cells.separator == ";" else set())


def _is_stored_number(cell: Any) -> bool:
    return isinstance(cell, float | int | Decimal | np.number) and not isinstance(cell, bool)


def fingerprint(*tables: Iterable[ArrayLike]) -> str:
    """By which a report says what it was made from. A table is its columns, as they were read.

    The order of its rows makes no difference.
    """
    frames = (pd.DataFrame(dict(enumerate(columns))) for columns in tables)
    rows = (pd.util.hash_pandas_object(frame, index=False).to_numpy() for frame in frames)
    return digest(*map(np.sort, rows))[:16]
