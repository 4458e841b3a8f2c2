"""Cohorts from a user's query or a site's table."""

import duckdb
import pytest
from pydantic import ValidationError

from ohdsi_lite.cdm.cohorts.build import build_cohorts, fingerprint
from ohdsi_lite.cdm.cohorts.checks import definition_faults
from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition, with_files_read
from ohdsi_lite.cdm.source import open_cdm
from ohdsi_lite.errors import InputError
from testbed.seeded_cdm import write_database
from testbed.timelines import ASTHMA, to_date
from tests.cdm.test_atlas import spans

pytestmark = pytest.mark.slow

COLUMNS = "person_id AS subject_id, condition_start_date AS cohort_start_date"
QUERY = f"SELECT {COLUMNS} FROM condition_occurrence"


def query(text):
    return CohortDefinition.model_validate({"sql": {"text": text}})


def test_a_query_may_read_any_column_and_may_give_an_end(timelines, tmp_path):
    for person, code in [(1, "J45"), (2, "J44")]:
        timelines.person(person).condition(ASTHMA, 3, condition_source_value=code)
    text = f"""-- Coded as asthma; nothing else.
        WITH Coded AS ({QUERY} WHERE condition_source_value LIKE 'J45%')
        SELECT coded.subject_id, cohort_start_date,
            cohort_start_date + INTERVAL 7 DAY AS Cohort_End_Date
        FROM CODED WHERE year(cohort_start_date) = 2020;"""
    (tmp_path / "x.sql").write_text(text)
    lasting = CohortDefinition.model_validate(with_files_read({"sql": "x.sql"}, tmp_path))
    with timelines.open(tmp_path) as cdm:
        assert definition_faults(cdm, {"x": lasting}) == []
        assert spans(cdm, lasting) == [(1, 3, 10)]
        assert spans(cdm, query(QUERY)) == [(1, 3, 3), (2, 3, 3)]
    assert (lasting.has_duration, query(QUERY).has_duration) == (True, False)
    assert lasting.describe({}).endswith(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("DELETE FROM person", "only read"),
        (f"{QUERY}; {QUERY}", "only read"),
        ("-- nothing", "The query is empty"),
        ("SELECT FROM WHERE", "cannot be parsed at line 1"),
        (f"SELECT {COLUMNS} INTO mine FROM condition_occurrence", "may not use"),
        (f"WITH gone AS (DELETE FROM person RETURNING *) {QUERY}", "may not use DELETE"),
        (f"SELECT {COLUMNS} FROM 'other.csv'", "only the CDM's tables"),
        (f"SELECT {COLUMNS} FROM read_csv('other.csv')", "only the CDM's tables"),
        (f"SELECT {COLUMNS} FROM results.cohort", "not results.cohort"),
        (f"SELECT {COLUMNS} FROM cohort_entry", "not cohort_entry"),
        (f"{QUERY} WHERE my_function(person_id)", "may not use MY_FUNCTION"),
        (f"{QUERY} WHERE random() < 0.5", "may not use RANDOM"),
        (f"{QUERY} WHERE condition_start_date < current_date", "may not use CURRENT_DATE"),
        (f"{QUERY} WHERE condition_end_date - condition_start_date > 1", "Use date_diff"),
        (f"{QUERY} LIMIT 5", "may not use LIMIT 5"),
        (f"{QUERY} ANTI JOIN death USING (person_id)", "ANTI JOIN is DuckDB's own"),
        (f"{QUERY} WHERE date_diff('year', condition_start_date, condition_end_date) > 1", "days"),
        (f"{QUERY} WHERE condition_start_date + INTERVAL (person_id) DAY IS NULL", "INTERVAL"),
        (f"WITH RECURSIVE endless AS (SELECT 1) {QUERY}", "RECURSIVE"),
        ("SELECT * FROM cohort", "must give subject_id and cohort_start_date"),
    ],
)
def test_a_query_can_do_nothing_but_select_from_the_cdm(text, message, tmp_path):
    (tmp_path / "x.sql").write_text(text)
    with pytest.raises(InputError, match=message):
        with_files_read({"sql": "x.sql"}, tmp_path)
    with pytest.raises(ValidationError, match=message):
        query(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{QUERY} WHERE stop_reason IS NULL", "tests stop_reason, which condition_occurrence"),
        (f"{QUERY} WHERE person_id NOT IN (SELECT person_id FROM drug_era)", "drug_era, which is"),
        (f"{QUERY} WHERE misspelt = 1", "misspelt"),
        # Out of its scope, a WITH query's name does not reach the database's own table.
        (f"{QUERY}, pg_type, (WITH pg_type AS (SELECT 1) SELECT 2) AS x", "does not exist"),
    ],
)
def test_a_query_that_this_cdm_cannot_answer_is_named(text, message, timelines, tmp_path):
    timelines.person(1).condition(ASTHMA, 3)
    with timelines.open(tmp_path) as cdm:
        [fault] = definition_faults(cdm, {"x": query(text)})
    assert message in fault


def test_fingerprint_follows_a_column_that_only_the_query_reads(timelines, tmp_path):
    timelines.person(1).condition(ASTHMA, 3)
    seen = []
    for code in "AB":
        timelines.tables["condition_occurrence"][0]["condition_source_value"] = code
        with timelines.open(tmp_path) as cdm:
            own = fingerprint(cdm, [CohortDefinition(conditions=[ASTHMA])])
            seen.append((own, fingerprint(cdm, [query(QUERY)])))
    assert [len(set(each)) for each in zip(*seen, strict=True)] == [1, 2]


def test_a_tables_rows_get_our_guarantees_and_each_loss_is_counted(timelines, tmp_path):
    timelines.person(1)
    timelines.person(2)
    file = write_database(timelines.arrow(), tmp_path / "cdm.duckdb")
    rows = [(1, 0, 10), (1, 10, 20), (1, 21, 22), (2, 5, None), (2, 9, 8), (2, None, 9), (3, 0, 1)]
    definition = CohortDefinition(table="results.cohort", id=7)

    def after(statement, *values):
        with duckdb.connect(file) as connection:
            connection.executemany(statement, values or [[]])
        with open_cdm(str(file), threads=1, scratch=tmp_path / "scratch") as cdm:
            if faults := definition_faults(cdm, {"x": definition}):
                return fingerprint(cdm, [definition]), faults, None
            steps = build_cohorts(cdm, {1: definition}, of_people_in=[])["steps"]
            return fingerprint(cdm, [definition]), spans(cdm, definition), steps.entries.tolist()

    assert "has no table results.cohort" in after("CREATE SCHEMA results")[1][0]
    after(
        "CREATE TABLE results.cohort (cohort_definition_id INT, subject_id INT, "
        "cohort_start_date DATE, cohort_end_date DATE)"
    )
    dated = [(person, to_date(start), to_date(end)) for person, start, end in rows]
    first = after("INSERT INTO results.cohort VALUES (7, ?, ?, ?)", *dated)
    assert first[1:] == ([(1, 0, 20), (1, 21, 22), (2, 5, 5), (2, 9, 9)], [7, 5, 4])
    assert after("INSERT INTO results.cohort VALUES (8, ?, ?, ?)", *dated) == first
    assert after("DELETE FROM results.cohort WHERE subject_id = 2")[0] != first[0]


@pytest.mark.parametrize(
    "given",
    [
        {"table": "cohort"},
        {"id": 7, "drugs": [1]},
        {"table": "cohort; --", "id": 7},
        {"table": "cohort", "id": 7, "exclude": [1]},
        {"table": "cohort", "id": 7, "sql": {"text": QUERY}},
        {"sets": {"drugs": [{"concept_id": 1, "excluded": True}]}},
    ],
)
def test_a_definition_without_one_meaning_is_refused(given):
    with pytest.raises(ValidationError):
        CohortDefinition.model_validate(given)
