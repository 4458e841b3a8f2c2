"""Files as Windows, spreadsheets, R, SAS and other locales write them."""

import csv
import io
import math
import os
import zipfile
from datetime import date

import numpy as np
import pandas as pd
import pytest

from ohdsi_lite import InputError
from ohdsi_lite.calibration.estimate_table import EstimateTable
from ohdsi_lite.cdm.cohorts.definitions import with_files_read
from ohdsi_lite.cdm.connection import connect
from ohdsi_lite.cdm.files.csv_table import CsvFile
from ohdsi_lite.controls.lists import read_outcome_controls, read_reference_set
from ohdsi_lite.io.documents import read_text, read_toml, write_csv
from ohdsi_lite.io.parse import parse_concept_id, parse_number
from ohdsi_lite.io.table import read_table
from ohdsi_lite.prediction.model import Coding
from ohdsi_lite.prediction.people import PersonTable
from ohdsi_lite.study.site import read_site

ESTIMATES = "name,log_rr,se_log_rr,true_log_rr\nGout,-0.25,0.125,0\nWart,1.234,0.2,\n"
RISKS = "time,event,risk\n1234,1,0.25\n365,0,0.007\n"


@pytest.fixture
def saved(tmp_path):
    def save(content, name="file.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


def workbook():
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as zipped:
        zipped.writestr("xl/worksheets/sheet1.xml", ESTIMATES)
    return packed.getvalue()


def risks_in(path):
    people = PersonTable(path, ["time", "event", "risk"])
    columns = people.times(), people.outcomes()[0], people.risks()
    people.check()
    return np.array(columns)


@pytest.mark.parametrize(
    "text",
    [
        '"","log_rr","se_log_rr","true_log_rr"\n"1",-0.25,0.125,0\n"2",1.234,0.2,NA\n',
        '"";"log_rr";"se_log_rr";"true_log_rr"\n"1";-0,25;0,125;0\n"2";1,234;0,2;NA\n',
        "log_rr,se_log_rr,true_log_rr\n-.25,.125,0\n1.234,.2,.\n",
        "\ufeffsep=,\r\n" + ESTIMATES.replace("\n", "\r\n"),
        ESTIMATES.replace("-", "\u2013"),
        ESTIMATES.replace("0.2,", "\uff10\uff0e\uff12,"),
        ESTIMATES.replace("\n", "," * 16_380 + "\n"),
        ESTIMATES.replace(",0\n", ",0,\n").replace("0.2,", "0.2,,"),
        ESTIMATES.replace(",", "\t").encode("utf-16"),
        ESTIMATES.replace("-", "\u2013").encode("cp1252"),
    ],
    ids=[
        "R",
        "R csv2",
        "Stata",
        "Excel",
        "en dash",
        "full width",
        "empty columns",
        "end commas",
        "UTF-16",
        "1252",
    ],
)
def test_estimates_read_alike(saved, text):
    read = EstimateTable(saved(text)).estimates[["log_rr", "se_log_rr", "true_rr"]]
    np.testing.assert_array_equal(read, [[-0.25, 0.125, 1], [1.234, 0.2, math.nan]])


@pytest.mark.parametrize(
    "text",
    [
        "time;event;risk\n1.234;WAHR;0,25\n365;FALSCH;0,007\n",
        "time;event;risk\n1\u202f234;VRAI;25\u00a0%\n365;FAUX;0,7\u00a0%\n",
        'time,event,risk\n"1,234",TRUE,25%\n365,FALSE,0.7%\n',
        "Time,Event,Risk (%)\n1234,Yes,25\n365,No,0.7\n",
        "time,event,risk %\n1.234E+03,1.0,25%\n365,0.0,0.7%\n",
    ],
)
def test_risks_read_alike(saved, text):
    np.testing.assert_allclose(risks_in(saved(text)), [[1234, 365], [1, 0], [0.25, 0.007]])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (workbook(), "If it is a workbook"),
        (ESTIMATES.encode("utf-16-le"), "NUL bytes"),
        (ESTIMATES.replace("Wart", "Ťuk").encode("cp1250"), "line 3, column name: .* UTF-8"),
        (ESTIMATES.replace("1.234", "1,234"), "line 3: 5 cells under 4 headers"),
        (ESTIMATES.replace("-0.25,0.125,0", "-0,25,0.125,"), "line 2: 5 cells under 4 headers"),
        ("Acne,0.1,0.2,0\n" + ESTIMATES, "line 1: this looks like a row"),
        (ESTIMATES + "Total,0.984,0.325,0\n", "line 4: 'Total' is a summary"),
        (ESTIMATES + "(2 rows)\n", "line 4: this is a note"),
        ("".join(f'"{line}"\n' for line in ESTIMATES.split()), "saved as one column"),
        ("log_rr\tse_log_rr\ttrue_log_rr\n1\t0.5\t0.2\t0\n", "R's row names"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_doubtful_table_is_refused_with_its_cause(saved, content, message):
    with pytest.raises(InputError, match=message):
        EstimateTable(saved(content))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("time;event;risk;icd\n1.234;1;0,25;410.1\n365;0;0,1;\n", "line 2, column time: .* point"),
        ("time;event;risk\n1.234;1;1\n365;0;0\n", "line 2, column time: .* point"),
        (RISKS.replace("risk", "risk (%)"), "headed as a percentage, but no value is above 1"),
    ],
)
def test_a_number_that_could_mean_two_things_is_refused(saved, text, message):
    with pytest.raises(InputError, match=message):
        risks_in(saved(text))


def test_a_columns_own_decimal_mark_outranks_another_columns(saved):
    table = read_table(saved("x;icd\n1.234;410.1\n0,5;250.0\n"), {"x": []})
    assert table.numbers("x").tolist() == [1234, 0.5]


def test_a_percentage_is_not_guessed_into_a_models_unit(saved):
    people = PersonTable(saved("hba1c\n6.5%\n"), ["hba1c"])
    Coding().read(people, "hba1c")
    with pytest.raises(InputError, match=r"hba1c is a percentage in line 2 \(6.5%\)"):
        people.check()


@pytest.mark.parametrize("cell", ["5'11", "12 5", "0.5 0.7"])
def test_two_numbers_are_not_joined_into_one(cell):
    with pytest.raises(ValueError, match="not a number"):
        parse_number(cell)


@pytest.mark.parametrize(
    ("cell", "concept"),
    [("4e+06", 4_000_000), ("4,329847E+06", 4329847), ("4 329 847", 4329847), ("1.000", 1000)],
)
def test_an_exact_id_is_read(cell, concept):
    assert parse_concept_id(cell) == concept


@pytest.mark.parametrize("cell", ["4.33E+06", "4E+06", "4.32985e+06", "4.33e+07"])
def test_an_id_that_lost_digits_is_refused(saved, cell):
    with pytest.raises(InputError, match="lost digits"):
        read_outcome_controls(saved(f"concept_id\n{cell}\n"))
    estimates = EstimateTable(saved(ESTIMATES.replace("name", "outcome_id").replace("Gout", cell)))
    with pytest.raises(InputError, match="lost digits"):
        estimates.labels("outcome_id")


def test_another_encoding_matters_only_in_a_column_that_is_read(saved):
    text = "concept_id,name,decision\n80180,Sjögren,WAHR\n81151,Gout,FALSCH\n"
    assert read_outcome_controls(saved(text.replace("Gout", "Ťuk").encode("cp1250"))) == [80180]


def test_names_that_look_alike_are_one_stratum(saved):
    text = "target_id,outcome_id,stratum\n1,2,Sjögren dry\n3,4,Sjo\u0308gren\u00a0dry\n"
    assert {row["stratum"] for row in read_reference_set(saved(text))} == {"Sjögren dry"}


def test_written_text_stays_text_and_comes_back(tmp_path):
    names = ["=1+1", "+ve", "-x", "@a", "'=quoted", "'Mini' dose", "a\r=b"]
    frame = pd.DataFrame({"=name": names, "kind": pd.Categorical(names), "n": -1})
    frame["id"] = pd.Series([2**53 + 1, *[None] * 6], dtype=object)
    write_csv(frame, tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    assert header[0] == "'=name"
    assert rows[0] == ["'=1+1", "'=1+1", "-1", str(2**53 + 1)]
    assert [row[1] for row in rows[1:]] == ["'+ve", "'-x", "'@a", "''=quoted", *names[-2:]]
    table = read_table(tmp_path / "out.csv", {"n": []})
    assert table.text("=name") == [*names[:-1], "a\n=b"]


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="needs pipes with names")  # noqa: PTH112
def test_a_pipe_over_the_limit_is_refused_and_not_cut_short(tmp_path):
    source, sink = os.pipe()
    with os.fdopen(source), pytest.raises(InputError, match="over the limit"):  # noqa: PT012
        os.write(sink, b"x" * 20)
        os.close(sink)
        read_text(tmp_path / f"/dev/fd/{source}", max_bytes=10)


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("title = \u201cA study\u201d", "straight quotes"),
        ("blind = TRUE", "true or false, in small letters"),
        ("blind = yes", "true or false"),
        ("max_ease = 0,25", "decimal point"),
        ("max_ease = 25%", "0.05 for 5%"),
        ("max_ease = .25", "0 before the decimal point"),
        ("study_start = 31.12.2015", "year-month-day"),
        ("study_start = 12/31/2015", "year-month-day"),
        ("drugs = c(1, 2)", "square brackets"),
        ("seed\u00a0= 1", "Retype the space"),
        (r'cdm = "C:\Users\me"', "write / in place of"),
        (r'cdm = "C:\data"', "write / in place of"),
        ("seed = 1\nseed = 2", "each key and each table once"),
    ],
)
def test_a_slip_in_toml_is_named(saved, line, advice):
    with pytest.raises(InputError, match=rf"at line \d.*{advice}"):
        read_toml(saved(f"# Typed on Windows\r\n{line}\r\n", "file.toml"))


def test_windows_paths_work_in_single_quotes_and_are_explained_in_double(saved, tmp_path):
    (tmp_path / "sets").mkdir()
    saved('{"items": [{"concept": {"CONCEPT_ID": 7}}]}', "sets/new.json")
    read = with_files_read(read_toml(saved(r"drugs = 'sets\new.json'")), tmp_path)
    assert read["sets"]["drugs"][0]["concept_id"] == 7
    with pytest.raises(InputError, match="a backslash changes the next letter"):
        with_files_read(read_toml(saved(r'drugs = "sets\new.json"')), tmp_path)
    with pytest.raises(InputError, match=r"cdm: .* a backslash changes the next letter"):
        read_site(saved(r'cdm = "data\new"'))


@pytest.mark.parametrize(
    ("name", "text", "advice"),
    [
        ("a.json", '{"items": [],}', "comma after the last item"),
        ("a.json", '{"Value": 0,5}', "decimal point"),
        ("a.json", "{\u201citems\u201d: []}", "straight quotes"),
        ("a.json", '{"name": "\\ud83d"}', "half of a character"),
        ("a.sql", "SELECT 1 FROM @cdm_database_schema.person", "SqlRender's parameters"),
        ("a.sql", "SELECT 1 FROM person WHERE x = \u2018a\u2019", "straight quotes"),
        ("a.sql", "-- to do", "is empty"),
    ],
)
def test_a_slip_in_a_cohorts_file_is_named(saved, name, text, advice):
    with pytest.raises(InputError, match=advice):
        with_files_read({"sql" if "sql" in name else "atlas": name}, saved(text, name).parent)


class TestCdmTable:
    COLUMNS = ("concept_id", "concept_code", "valid_end_date", "invalid_reason", "quantity")
    HEADER = ",".join(COLUMNS)

    @pytest.fixture
    def rows(self, saved, tmp_path):
        def read(text):
            with connect(1, tmp_path) as connection:
                table = CsvFile("file.csv", saved(text), self.COLUMNS)
                query = table.typed(connection, self.COLUMNS, tmp_path / "typed")
                return connection.execute(query).fetchall()

        return read

    @pytest.mark.parametrize(
        "text",
        [
            f'"",{HEADER}\n"1",1e+05,"NA",2020-03-01,"D",5.5\n"2",7,"1",NA,NA,NA\n',
            f"{HEADER}\n100000,NA,2020-03-01,D,5.5\r\n7,1,NULL,NULL,\\N\n",
            f"{HEADER.replace('_', ' ')}\n1.00000E+05,NA,01MAR2020,D,5.5\n7,1,.,,.\n",
            f"{HEADER.replace(',', ';')}\n100000;NA;01.03.2020;D;5,5\n7;1;;;\n",
        ],
        ids=["R", "database, mixed line ends", "SAS", "German"],
    )
    def test_reads_alike(self, rows, text):
        assert rows(text) == [(100000, "NA", date(2020, 3, 1), "D", 5.5), (7, "1", *[None] * 3)]

    @pytest.mark.parametrize(
        ("text", "message"),
        [
            (f"{HEADER}\n4.32985e+06,,,,\n", "line 2: .* not an exact whole number"),
            (f"{HEADER}\n1,,01.03.20,,\n", "line 2: .* not a date"),
            (f"{HEADER}\n1,,,,\r\n2,,,,5,\n", "line 3: the line does not have"),
            (f"{HEADER.replace(',', ';')}\n1;;;;5,5\n2;;;;1.234\n", "both commas and points"),
        ],
    )
    def test_doubt_is_refused(self, rows, text, message):
        with pytest.raises(InputError, match=message):
            rows(text)
