"""What every engine must do."""

from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest

from ohdsi_lite.cdm.cohorts.build import build_cohorts
from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.errors import InputError
from testbed import timelines as t
from tests.cdm.engines.tour import small_cdm

pytestmark = pytest.mark.slow

USERS = {1: CohortDefinition(drugs=[t.LISINOPRIL])}


def changed(tables, table, **columns):
    kept = {name: tables[table][name] for name in tables[table].column_names}
    return tables | {table: pa.table(kept | columns)}


def rows_of(cdm, select):
    with cdm.staged_select("result", select):
        return cdm._engine.fetch("SELECT * FROM result").to_pylist()


@pytest.fixture(scope="module")
def cdm(engine):
    with engine.open(small_cdm()) as opened:
        yield opened


def test_sql_text_sees_the_whole_cdm_with_absent_parts_empty(cdm):
    select = """
        WITH Person AS (SELECT * FROM person WHERE person_id = 1)
        SELECT quantity, refills, (SELECT count(*) FROM visit_detail) AS details
        FROM drug_exposure JOIN PERSON USING (person_id); -- The end.
    """
    assert rows_of(cdm, select) == [{"quantity": 30.0, "refills": None, "details": 0}]


@pytest.mark.parametrize(
    "select",
    [
        "DELETE FROM person",
        "SELECT 1; SELECT 2",
        "SELECT * FROM 'notes.csv'",
        "SELECT * FROM read_text('notes.csv')",
        "SELECT * FROM information_schema.tables",
        "SELECT no_such_column FROM person",
        "SELECT * FROM no_such_table",
        "SELEC 1",
    ],
)
def test_faults_in_sql_text_are_messages(cdm, select):
    with pytest.raises(InputError):
        rows_of(cdm, select)


def test_a_table_of_the_site_is_read_by_its_schema(engine):
    cohort = pa.table({"Subject_ID": [2], "cohort_start_date": [date(2020, 1, 1)]})
    place = engine.load(small_cdm() | {"Cohort": cohort})
    table = f"{place.schemas.cdm or 'results'}.COHORT"
    with place.open_briefly() as cdm:
        with cdm.borrowed("theirs", table, ["subject_id", "cohort_start_date"]):
            [row] = rows_of(cdm, "SELECT * FROM theirs")
        assert row == {"subject_id": 2, "cohort_start_date": date(2020, 1, 1)}
        with pytest.raises(InputError, match="lacks cohort_end_date"):
            cdm.borrowed("theirs", table, ["cohort_end_date"]).__enter__()
        with pytest.raises(InputError, match="has no table"):
            cdm.borrowed("theirs", table + "s", ["subject_id"]).__enter__()


def test_a_fingerprint_follows_every_value_and_not_the_order(cdm):
    def of(*rows):
        names = ["a", "b", "value", "name", "day"]
        types = ["int64", "int64", "float64", "string", "date32"]
        table = pa.table(
            list(zip(*rows, strict=True)), schema=pa.schema(zip(names, types, strict=True))
        )
        with cdm.uploaded("sample", table):
            return cdm.fingerprint_of("SELECT * FROM sample")

    day = date(2020, 1, 1)
    one, other = (1, None, 0.1, "x", day), (2, 3, 0.5, "y", day)
    variants = [
        [one, other],
        [(None, 1, 0.1, "x", day), other],
        [(1 + 2**32, None, 0.1, "x", day), other],
        [(1, None, 0.1 + 2**-56, "x", day), other],
        [(1, None, 0.1, "X", day), other],
        [(1, None, 0.1, "x", date(2020, 1, 2)), other],
        [(2, *one[1:]), (1, *other[1:])],
        [one, one, one, other],
        [one, other, other, other],
    ]
    fingerprints = [of(*rows) for rows in variants]
    assert len(set(fingerprints)) == len(variants)
    assert of(other, one) == fingerprints[0]


def test_the_cdms_fingerprint_notices_one_changed_value(engine):
    tables = small_cdm()
    turned = tables | {"person": tables["person"].take([1, 0])}
    fingerprints = []
    for each in (tables, turned, changed(tables, "measurement", value_as_number=[0.2])):
        with engine.open(each) as cdm:
            fingerprints.append(cdm.fingerprint())
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


def test_a_query_reads_the_cdm_and_its_vocabulary(cdm):
    found = cdm.select(
        "SELECT concept_name, sum(person_id) AS total, avg(person_id) AS mean FROM PERSON "
        "JOIN concept ON concept_id = gender_concept_id GROUP BY concept_name; -- By sex."
    )
    assert found.to_pylist() == [{"concept_name": "FEMALE", "total": 3, "mean": 1.5}]
    assert {"person", "concept"} <= set(cdm.select("SHOW TABLES")["name"].to_pylist())


@pytest.mark.parametrize(
    "sql",
    [
        "DELETE FROM person",
        "DROP TABLE person",
        "INSERT INTO person SELECT * FROM person",
        "SELECT 1; DROP TABLE person",
        "WITH gone AS (DELETE FROM person RETURNING *) SELECT * FROM gone",
        "SELECT * INTO copied FROM person",
        "CREATE TEMPORARY VIEW copied AS SELECT * FROM person",
        "SELECT * FROM person FOR UPDATE",
        "SET search_path = other",
        "SELECT set_config('transaction_read_only', 'off', true)",
        "SELECT java_method('java.lang.Math', 'random')",
        "SELECT TRANSFORM(person_id) USING 'cat' FROM person",
        "SELECT * FROM parquet.person",
        "SELECT no_such_column FROM person",
        "SELECT 'unclosed",
        "",
    ],
)
def test_a_query_can_do_nothing_but_read(cdm, sql):
    with pytest.raises(InputError):
        cdm.select(sql)
    assert cdm.select("SELECT count(*) AS n FROM person").to_pylist() == [{"n": 2}]


def test_columns_of_other_types_give_the_same_cohort(engine):
    tables = changed(
        small_cdm(),
        "drug_exposure",
        person_id=[Decimal("1.0")],
        drug_concept_id=[" 101"],
        drug_exposure_start_date=[datetime(2020, 1, 1, 23, tzinfo=UTC)],
        drug_exposure_end_date=["20200130"],
        days_supply=[30.0],
        visit_occurrence_id=[""],
    )
    tables["DRUG_EXPOSURE"] = tables.pop("drug_exposure")
    tables["person"] = tables["person"].rename_columns(
        [n.upper() for n in tables["person"].column_names]
    )
    with engine.open(tables) as cdm:
        cohort = build_cohorts(cdm, USERS, of_people_in=None)["cohort"]
    assert cohort.to_numpy().tolist() == [[1, 1, t.day(0), t.day(29)]]


@pytest.mark.parametrize("word", ["NA", r"\N"])
def test_words_for_a_missing_value_are_missing_on_every_engine(engine, word):
    tables = changed(small_cdm(), "drug_exposure", days_supply=[word])
    rows = tables["concept"].num_rows
    tables = changed(tables, "concept", standard_concept=[word] * rows)
    with engine.open(tables) as cdm:
        marks = rows_of(cdm, "SELECT count(standard_concept) AS n FROM concept")
        supplies = rows_of(cdm, "SELECT count(days_supply) AS n FROM drug_exposure")
    assert marks == supplies == [{"n": 0}]


def test_values_that_a_cast_would_change_are_refused_together(engine):
    tables = changed(
        small_cdm(),
        "drug_exposure",
        person_id=[float(2**60)],
        drug_concept_id=[Decimal("101.5")],
        drug_exposure_start_date=["03/04/2020"],
    )
    with engine.open(tables) as cdm, pytest.raises(InputError) as refusal:
        cdm.fingerprint()
    columns = ["person_id", "drug_concept_id", "drug_exposure_start_date"]
    for column, fault in zip(columns, refusal.value.faults, strict=True):
        assert f"column {column}" in fault


def test_a_misspelt_schema_is_named(server):
    place = server.load({}).with_schemas(vocabulary="vocabulry")
    with pytest.raises(InputError, match="vocabulry"):
        place.open_briefly().__enter__()


@pytest.mark.parametrize("scratch", [None, "scratch"])
def test_scratch_tables_go_away_after_a_failure(server, scratch):
    place = server.load(small_cdm()).with_schemas(scratch=scratch)
    failing = "SELECT CAST(concept_name AS BIGINT) AS number FROM concept, kept"

    def fail_midway(cdm):
        with cdm.staged_select("kept", "SELECT * FROM person"):
            assert server.scratch_tables(cdm)
            rows_of(cdm, failing)

    with place.open_briefly() as cdm:
        for _ in range(2):
            with pytest.raises(InputError, match="stopped a query"):
                fail_midway(cdm)
            assert not server.scratch_tables(cdm)


def test_a_trap_in_sql_text_is_refused_on_a_server(server):
    with server.open(small_cdm()) as cdm, pytest.raises(InputError, match="NOT EXISTS"):
        rows_of(cdm, "SELECT person_id FROM person ANTI JOIN drug_exposure USING (person_id)")
