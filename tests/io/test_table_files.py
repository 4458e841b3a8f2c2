"""Workbooks, Parquet, gzip, Stata, SAS and SPSS give what the same table gives as CSV."""

import gzip
import zipfile
from datetime import date

import numpy as np
import pandas as pd
import pyreadstat
import pytest
import xlsxwriter

from ohdsi_lite import InputError
from ohdsi_lite.controls.lists import read_outcome_controls
from ohdsi_lite.io.documents import write_workbook
from ohdsi_lite.io.table import read_table
from ohdsi_lite.prediction.people import PersonTable

TABLE = pd.DataFrame(
    {"id": [4329847.0, 36684830.0], "name": ["Sjögren", "007"], "x": [1.234, np.nan]}
)
WRITERS = {
    "utf8.csv": lambda path: TABLE.to_csv(path, index=False),
    "utf16.txt": lambda path: TABLE.to_csv(path, index=False, sep="\t", encoding="utf-16"),
    "windows.csv": lambda path: TABLE.to_csv(path, index=False, encoding="cp1252"),
    "t.csv.gz": lambda path: TABLE.to_csv(path, index=False),
    "T.XLSX": lambda path: write_workbook(TABLE, path),
    "t.parquet": lambda path: TABLE.set_index("id").to_parquet(path),
    "t.dta": lambda path: TABLE.to_stata(path, write_index=False, version=118),
    "t.sav": lambda path: pyreadstat.write_sav(TABLE, path),
    "t.xpt": lambda path: pyreadstat.write_xport(TABLE, path),
}


@pytest.fixture
def workbook(tmp_path):
    def write(hidden=(), **sheets):
        with xlsxwriter.Workbook(tmp_path / "t.xlsx", {"default_date_format": "d-mmm"}) as book:
            for name, rows in sheets.items():
                sheet = book.add_worksheet(name)
                for row, cells in enumerate(rows):
                    sheet.write_row(row, 0, cells)
                if name in hidden:
                    sheet.hide()
        return tmp_path / "t.xlsx"

    return write


@pytest.mark.parametrize("name", [*WRITERS, "frame"])
def test_every_format_gives_the_same_table(name, tmp_path):
    if name != "frame":
        WRITERS[name](tmp_path / name)
    table = read_table(TABLE if name == "frame" else tmp_path / name, {"concept_id": ["id"]})
    assert table.concept_ids("concept_id") == [4329847, 36684830]
    assert table.text("name") == ["Sjögren", "007"]
    np.testing.assert_array_equal(table.numbers("x"), [1.234, np.nan])


@pytest.mark.parametrize("name", [name for name in WRITERS if name[0] in "tT"])
def test_a_file_cut_short_is_refused(name, tmp_path):
    WRITERS[name](path := tmp_path / name)
    path.write_bytes(path.read_bytes()[:40])
    with pytest.raises(InputError, match="cannot be read"):
        read_table(path, {"id": []})


def test_utf8_is_not_taken_for_another_encoding_however_odd_it_looks(tmp_path):
    (tmp_path / "t.csv").write_text("a,b\nβ≥±€Ã,“§¶”\n", encoding="utf-8")
    assert read_table(tmp_path / "t.csv", {"a": []}).text("a") == ["β≥±€Ã"]


def test_the_table_is_found_among_sheets_and_under_a_title(workbook):
    rows = [["Controls"], [], ["", "Concept ID", "decision"], ["", 80180, True], [], ["", 7, "no"]]
    path = workbook(Notes=[["Read me"]], Empty=[], Old=rows, New=rows, hidden=["Old"])
    assert read_outcome_controls(path) == [80180]
    assert list(read_table(path, {"decision": []}).lines) == [4, 6]
    with pytest.raises(InputError, match="several sheets: Old, New"):
        read_outcome_controls(workbook(Old=rows, New=rows))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([["x"], [0.5], [date(2024, 5, 1)]], "row 3, column x: '2024-05-01': not a number"),
        ([["x"], [0.5], ["1,234"]], "row 3, column x: '1,234': the comma could mark"),
        ([[0.5], ["x"], [1]], "row 1: this looks like a row"),
        ([["name", "x"], ["a", 1], ["Total", 1]], "row 3: 'Total' is a summary"),
        ([["y"], [1]], "no column headed x. Its columns are: y"),
        ([["x"]], "no rows"),
    ],
)
def test_doubt_in_a_workbook_is_refused_with_its_row(workbook, rows, message):
    with pytest.raises(InputError, match=message):
        read_table(workbook(Sheet=rows), {"x": []}).numbers("x")


def test_a_stored_number_is_not_read_by_the_decimal_mark_of_text(workbook):
    table = read_table(workbook(Sheet=[["x"], [1.234], ["0,5"], ["1,234"]]), {"x": []})
    assert table.numbers("x").tolist() == [1.234, 0.5, 1.234]


def test_a_formulas_error_is_not_a_missing_value(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "t.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_column(0, 0, ["x", 1])
        sheet.write_formula(2, 0, "=1/0", None, "#DIV/0!")
    with pytest.raises(InputError, match="row 3, column x: '#DIV/0!'"):
        read_table(tmp_path / "t.xlsx", {"x": []}).numbers("x")


def test_long_ids_keep_their_digits_or_are_refused(workbook, tmp_path):
    path = workbook(Sheet=[["id"], [123456789012345], [1234567890123450000]])
    assert read_table(path, {"id": []}).text("id") == ["123456789012345", "1.23456789012345e+18"]
    pd.DataFrame({"id": pd.array([2**62 + 1, None])}).to_parquet(tmp_path / "t.parquet")
    assert read_table(tmp_path / "t.parquet", {"id": []}).text("id") == [str(2**62 + 1), ""]
    pd.DataFrame({"id": np.float32([80180, 36684831])}).to_stata(tmp_path / "t.dta")
    with pytest.raises(InputError, match=r"^[^\n]*row 2, .* lost digits[^\n]*$"):
        read_outcome_controls(tmp_path / "t.dta")


@pytest.mark.parametrize("kind", ["dta", "sav"])
def test_value_labels_are_read_as_they_are_meant(kind, tmp_path):
    people = pd.DataFrame({"event": [1, 0], "smoker": [1, 2], "sex": [2, 1], "age": [61, 99]})
    labels = {
        "event": {0: "censored", 1: "died"},
        "smoker": {1: "Yes", 2: "No"},
        "sex": {1: "male", 2: "female"},
        "age": {99: "unknown"},
    }
    path = tmp_path / f"t.{kind}"
    getattr(pyreadstat, f"write_{kind}")(people, path, variable_value_labels=labels)
    table = PersonTable(path, list(people))
    assert table.outcomes()[0].tolist() == [True, False]
    assert table.measurements("smoker").tolist() == [1, 0]
    assert table.categories("sex", ["female", "male"]).tolist() == [0, 1]
    assert table.categories("sex", [1, 2]).tolist() == [1, 0]
    table.check()
    table.measurements("age")
    with pytest.raises(InputError, match="row 2, column age: 'unknown'"):
        table.check()


def test_what_a_file_inflates_to_is_limited(tmp_path):
    (tmp_path / "t.gz").write_bytes(gzip.compress(b"x\n" + b"1\n" * 10**6))
    with zipfile.ZipFile(tmp_path / "t.xlsx", "w", zipfile.ZIP_DEFLATED) as zipped:
        zipped.writestr("xl/worksheets/sheet1.xml", b" " * 21 * 10**6)
    pd.DataFrame({"x": ["a" * 100] * 20_000}).to_parquet(tmp_path / "t.parquet")
    for name in ("t.gz", "t.xlsx", "t.parquet"):
        assert (tmp_path / name).stat().st_size < 10**5
        with pytest.raises(InputError, match=r"over the limit of \d+ MB"):
            read_table(tmp_path / name, {"x": []}, max_bytes=10**6)


@pytest.mark.parametrize("name", WRITERS)
def test_rows_are_limited_in_every_format(name, tmp_path):
    WRITERS[name](tmp_path / name)
    with pytest.raises(InputError, match="limit of 1 rows"):
        read_table(tmp_path / name, {"id": []}, max_rows=1)


def test_text_in_a_written_workbook_stays_text(tmp_path):
    cells = ["=1+1", "{=1+1}", "'=a", "-x", "007", "1-2", "https://example.org"]
    write_workbook(pd.DataFrame({"text": cells}), tmp_path / "t.xlsx")
    assert read_table(tmp_path / "t.xlsx", {"text": []}).frame.text.tolist() == cells
    with zipfile.ZipFile(tmp_path / "t.xlsx") as zipped:
        sheet = zipped.read("xl/worksheets/sheet1.xml")
    assert b"<f" not in sheet
    assert b"hyperlink" not in sheet
