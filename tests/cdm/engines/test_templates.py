"""Translation can change rows without an error, so every template is compared across engines."""

import re
from datetime import date, datetime
from itertools import chain

import pyarrow as pa
import pytest

from ohdsi_lite.cdm.engines.portable import traps
from ohdsi_lite.io.resources import data_folder
from tests.cdm.engines.tour import LEGS, small_cdm, tour

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def on_duckdb(files):
    return {leg: tour(files, leg) for leg in LEGS}


def comparable(call):
    if call.rows is None:
        return None
    rows = call.rows.to_pylist()
    is_ordered = re.search(r"^ORDER BY [^()]*\Z", call.sql, re.MULTILINE)
    return call.rows.schema, rows if is_ordered else sorted(rows, key=repr)


def test_the_tour_gets_rows_from_every_template(on_duckdb):
    folder = data_folder("sql")
    templates = {file.relative_to(folder).as_posix() for file in folder.rglob("*.sql")}
    # This one defines a view, which the tests of surveillance read on every engine.
    templates.remove("cohorts/as_of.sql")
    calls = chain(*on_duckdb.values())
    assert templates == {name for call in calls if call.rows for name in call.templates}


@pytest.mark.parametrize("leg", LEGS)
def test_templates_give_the_same_rows_and_types(server, on_duckdb, leg):
    for found, expected in zip(tour(server, leg), on_duckdb[leg], strict=True):
        assert found.sql == expected.sql
        assert comparable(found) == comparable(expected), found.templates


def test_templates_avoid_the_known_traps(on_duckdb):
    for call in chain(*on_duckdb.values()):
        assert not traps(call.sql), call.templates


@pytest.mark.parametrize(
    ("sql", "advice"),
    [
        ("SELECT * FROM a ANTI JOIN b USING (x)", "NOT EXISTS"),
        ("SELECT date_diff('year', a, b)", "year(b) - year(a)"),
        ("SELECT max(end_date) - start_date", "date_diff"),
        ("SELECT start_date + INTERVAL (days) DAY", "n * INTERVAL"),
        ("SELECT log(x)", "ln()"),
        ("SELECT CAST(3.5 AS INT)", "floor()"),
        ("SELECT CAST(1 + days / 7 AS BIGINT)", "floor()"),
        ("SELECT CAST(value_as_number AS BIGINT)", "floor()"),
        ("SELECT round(x)", "floor(x + 0.5)"),
        ("SELECT hash(x)", "md5()"),
        ("SELECT CAST(x AS FLOAT)", "DOUBLE"),
        ("SELECT arg_min(x, y)", "row_number()"),
        ("SELECT concat(x, y)", "||"),
        ("SELECT * FROM range(3)", "Read a table"),
        ("SELECT * FROM a USING SAMPLE 10", "md5()"),
    ],
)
def test_each_trap_is_found_with_what_to_write_instead(sql, advice):
    [found] = traps(sql)
    assert advice in found


def test_date_arithmetic_and_text_agree(server, files):
    expressions = [
        "year(start_date) // 7 + month(start_date) % 5",
        "2 * date_diff('day', start_date, end_date) - 1",
        "CAST(start_date + 1 + 3 * INTERVAL 1 MONTH AS DATE)",
        "last_day(make_date(year(start_date), 2, 1))",
        "CAST(floor(date_diff('day', start_date, end_date) / 7) AS INTEGER)",
        "date_diff('day', start_datetime, start_datetime + INTERVAL 2 HOUR)",
        "least(start_date, end_date)",
        "contains(lower(name), 'éni')",
        "name ILIKE 'méni%'",
        "upper(name) || '\\'",
        "name < 'a'",
        "md5(name)",
    ]
    rows = {
        "start_date": [date(2020, 1, 30), date(1899, 12, 31), date(2021, 11, 29)],
        "end_date": [date(2020, 3, 1), None, date(2021, 11, 20)],
        "start_datetime": [datetime(2020, 1, 1, 23), datetime(2020, 1, 1, 1), None],
        "name": ["MÉNIÈRE", "it's", None],
    }
    listed = ", ".join(f"{sql} AS value_{number}" for number, sql in enumerate(expressions))
    results = []
    for host in (files, server):
        with (
            host.open(small_cdm() | {"sample": pa.table(rows)}) as cdm,
            cdm.borrowed("mine", "sample", list(rows)),
        ):
            results.append(cdm._engine.fetch(f"SELECT {listed} FROM mine ORDER BY name"))
    assert results[1].to_pydict() == results[0].to_pydict()
