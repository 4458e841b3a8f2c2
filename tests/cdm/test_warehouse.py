import os
import signal
import sqlite3
import subprocess
import sys
import traceback
from contextlib import closing, contextmanager
from decimal import Decimal

import duckdb
import pandas as pd
import pytest
import sqlalchemy as sa
import sqlglot
from sqlalchemy.dialects import mssql, oracle

from ohdsi_lite import InputError, Progress, check_study, load_cdm, run_study, search_concepts
from ohdsi_lite.cdm.cohorts import build
from ohdsi_lite.cdm.warehouse import reaching, selects
from ohdsi_lite.cdm.warehouse.selects import Wanted, people_with
from ohdsi_lite.run.sites import Site
from ohdsi_lite.study.reading import read_study
from testbed import atlas_json, studies
from testbed.commands import as_json, command
from testbed.servers import closed_port
from testbed.timelines import ANGIOEDEMA, LISINOPRIL_TABLET, THIAZIDE_TABLET, Timelines
from testbed.warehouses import store

pytestmark = pytest.mark.slow

LONG_IDS = [-(2**63), 2**53 + 1, 2**63 - 1]
TAKERS = [*range(1, 21), *LONG_IDS]
STUDY = {
    "cohorts": {"a": {"drugs": [100]}, "b": {"drugs": [200]}, "o": {"conditions": [ANGIOEDEMA]}},
    "questions": [{"target": "a", "comparator": "b", "outcomes": ["o"]}],
    "analyses": {"crude": {"design": "cohort_method", "adjustment": {"method": "none"}}},
}
BY_SOURCE_VALUE = {
    "sql": {
        "text": "SELECT person_id AS subject_id, condition_start_date AS cohort_start_date "
        "FROM condition_occurrence WHERE condition_source_value = 'T78.3'"
    }
}


def with_cohorts(**cohorts):
    return STUDY | {"cohorts": STUDY["cohorts"] | cohorts}


def tiny():
    timelines = Timelines()
    timelines.ingredient(900, "β-blocker 'Ω' \\ 100%")
    for number in [*TAKERS, *range(21, 31)]:
        person = timelines.person(number)
        taken = LISINOPRIL_TABLET if number % 2 else THIAZIDE_TABLET
        person.drug(taken if number in TAKERS else 900, 0, 30)
        person.condition(ANGIOEDEMA, number % 17, condition_source_value="T78.3")
        person.measurement(7, 3, value_as_number=0.1 + number % 5 / 3 if number % 3 else None)
    timelines.add("measurement", measurement_concept_id=7)  # of nobody
    return timelines


def fingerprint(source):
    with Site("", str(source), 1).open_briefly() as cdm:
        return cdm.fingerprint()


def rows(file, sql):
    with duckdb.connect(file, read_only=True) as connection:
        return connection.execute(sql).fetchall()


class Meddling(Progress):
    """Does something once the first rows of a table have come."""

    def __init__(self, table, act):
        self.label, self.act, self.warnings = f"Copying {table}", [act], []

    @contextmanager
    def stage(self, label, total=None):
        yield lambda _: label == self.label and self.act and self.act.pop()()

    def warn(self, message):
        self.warnings.append(message)


def interrupt():
    raise KeyboardInterrupt


@pytest.fixture(scope="module")
def parquet(files):
    return files.load(tiny().arrow()).source


@pytest.fixture(scope="module")
def whole(parquet):
    return fingerprint(parquet)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "cdm.duckdb"


@pytest.fixture
def in_parts(monkeypatch):
    monkeypatch.setattr(selects, "PART_ROWS", 16)
    monkeypatch.setattr(reaching, "BATCH_ROWS", 12)


@pytest.fixture
def sent():
    statements = []

    def note(connection, cursor, statement, *_):
        statements.append(statement)

    sa.event.listen(sa.Engine, "before_cursor_execute", note)
    yield statements
    sa.event.remove(sa.Engine, "before_cursor_execute", note)


def test_a_copy_that_was_stopped_goes_on_and_equals_the_files(
    warehouse, whole, out, in_parts, sent
):
    stored = store(warehouse, tiny().arrow())
    with pytest.raises(KeyboardInterrupt):
        load_cdm(stored.url, out, **stored.schemas, progress=Meddling("measurement", interrupt))
    assert [each.name for each in out.parent.iterdir()] == ["cdm.duckdb.unfinished"]
    assert not next(out.parent.iterdir()).stat().st_mode & 0o077
    sent.clear()
    loaded = load_cdm(stored.url, out, **stored.schemas)
    assert fingerprint(out) == whole
    assert (loaded.rows["person"], loaded.rows["measurement"]) == (33, 34)
    assert "death" in loaded.absent
    assert list(out.parent.iterdir()) == [out]
    assert not out.stat().st_mode & 0o077
    fetched = " ".join(each.lower() for each in sent if "sum(" not in each)
    assert "value_as_number" in fetched
    assert "drug_exposure_start_date" not in fetched
    assert "source_value" not in fetched
    assert {each.split()[0].upper() for each in sent} <= {"SELECT", "SHOW", "PRAGMA"}


def test_only_the_people_with_the_drugs_are_copied(warehouse, out):
    stored = store(warehouse, tiny().arrow())
    load_cdm(stored.url, out, study=STUDY, exposed_only=True, **stored.schemas)
    for table in ("person", "observation_period", "condition_occurrence", "measurement"):
        assert sorted(rows(out, f"SELECT person_id FROM {table}")) == sorted(zip(TAKERS))


def test_a_table_that_changes_meanwhile_stops_the_copy(warehouse, out):
    stored = store(warehouse, tiny().arrow())
    table = "{}drug_exposure" if "psycopg" in stored.url else "{}DRUG_EXPOSURE"
    change = f"UPDATE {table} SET drug_concept_id = 900 WHERE person_id = 1"
    meddling = Meddling("person", lambda: stored.execute(change))
    with pytest.raises(InputError, match="drug_exposure changed"):
        load_cdm(stored.url, out, **stored.schemas, progress=meddling)
    assert not list(out.parent.iterdir())


def test_rows_that_go_missing_on_the_way_stop_the_copy(sqlite, out, monkeypatch):
    batches = reaching.Warehouse.batches
    monkeypatch.setattr(
        reaching.Warehouse, "batches", lambda *given: (each[1:] for each in batches(*given))
    )
    with pytest.raises(InputError, match="nothing was kept"):
        load_cdm(store(sqlite, tiny().arrow()).url, out)
    assert not list(out.parent.iterdir())


def test_parts_of_older_data_are_not_used(sqlite, out):
    stored = store(sqlite, tiny().arrow())
    with pytest.raises(KeyboardInterrupt):
        load_cdm(stored.url, out, progress=Meddling("measurement", interrupt))
    stored.execute("UPDATE drug_exposure SET drug_concept_id = 900")
    load_cdm(stored.url, out, progress=(watcher := Meddling("", None)))
    assert len(watcher.warnings) == 1
    assert rows(out, "SELECT DISTINCT drug_concept_id FROM drug_exposure") == [(900,)]


KILLED_IN_A_PART = """
import os, sys
from ohdsi_lite.cdm.engines.address import Schemas
from ohdsi_lite.cdm.cohorts import build
from ohdsi_lite.cdm.warehouse import copying, extent, reaching
from ohdsi_lite.io.progress import Progress
batches = reaching.Warehouse.batches
def killing(self, select, label):
    yield from batches(self, select, label)
    if label == "measurement":
        os.kill(os.getpid(), 9)
reaching.Warehouse.batches = killing
out = copying.Path(sys.argv[2])
copying.copy_warehouse(sys.argv[1], Schemas(), extent.Demand.of([]), None, out, Progress())
"""


def test_a_copy_that_was_killed_goes_on(sqlite, whole, out, sent):
    url = store(sqlite, tiny().arrow()).url
    ran = subprocess.run([sys.executable, "-c", KILLED_IN_A_PART, url, out], check=False)
    assert (ran.returncode, out.exists()) == (-signal.SIGKILL, False)
    assert as_json("load", url, "--out", out)["rows"]["measurement"] == 34
    assert not [each for each in sent if "DAYS_SUPPLY" in each and "sum(" not in each]
    assert fingerprint(out) == whole


def test_two_loads_cannot_write_one_file(sqlite, whole, out):
    url = store(sqlite, tiny().arrow()).url

    def second():
        with pytest.raises(InputError, match="Another load"):
            load_cdm(url, out)

    load_cdm(url, out, progress=Meddling("person", second))
    assert fingerprint(out) == whole


@pytest.fixture(scope="module")
def cut(sqlite, tmp_path_factory):
    file = tmp_path_factory.mktemp("cut") / "cut.duckdb"
    load_cdm(store(sqlite, tiny().arrow()).url, file, study=STUDY, exposed_only=True)
    return file


NEEDING_EVERYONE = {
    "without a comparator": STUDY | {"analyses": {"s": {"design": "sccs"}}},
    "drugs alone": with_cohorts(b={"drugs": [200], "conditions": [ANGIOEDEMA]}),
    "cohort o is not": with_cohorts(o={"conditions": [ANGIOEDEMA], "cohort_id": 5}),
    "may compare people": with_cohorts(o=BY_SOURCE_VALUE),
    "other drugs": STUDY | {"controls": {"negative_exposures": [{"target": [900]}]}},
}
NEEDING_MORE = NEEDING_EVERYONE | {
    "the drugs 900": with_cohorts(b={"drugs": [900]}),
    "condition_source_value": with_cohorts(o=BY_SOURCE_VALUE),
    "cohort 7 of": with_cohorts(o={"table": "cohort", "id": 7}),
}


@pytest.mark.parametrize("cause", NEEDING_MORE)
def test_a_copy_refuses_a_study_that_needs_more(cut, cause, tmp_path):
    with pytest.raises(InputError, match=f"is a copy.*{cause}"):
        run_study(NEEDING_MORE[cause], cdm=cut, out=tmp_path)


@pytest.mark.parametrize("cause", NEEDING_EVERYONE)
def test_a_study_that_needs_everyone_is_not_cut(cause, out):
    with pytest.raises(InputError, match=cause):
        load_cdm("sqlite:///unread.db", out, study=NEEDING_EVERYONE[cause], exposed_only=True)


def test_a_cut_is_not_forgotten(cut, out):
    assert search_concepts("angioedema", cdm=cut).attrs["warnings"]
    load_cdm(cut, out)
    with pytest.raises(InputError, match="is a copy"):
        check_study(with_cohorts(b={"drugs": [900]}), cdm=out)
    with pytest.raises(InputError, match="itself a copy"):
        load_cdm(f"duckdb:///{out}", out.with_name("again.duckdb"))


def test_open_periods_need_everyone(sqlite, out):
    stored = store(sqlite, tiny().arrow())
    stored.execute("UPDATE observation_period SET observation_period_end_date = '2099-12-31'")
    with pytest.raises(InputError, match="still open"):
        load_cdm(stored.url, out, study=STUDY, exposed_only=True)


def test_a_cut_copy_gives_the_estimates_of_the_whole(sqlite, tmp_path, out):
    timelines = studies.small_cdm(people=300)
    for number in range(1000, 1100):
        timelines.person(number).condition(ANGIOEDEMA, 5)
    timelines.write(folder := tmp_path / "files")
    study = STUDY | {"blind": False}
    load_cdm(store(sqlite, folder).url, out, study=study, exposed_only=True)
    assert rows(out, "SELECT count(*) FROM person") == [(300,)]
    whole, cut = (run_study(study, cdm=cdm, out=f"{cdm}-results") for cdm in (folder, out))
    assert whole.estimates.rr.notna().all()
    pd.testing.assert_frame_equal(whole.estimates, cut.estimates, check_exact=True)
    assert "holds only the people" in cut.report.read_text("utf-8")


def test_the_columns_and_cohorts_of_several_studies_are_copied(sqlite, out):
    stored = store(sqlite, tiny().arrow())
    stored.execute(
        "CREATE VIEW Results AS SELECT 7 + person_id % 2 AS cohort_definition_id, person_id AS "
        "subject_id, '2010-01-05' AS cohort_start_date, '2010-01-05' AS cohort_end_date "
        "FROM person WHERE person_id BETWEEN 1 AND 10"
    )
    asked = [with_cohorts(o=BY_SOURCE_VALUE), with_cohorts(o={"table": "main.results", "id": 7})]
    assert load_cdm(stored.url, out, study=asked).rows["main.results"] == 5
    assert rows(out, "SELECT DISTINCT condition_source_value FROM condition_occurrence") == [
        ("T78.3",)
    ]
    for study in asked:
        check_study(study, cdm=out)
    with pytest.raises(InputError, match="cohort 8 of"):
        check_study(with_cohorts(o={"table": "main.results", "id": 8}), cdm=out)


def test_an_atlas_definition_finds_in_the_copy_all_that_it_reads(sqlite, parquet, out):
    entry = {"ConditionOccurrence": {"ConditionSourceConcept": 1}}
    study = with_cohorts(
        a={"atlas": atlas_json.new_users()}, o={"atlas": atlas_json.with_entry(entry)}
    )
    load_cdm(store(sqlite, tiny().arrow()).url, out, study=study)
    found = set()
    for source in (parquet, str(out)):
        with Site("", source, 1).open_briefly() as cdm:
            found.add(build.fingerprint(cdm, read_study(study).definitions()))
    assert len(found) == 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("UPDATE person SET year_of_birth = 'old' WHERE person_id = 3", "year_of_birth: 'old'"),
        ("UPDATE person SET person_id = 3.5 WHERE person_id = 3", "person_id: '3.5'"),
        ("UPDATE drug_exposure SET drug_exposure_end_date = '3/4/2010'", "only one way"),
        ("ALTER TABLE person DROP COLUMN year_of_birth", "lacks year_of_birth"),
        ("DROP TABLE concept", "no table concept"),
    ],
)
def test_unreadable_data_are_refused_with_the_cause(sqlite, out, change, cause):
    stored = store(sqlite, tiny().arrow())
    stored.execute(change)
    with pytest.raises(InputError, match=cause):
        load_cdm(stored.url, out)
    assert not out.exists()


@pytest.mark.xdist_group("postgres")
def test_ids_keep_every_digit_or_are_refused(postgres, whole, out):
    stored = store(postgres, tiny().arrow())
    stored.execute("ALTER TABLE {}person ALTER person_id TYPE numeric(38, 4)")
    stored.execute("ALTER TABLE {}drug_exposure ALTER drug_concept_id TYPE real")
    with pytest.raises(InputError, match="single-precision"):
        load_cdm(stored.url, out, **stored.schemas)
    stored.execute("ALTER TABLE {}drug_exposure ALTER drug_concept_id TYPE double precision")
    load_cdm(stored.url, out, **stored.schemas)
    assert fingerprint(out) == whole


@pytest.mark.xdist_group("mariadb")
def test_the_password_comes_from_the_environment(mariadb, out, monkeypatch):
    url = store(mariadb, tiny().arrow()).url.replace(f":{mariadb.secret}", "")
    monkeypatch.setenv(reaching.PASSWORD_VARIABLE, "hunter2@/:")
    said = command("load", url, "--out", out, exit_code=2).output
    assert reaching.PASSWORD_VARIABLE in said
    assert "hunter2" not in said
    monkeypatch.setenv(reaching.PASSWORD_VARIABLE, mariadb.secret)
    assert mariadb.secret not in command("load", url, "--out", out).output
    assert mariadb.secret.encode() not in out.read_bytes()


@pytest.mark.parametrize(
    "url",
    [
        "postgresql+psycopg://ana:hunter2@127.0.0.1:{}/omop",
        "mariadb+pymysql://ana:hunter2@127.0.0.1:{}/omop",
        "mariadb+pymysql://ana@127.0.0.1:{}/omop?password=hunter2",
        "mariadb+pymysql://ana:x@hunter2@127.0.0.1:{}/omop",
        "mariadb+pymysql://ana:hunter2/omop",
        "nosuch://ana:hunter2@127.0.0.1:{}/omop",
        "jdbc:nosuch://127.0.0.1:{};password=hunter2",
        "nosuch:/ana:hunter2@127.0.0.1:{}/omop",
        "sqlite:///absent.db?password=hunter2",
    ],
)
def test_no_fault_shows_a_password(url, out):
    with closed_port() as port, pytest.raises(InputError) as refusal:
        load_cdm(url.format(port), out)
    assert "hunter2" not in "".join(traceback.format_exception(refusal.value))
    assert not list(out.parent.iterdir())
    assert not os.path.exists("absent.db")  # noqa: PTH110


@pytest.mark.parametrize(
    "query", ["token=hunter2%21", "odbc_connect=UID%3Dana%3BPWD%3D%7Bhunter2%3B%21%7D"]
)
def test_a_driver_that_repeats_a_secret_is_censored(query, out, monkeypatch):
    def blurt(url, **_):
        raise RuntimeError(f"bad login {url} {dict(url.query)}")

    monkeypatch.setattr(sa, "create_engine", blurt)
    with pytest.raises(InputError, match="bad login") as refusal:
        load_cdm(f"nosuch:///?{query}", out)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("option", ["--exposed-only", "--cdm-schema=a", "--study=a.toml"])
def test_an_option_that_would_go_unused_is_refused(parquet, out, option):
    said = command("load", parquet, "--out", out, option, exit_code=2).output
    assert option.partition("=")[0] in said


@pytest.mark.parametrize(("dialect", "name"), [(mssql, "tsql"), (oracle, "oracle")])
def test_the_statements_compile_for_servers_that_are_not_run(sqlite, dialect, name):
    warehouse = reaching.Warehouse(store(sqlite, tiny().arrow()).url)
    with warehouse.connected():
        drugs, ancestry = (warehouse.find("main", t) for t in ("drug_exposure", "concept_ancestor"))
    takers = people_with(range(1, 2502), [drugs], ancestry)
    names = ["person_id", "drug_concept_id", "drug_exposure_start_date"]
    wanted = Wanted(drugs, names, [drugs.columns["person_id"].in_(takers)])
    parts = wanted.parts([3_000_000, Decimal(-5), Decimal(10**18)])
    assert len(parts) == 3
    for select in (wanted.census(), *parts):
        compiled = select.compile(dialect=dialect.dialect())
        assert not compiled.params
        tree = sqlglot.parse_one(str(compiled), read=name)  # a second library's opinion
        assert isinstance(tree, sqlglot.exp.Select)
        assert max(len(each.expressions) for each in tree.find_all(sqlglot.exp.In)) == 1000


def test_sqlite_is_left_as_it_was(sqlite, out):
    url = store(sqlite, tiny().arrow()).url
    with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as watcher:
        before = watcher.execute("PRAGMA data_version").fetchall()
        load_cdm(url, out)
        assert watcher.execute("PRAGMA data_version").fetchall() == before
