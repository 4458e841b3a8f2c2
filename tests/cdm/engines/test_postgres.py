from dataclasses import replace

import pyarrow as pa
import pytest

from ohdsi_lite.cdm.checks import data_findings
from ohdsi_lite.errors import InputError
from testbed.servers import ON_POSTGRES, closed_port
from tests.cdm.engines.tour import small_cdm

pytestmark = ON_POSTGRES
# Far more rows than fit in a batch, or than could be read in a test.
ENDLESS = "SELECT a.concept_id FROM " + ", ".join(f"concept AS {name}" for name in "abcdefgh")


@pytest.fixture
def place(postgres):
    return postgres.load(small_cdm())


def cut_connection(postgres, cdm):
    postgres.rows(f"SELECT pg_terminate_backend({cdm._engine._pid}, 5000)")


def test_a_wrong_password_is_a_message_without_it(place, monkeypatch):
    monkeypatch.setenv("PGPASSWORD", "hunter2")
    with pytest.raises(InputError, match=r"authentication failed.*PGPASSWORD") as refusal:
        place.open_briefly().__enter__()
    assert "hunter2" not in str(refusal.value)


def test_a_role_that_is_read_only_by_default_is_told_what_works(postgres, place):
    def stage(source):
        with replace(place, source=source).open_briefly() as cdm:
            return len(cdm.look_up("concepts", [100]))

    postgres.execute("ALTER ROLE reader SET default_transaction_read_only = on")
    try:
        with pytest.raises(InputError, match="ohdsi-lite load") as refusal:
            stage(place.source)
        [advised] = [word for word in str(refusal.value).split() if word.startswith("options=")]
        assert stage(f"{place.source}?{advised}") == 1
    finally:
        postgres.execute("ALTER ROLE reader RESET default_transaction_read_only")


def test_a_refused_connection_is_a_message(place):
    blames_no_password = r"Cannot connect.*refused(?!.*PGPASSWORD)"
    with closed_port() as port, pytest.raises(InputError, match=blames_no_password):
        replace(
            place, source=f"postgresql://reader@127.0.0.1:{port}/omop"
        ).open_briefly().__enter__()


@pytest.mark.parametrize("scratch", [None, "scratch"])
def test_a_lost_connection_is_a_message_and_leaves_no_table(postgres, place, scratch):
    with (
        place.with_schemas(scratch=scratch).open_briefly() as cdm,
        cdm.staged_select("kept", "SELECT * FROM person"),
    ):
        cut_connection(postgres, cdm)
        with pytest.raises(InputError, match="was lost"):
            cdm.fingerprint()
    assert not postgres.rows("SELECT 1 FROM pg_class WHERE relname ~ '^ohdsi_lite'")


def test_a_result_that_is_cut_short_is_never_taken_as_whole(postgres, place):
    with place.open_briefly() as cdm:
        assert cdm.filled
        batches = cdm._engine.stream(ENDLESS)
        assert next(batches).num_rows
        postgres.rows(f"SELECT pg_terminate_backend({cdm._engine._pid})")
        with pytest.raises(InputError, match="was lost"):
            list(batches)


def test_a_failure_while_reading_a_result_frees_the_connection(postgres, place):
    with place.open_briefly() as cdm:
        with cdm.staged_select("kept", "SELECT * FROM person"):
            batches = cdm._engine.stream(ENDLESS)
            next(batches)
        assert not postgres.scratch_tables(cdm)
        with pytest.raises(RuntimeError, match="cut this result short"):
            list(batches)


def test_the_study_sees_the_data_that_its_fingerprint_saw(postgres, place):
    with place.open_briefly() as cdm:
        before = cdm.fingerprint()
        postgres.execute(f"UPDATE {place.schemas.cdm}.person SET year_of_birth = 1961")
        assert cdm.fingerprint() == before
    with place.open_briefly() as cdm:
        assert cdm.fingerprint() != before


def test_a_table_that_may_not_be_read_is_not_taken_as_empty(postgres, place):
    postgres.execute(f"REVOKE SELECT ON {place.schemas.cdm}.measurement FROM reader")
    with place.open_briefly() as cdm, pytest.raises(InputError, match=r"measurement.*SELECT"):
        cdm.fingerprint()


def test_a_scratch_schema_serves_a_user_without_temporary_tables(postgres, place):
    postgres.execute("REVOKE TEMPORARY ON DATABASE postgres FROM PUBLIC")
    try:
        with place.open_briefly() as cdm, pytest.raises(InputError, match="scratch_schema"):
            data_findings(cdm)
        with (
            place.with_schemas(scratch="scratch").open_briefly() as cdm,
            cdm.uploaded("ours", pa.table({"number": [1]})),
        ):
            assert len(data_findings(cdm))
    finally:
        postgres.execute("GRANT TEMPORARY ON DATABASE postgres TO PUBLIC")


def test_the_server_itself_keeps_a_query_from_writing(postgres, place):
    schema = place.schemas.cdm
    postgres.execute(
        f"CREATE SEQUENCE {schema}.counter",
        f"GRANT ALL ON {schema}.counter TO reader",
        f"CREATE VIEW {schema}.counting AS SELECT nextval('{schema}.counter')",
    )
    with place.open_briefly() as cdm, pytest.raises(InputError, match="read-only"):
        cdm.select("SELECT * FROM counting")


def test_scratch_tables_have_statistics_and_leave_no_locks(postgres, place):
    def locks():
        return postgres.rows(f"SELECT count(*) FROM pg_locks WHERE pid = {cdm._engine._pid}")

    with place.open_briefly() as cdm:
        data_findings(cdm)
        before = locks()
        with (
            cdm.uploaded("ours", pa.table({"number": [1, 2, 3]})),
            cdm.staged_select("kept", "SELECT * FROM ours WHERE number > 1"),
        ):
            sizes = cdm._engine._table("SELECT reltuples FROM pg_class WHERE relname ~ '^ohdsi'")
        assert sorted(sizes["reltuples"].to_pylist()) == [2, 3]
        data_findings(cdm)
        assert locks() == before


def test_infinite_dates_count_as_no_date(postgres, place):
    table = f"{place.schemas.cdm}.drug_exposure"
    postgres.execute(f"UPDATE {table} SET drug_exposure_start_date = '-infinity'")
    with place.open_briefly() as cdm:
        findings = data_findings(cdm)
    assert findings[findings.check == "No date"].table.tolist() == ["drug_exposure"]
