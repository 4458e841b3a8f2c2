"""The cells under a file's header: from text, a workbook, Parquet, Stata, SAS or SPSS.

A file's suffix says what it is. Libraries for the rarer formats are imported when one is met.
"""

import codecs
import csv
import gzip
import io
import math
import re
import unicodedata
import zipfile
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np
import pandas as pd
import pyarrow as pa

from ohdsi_lite.errors import InputError
from ohdsi_lite.io.documents import check_size, reading
from ohdsi_lite.io.parse import is_number

# Our name for each column, with the other headers that it goes by, the preferred one first.
Columns = Mapping[str, Sequence[str]]

SEPARATORS = ",;\t|"
ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # Of those that fit a file, the first counts.
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
STATISTICAL = {
    ".dta": "dta",
    ".sav": "sav",
    ".zsav": "sav",
    ".sas7bdat": "sas7bdat",
    ".xpt": "xport",
}
BINARY_SUFFIXES = (*WORKBOOKS, *STATISTICAL, ".parquet", ".gz")
MAX_TITLE_LINES = 100
MAX_LINE_CHARACTERS = 1_000_000
MAX_COLUMNS = 20_000
MAX_WORKBOOK_BYTES = 1_000_000_000

_MARKUP = 20  # A workbook's XML takes up to so many times the room of the same table as CSV.
_CELLS_AT_ONCE = 200_000


class Request(NamedTuple):
    path: Path
    required: Columns
    max_bytes: int
    max_rows: int

    def check_rows(self, rows: int) -> None:
        if rows > self.max_rows:
            raise InputError(f"{self.path} is over the limit of {self.max_rows:,} rows.")


@dataclass
class Cells:
    frame: pd.DataFrame  # Its index numbers the lines or rows as the user sees them.
    separator: str = ""  # of a text file
    codes: dict[str, pd.Series] = field(default_factory=dict)  # of columns that are all labels


class Header(NamedTuple):
    above: int  # lines
    separator: str
    names: list[str]
    missing: list[str]


def header_key(header: str) -> str:
    """Headers match whatever their case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", header)).lower()


def read_cells(request: Request) -> Cells:
    path, suffix = request.path, request.path.suffix.lower()
    with reading(path, request.max_bytes):
        try:
            if suffix in WORKBOOKS:
                return _workbook(request)
            if suffix in STATISTICAL:
                return _statistical(request, STATISTICAL[suffix])
            return _parquet(request) if suffix == ".parquet" else _text(request)
        except (InputError, MemoryError, PermissionError, IsADirectoryError):
            raise
        except Exception as error:  # Each library has its own, and many of them.
            raise InputError(
                f"{path} cannot be read as a {suffix} file ({str(error)[:200]}). Save it again, "
                "with no password and the suffix of its format."
            ) from None


def find_header(lines: Iterable[str | list[str]], required: Columns) -> Header:
    """The first line, or row of cells, with the required columns, or else the nearest to it."""
    best = Header(0, "", [], list(required))
    for above, line in enumerate(lines):
        separators = (
            sorted(SEPARATORS, key=line.count, reverse=True) if isinstance(line, str) else [""]
        )
        for separator in separators:
            names = split_line(line, separator) if isinstance(line, str) else line
            if not any(map(header_key, filter(None, names[: MAX_COLUMNS + 1]))):
                continue
            missing = missing_columns(names[: MAX_COLUMNS + 1], required)
            if len(missing) < len(best.missing) or not best.names:
                best = Header(above, separator, names, missing)
            if not missing:
                return best
    return best


def split_line(line: str, separator: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return []  # A cell too long to be a header.
    return [cell.strip() for cell in cells]


def missing_columns(headers: Iterable[str], required: Columns) -> list[str]:
    found = set(map(header_key, headers))
    return [
        name
        for name, others in required.items()
        if found.isdisjoint(map(header_key, (name, *others)))
    ]


def check_headers(name: object, headers: list[str], required: Columns) -> None:
    if len(headers) > MAX_COLUMNS:
        raise InputError(f"{name} is over the limit of {MAX_COLUMNS:,} columns.")
    if not (missing := missing_columns(headers, required)):
        return
    found = f" Its columns are: {', '.join(headers)[:300]}." if any(headers) else ""
    others = ", ".join(other for column in missing for other in required[column])
    advice = "Add or rename the header" + f", which may also be {others}" * bool(others)
    words = re.split(rf"[\s{SEPARATORS}]", headers[0]) if len(headers) == 1 else []
    if not missing_columns(words, {missing[0]: []}):
        advice = "Its lines were saved as one column: put commas between the columns"
    raise InputError(f"{name} has no column headed {' or '.join(missing)}.{found} {advice}.")


def as_text(cell: Any) -> str:
    """Workbooks and statistical packages hold a whole number as a float, with 15 sure digits."""
    if isinstance(cell, float) and cell.is_integer():
        return f"{cell:.0f}" if abs(cell) < 1e15 else np.format_float_scientific(cell, trim="-")
    return str(cell).strip()


def _check_titles(request: Request, unit: str, titles: list[list[str]], names: list[str]) -> None:
    """Sorting a sheet can move its header down among the rows."""
    wanted = {header_key(each) for k, others in request.required.items() for each in (k, *others)}
    places = [place for place, name in enumerate(names) if header_key(name) in wanted]
    for number, cells in enumerate(titles, 1):
        filled = sum(map(bool, cells)) > sum(map(bool, names)) / 2
        if filled and any(is_number(cells[place]) for place in places if place < len(cells)):
            raise InputError(
                f"{request.path}, {unit} {number}: this looks like a row, but the header is on "
                f"{unit} {len(titles) + 1}. Move the header to the top, or remove the {unit}."
            )


def _text(request: Request) -> Cells:
    lines = _lines(request.path, _decoded(request))
    top = list(islice(lines, MAX_TITLE_LINES))
    above, separator, names, missing = find_header(top, request.required)
    if missing or not names:
        check_headers(request.path, names, request.required)
        return Cells(pd.DataFrame())
    records = csv.reader(
        chain(top[above:], lines), delimiter=separator, skipinitialspace=True, strict=True
    )
    try:
        names = [name.strip() for name in next(records)]
        check_headers(request.path, names, request.required)
        _check_titles(request, "line", [split_line(t, separator) for t in top[:above]], names)
        width, numbers = len(names), array("q")
        rows = _full_rows(request, records, above, width, numbers)
        # Arrow holds a table in little more than its file's size. Python's strings take ten times.
        parts = []
        while part := list(chain.from_iterable(islice(rows, _CELLS_AT_ONCE // width))):
            parts.append(pa.array(list(map(str.strip, part)), pa.large_string()))
    except csv.Error as error:
        where = f"{request.path}, line {above + records.line_num}"
        raise InputError(f"{where}: {error}. Check its quotes.") from None
    cells = pa.chunked_array(parts, pa.large_string()).combine_chunks()
    del parts
    kept = [place for place, name in enumerate(names) if name or not place]
    frame = pd.DataFrame({i: pd.arrays.ArrowExtensionArray(cells[i::width]) for i in kept})
    frame.index, frame.columns = np.array(numbers), [names[place] for place in kept]
    return Cells(frame, separator)


def _decoded(request: Request) -> TextIO:
    from charset_normalizer import from_bytes

    path, content = request.path, io.BytesIO()
    # A pipe has no size, and a gzip's says nothing, so what is read is counted.
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        while part := file.read(1 << 20):
            if b"\0" * 4 in part:
                raise _not_text(path)
            content.write(part)
            check_size(path, content.tell(), request.max_bytes)
    data = content.getvalue().removeprefix(codecs.BOM_UTF8)
    # A table is no prose, so how much it looks like a language must not count.
    fits = from_bytes(data, 1, 64, math.inf, ENCODINGS, preemptive_behaviour=False)
    encoding = min((fit.encoding for fit in fits), key=ENCODINGS.index, default="utf_8")
    # Ids and numbers are ASCII, so any other encoding matters only in a column that is read.
    return io.TextIOWrapper(io.BytesIO(data), encoding, "replace")


def _lines(path: Path, file: TextIO) -> Iterator[str]:
    while line := file.readline(MAX_LINE_CHARACTERS + 1):
        if "\0" in line:
            raise _not_text(path)
        if len(line) > MAX_LINE_CHARACTERS:
            raise InputError(
                f"{path} has a line over the limit of {MAX_LINE_CHARACTERS:,} characters."
            )
        yield line


def _not_text(path: Path) -> InputError:
    return InputError(
        f"{path} holds NUL bytes, so it is not UTF-8 text. If it is a workbook or another "
        "program's own format, give it that suffix, such as .xlsx, or save it as CSV UTF-8."
    )


def _full_rows(
    request: Request, records: Any, above: int, width: int, numbers: "array[int]"
) -> Iterator[list[str]]:
    """The rows that are not empty, each as wide as the header. Their lines go into `numbers`."""
    path, first, added = request.path, 0, 0
    for row in records:
        if not (text := "".join(row).strip()) or (not first and gives_units(text)):
            continue
        numbers.append(above + records.line_num)
        first = first or len(row)
        if len(row) > width or first > width:
            # A separator may end every row. In only some, it shows that cells have shifted.
            if len(row) != first or "".join(row[width:]).strip():
                advice = f"Put quotes round a cell that holds {records.dialect.delimiter!r}"
                if len(numbers) == 1 and first == width + 1:
                    advice += ", or if the first cells are R's row names, save without them"
                raise InputError(
                    f"{path}, line {numbers[0 if len(row) < first else -1]}: "
                    f"{max(len(row), first)} cells under {width} headers. {advice}."
                )
            del row[width:]
        elif len(row) == 1 < width and not is_number(row[0]):
            raise InputError(f"{path}, line {numbers[-1]}: this is a note, not a row. Remove it.")
        elif len(row) < width:
            added += width - len(row)
            if added > request.max_bytes:
                raise InputError(f"{path} has far more headers than cells. Remove some.")
            row += [""] * (width - len(row))
        request.check_rows(len(numbers))
        yield row


def gives_units(row: str) -> bool:
    """Whether a first row has dashes for values, and at most the word "units" beside them."""
    return any(dash in row for dash in "-\u2013\u2014") and header_key(row) in ("", "unit", "units")


def _workbook(request: Request) -> Cells:
    """The one visible sheet that has the required columns."""
    from python_calamine import CalamineWorkbook, CellError, SheetVisibleEnum

    def rows_of(sheet: Any, count: int | None = None) -> list[list[Any]]:
        rows = sheet.to_python(skip_empty_area=False, nrows=count, preserve_errors=True)
        return [[c.value if isinstance(c, CellError) else c for c in row] for row in rows]

    path, found, nearest = request.path, [], Header(0, "", [], list(request.required))
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as zipped:
            size = sum(member.file_size for member in zipped.infolist())
            check_size(
                f"{path}, unpacked,", size, min(_MARKUP * request.max_bytes, MAX_WORKBOOK_BYTES)
            )
            if member := zipped.testzip():  # It also fails one that understates its size.
                raise zipfile.BadZipFile(f"{member} is damaged")
    with CalamineWorkbook.from_path(path) as book:
        for each in book.sheets_metadata:
            if each.visible != SheetVisibleEnum.Visible:
                continue
            sheet = book.get_sheet_by_name(each.name, load_merged_cells=False)
            last_row, last_column = sheet.end or (0, 0)
            if last_row * last_column > request.max_bytes:
                raise InputError(f"{path}: {each.name} spans too many cells. Clear the far ones.")
            top = [list(map(as_text, row)) for row in rows_of(sheet, MAX_TITLE_LINES)]
            header = find_header(top, request.required)
            if header.names and not header.missing:
                found.append((sheet, header, top[: header.above]))
            elif len(header.missing) < len(nearest.missing) or not nearest.names:
                nearest = header
    if not found:
        check_headers(path, nearest.names, request.required)
        return Cells(pd.DataFrame())
    if len(found) > 1:
        names = ", ".join(sheet.name for sheet, _, _ in found)[:300]
        raise InputError(f"{path} has such a table on several sheets: {names}. Hide all but one.")
    [(sheet, header, titles)] = found
    _check_titles(request, "row", titles, header.names)
    below = enumerate(rows_of(sheet)[header.above + 1 :], header.above + 2)
    rows = {number: row for number, row in below if any(str(cell).strip() for cell in row)}
    request.check_rows(len(rows))
    frame = pd.DataFrame(list(rows.values()), list(rows), header.names, dtype=object)
    return Cells(frame.iloc[:, (sheet.start or (0, 0))[1] :])


def _parquet(request: Request) -> Cells:
    import pyarrow.parquet as pq

    batches, size = [], 0
    with pq.ParquetFile(request.path) as file:
        request.check_rows(file.metadata.num_rows)
        for batch in file.iter_batches(10_000):
            size += batch.nbytes
            check_size(f"{request.path}, unpacked,", size, request.max_bytes)
            batches.append(batch)
        table = pa.Table.from_batches(batches, file.schema_arrow)
    # As floats, long ids in a column with missing values would lose digits.
    frame = table.to_pandas(integer_object_nulls=True, ignore_metadata=True)
    return Cells(frame.set_axis(frame.index + 1))


def _statistical(request: Request, kind: str) -> Cells:
    """A value stands as its label, so that 99 for "unknown" is not taken for an age."""
    import pyreadstat

    read = getattr(pyreadstat, f"read_{kind}")
    _, facts = read(request.path, metadataonly=True)
    cells = (facts.number_rows or 0) * facts.number_columns
    check_size(f"{request.path}, unpacked,", cells, request.max_bytes)
    frame, facts = read(request.path, row_limit=request.max_rows + 1)
    request.check_rows(len(frame))
    frame.index += 1
    singles = [name for name, held in facts.readstat_variable_types.items() if held == "float"]
    frame, codes = frame.astype(dict.fromkeys(singles, np.float32)), {}
    for name, labels in facts.variable_value_labels.items():
        values = frame[name]
        if (labelled := values.isin(list(labels))).any():
            frame[name] = values.map(labels).astype(object).where(labelled, values)
            if (labelled | values.isna()).all():
                frame[name], codes[name] = frame[name].astype("category"), values
    return Cells(frame, codes=codes)
