import math

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ohdsi_lite import InputError
from ohdsi_lite.io.documents import write_csv
from ohdsi_lite.io.parse import parse_number
from ohdsi_lite.io.table import read_table


def table(tmp_path, text, **options):
    path = tmp_path / "table.csv"
    path.write_bytes(text.encode())
    return read_table(path, {"log_rr": ["estimate"]}, {"flag": []}, **options)


@pytest.mark.parametrize(
    "text",
    [
        "log_rr,n\n-0.5,1\n1234.5,2\n,3\n",
        "Estimates\n\nlogRr;n\n-0,5;1\n\n1.234,5;2\nNA;3\n",
        'n\tEstimate\n1\t\u22120.5\n2\t"1,234.5"\n3\t#N/A\n',
        '"LOG RR", n\r-50%, 1\r1.2345E+03, 2\rNaN, 3',
    ],
)
def test_numbers_read_the_same_however_they_are_spelt(tmp_path, text):
    assert table(tmp_path, text).numbers("log_rr") == pytest.approx(
        [-0.5, 1234.5, math.nan], nan_ok=True
    )


@pytest.mark.parametrize(("other", "value"), [("0,25", 1.234), ("0.25", 1234)])
def test_another_column_settles_what_a_comma_means(tmp_path, other, value):
    assert table(tmp_path, f"log_rr;se\n1,234;{other}\n").numbers("log_rr") == [value]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("log_rr;n\n1,234;1\n", "line 2, column log_rr: '1,234': the comma could mark"),
        ("log_rr,n\n0.5,1\n\n<0.1,2\n", "line 4, column log_rr: '<0.1': not a number"),
        ("log_rr,n\n1_0,1\n", "not a number"),
        ("log_rr,n\n0,5,1\n", "line 2: 3 cells under 2 headers"),
        ('log_rr,n\n0.5,"open\n0.7,2\n', "Check its quotes"),
        ("log_rr,LogRr\n1,2\n", "two columns for log_rr"),
        ("rr,n\n1,2\n", "no column headed log_rr"),
    ],
)
def test_doubt_is_refused_with_its_place(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        table(tmp_path, text).numbers("log_rr")


def test_flags_other_columns_and_absent_ones(tmp_path):
    read = table(tmp_path, "log_rr,Flag,Note\n1,Yes,NA\n2,0.0,00120\n3\n")
    assert read.flags("flag") == [True, False, None]
    assert read.other_headers == ["Note"]
    assert read.text("Note") == ["NA", "00120", ""]
    assert read.text("absent") == ["", "", ""]


def test_a_file_over_the_limit_is_refused(tmp_path):
    with pytest.raises(InputError, match="over the limit of 1 MB"):
        table(tmp_path, "log_rr\n" + "1\n" * 500_000, max_bytes=1_000_000)


@given(st.floats(allow_nan=False))
def test_any_number_survives_either_decimal_mark(value):
    assert parse_number(repr(value), {"."}) == value
    assert parse_number(repr(value).replace(".", ","), {","}) == value


def test_written_text_is_never_a_formula(tmp_path):
    write_csv(
        pd.DataFrame({"name": ["=1+1", "@a", "plain"], "n": [-1, 2, 3]}), tmp_path / "out.csv"
    )
    assert (tmp_path / "out.csv").read_text() == "name,n\n'=1+1,-1\n'@a,2\nplain,3\n"


@pytest.mark.parametrize("kind", [object, "category", "string"])
def test_a_frames_text_follows_the_rules_of_a_file(kind):
    frame = pd.DataFrame({"x": ["0,5", "NA", None], "y": ["1", "a", "2"]}, list("pqr"), dtype=kind)
    read = read_table(frame, {"x": []})
    assert read.numbers("x") == pytest.approx([0.5, math.nan, math.nan], nan_ok=True)
    with pytest.raises(InputError, match="row q, column y"):
        read.numbers("y")
