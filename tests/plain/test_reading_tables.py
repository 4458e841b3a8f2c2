"""People, events and codes, as people save them."""

from datetime import date

import numpy as np
import pandas as pd
import polars as pl
import pytest

from ohdsi_lite.cdm.covariates.settings import CovariateSettings
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.dates import date_orders, parse_day
from ohdsi_lite.plain.reading import ColumnChoices, read_tables
from testbed.plain_worlds import kidney_tables

pytestmark = pytest.mark.slow

PEOPLE, EVENTS = kidney_tables(60, missing=0.2)


def read(people=PEOPLE, events=EVENTS, codes=None, **choices):
    return read_tables(people, events, codes, ColumnChoices(**choices))


def saved(folder, name, rows, **how):
    rows.to_csv(folder / name, index=False, **how)
    return folder / name


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"sep": ";", "decimal": ",", "date_format": "%d.%m.%Y", "encoding": "cp1252"},
        {"date_format": "%m/%d/%Y 12:00 AM", "na_rep": "NA", "lineterminator": "\r\n"},
        {"date_format": "%d/%m/%Y", "sep": "\t", "encoding": "utf-16"},
        {"date_format": "%d%b%Y:00:00:00", "na_rep": "."},
        {"date_format": "%Y%m%d"},
    ],
)
def test_files_of_any_locale_are_the_dataframes(tmp_path, how):
    people, events = PEOPLE.sample(frac=1, random_state=0), EVENTS[::-1]
    files = saved(tmp_path, "people.csv", people, **how), saved(tmp_path, "e.csv", events, **how)
    assert read(*files).fingerprint == read().fingerprint


@pytest.mark.parametrize(
    ("cells", "known"),
    [
        (["M", "H"], {0}),  # mujer and hombre
        (["M", "W"], {0}),
        (["M", "F", "X"], {0, 8507, 8532}),
        (["M"] * 29 + ["U"], {0, 8507}),
    ],
)
def test_sexes_in_another_language_are_not_half_read(cells, known):
    people = read(PEOPLE.assign(sex=np.resize(cells, len(PEOPLE)))).people
    assert set(people.gender_concept_id) == known


@pytest.mark.parametrize(
    ("cells", "names"),
    [(["401", "401.0", "401.9"], ["401", "401.0", "401.9"]), (["1.0", "2.0"], ["1", "2"])],
)
def test_a_code_that_ends_in_0_is_not_taken_for_a_whole_number(cells, names):
    events = EVENTS.assign(outcome=np.resize(cells, len(EVENTS)))
    assert read(events=events).events.outcome.cat.categories.tolist() == names


def test_polars_parquet_and_workbooks_are_the_dataframes(tmp_path):
    people = pl.from_pandas(PEOPLE).with_columns(
        pl.col("start").cast(pl.Date), pl.col("smoking").cast(pl.Categorical)
    )
    EVENTS.to_parquet(tmp_path / "events.parquet")
    zoned = EVENTS.assign(date=(EVENTS.date + pd.Timedelta("23h")).dt.tz_localize("Etc/GMT+9"))
    for events in (tmp_path / "events.parquet", zoned, pl.from_pandas(EVENTS)):
        assert read(people, events).fingerprint == read().fingerprint
    assert read(PEOPLE.assign(egfr=PEOPLE.egfr + 1)).fingerprint != read().fingerprint


def test_an_id_is_the_same_as_a_number_and_as_padded_text():
    padded = EVENTS.assign(person_id=EVENTS.person_id.map("{:05}".format))
    assert read(PEOPLE.astype({"person_id": float}), padded).fingerprint == read().fingerprint
    lettered = [
        rows.assign(person_id="p" + rows.person_id.astype(str)) for rows in (PEOPLE, EVENTS)
    ]
    tables = read(*lettered)
    assert (tables.ids.size, (tables.event_person >= 0).sum()) == (len(PEOPLE), len(EVENTS))


def test_ids_that_differ_only_in_leading_zeros_are_refused(tmp_path):
    people = PEOPLE.astype({"person_id": str})
    people.loc[3, "person_id"] = "004"
    assert read(saved(tmp_path, "people.csv", people)).fingerprint == read().fingerprint
    people.loc[3, "person_id"] = "001"
    for given in (people, saved(tmp_path, "people.csv", people)):
        with pytest.raises(InputError, match=r"'001'.* leading zeros"):
            read(given)


@pytest.mark.parametrize(
    "cell", ["2015-03-04", "4.3.2015", "04Mar2015", "March 4, 2015", "2015/3/4T23:59Z"]
)
def test_dates(cell):
    assert parse_day(cell) == (date(2015, 3, 4) - date(1970, 1, 1)).days


@pytest.mark.parametrize(
    "cell", ["04/03/2015", "13/03/15", "42067", "2015-02-30", "March 2015", "1"]
)
def test_a_date_in_doubt_is_refused(cell):
    with pytest.raises(ValueError, match="year-month-day"):
        parse_day(cell, date_orders([cell]))


def changed(column, value, row=3):
    people = PEOPLE.astype({column: object})
    people.loc[row, column] = value
    return people


@pytest.mark.parametrize(
    ("people", "cause"),
    [
        (changed("end", None), "row 3, column end"),
        (changed("end", "2001-01-01"), "before start"),
        (changed("end", "9999-12-31"), "placeholder"),
        (changed("exposure", None), "row 3, column exposure"),
        (changed("person_id", "1.2E+15"), "lost digits"),
        (changed("egfr", ">60"), "row 3, column egfr: '>60'"),
        (changed("egfr", np.inf), "too large"),
        (pd.concat([PEOPLE, PEOPLE[:1]]), "Keep one"),
        (PEOPLE.assign(biopsy=PEOPLE.end), "biopsy: the date is after start"),
        (PEOPLE.assign(death=0), "column death"),
        (PEOPLE.to_dict(), "people is a dict"),
    ],
)
def test_faults_name_their_cause(people, cause):
    with pytest.raises(InputError, match=cause):
        read(people)


def test_each_kind_of_column_becomes_its_covariates():
    people = PEOPLE[["person_id", "exposure", "start", "end"]][:4].assign(
        number=[2.5, 0, None, -1],
        flag=["yes", "No", "yes", ""],
        insurance=["None", "state", "state", "NA"],
        region=[3, 1, 1, 3],
        seen=PEOPLE.start[:4] - pd.to_timedelta([0, 5, 6, 7], "D"),
        spoilt="#REF!",
    )
    codes = pd.DataFrame(
        {"person_id": [1, 1, 4, 2, 99], "code": list("aaabc"), "value": [1, 1, None, 3, 1]}
    )
    tables = read(people, codes=codes, categories=["region"], used=(((), ["spoilt"]),))
    made = tables.covariates(np.arange(4), CovariateSettings())
    assert dict(
        zip(made.reference.covariate_name, made.matrix.T.toarray().tolist(), strict=True)
    ) == {
        "flag": [1, 0, 1, 0],
        "flag: missing": [0, 0, 0, 1],
        "insurance: None": [1, 0, 0, 0],
        "insurance: missing": [0, 0, 0, 1],
        "insurance: state": [0, 1, 1, 0],
        "number": [2.5, 0, 0, -1],
        "number: missing": [0, 0, 1, 0],
        "region: 1": [0, 1, 1, 0],
        "region: 3": [1, 0, 0, 1],
        "seen": [0, 5, 6, 7],
        "Code: a": [1, 0, 0, 1],
        "Code: b": [0, 3, 0, 0],
    }
    with pytest.raises(InputError, match="another value"):
        read(codes=codes.assign(value=[1, 2, 1, 1, 1]))


def test_periods_are_merged_and_end_at_death():
    day = pd.Timestamp("1970-01-01") + pd.to_timedelta(np.arange(1000), "D")
    people = pd.DataFrame(
        {
            "person_id": [1, 1, 1, 2],
            "exposure": ["a", "a", "a", None],
            "start": [day[20], day[25], day[400], None],
            "end": [day[30], day[50], day[410], None],
            "observation_start": day[[10, 101, 300, 5]],
            "observation_end": day[[100, 200, 900, 50]],
            "death": [None, day[600], None, None],
        }
    )
    tables = read(people)
    assert tables.periods.iloc[:, :3].to_numpy().tolist() == [
        [1, 10, 200],
        [1, 300, 600],
        [2, 5, 50],
    ]
    assert tables.eras()[["start_day", "end_day"]].to_numpy().tolist() == [[20, 50], [400, 410]]
