"""No number comes from data that changed while they were read."""

import os
import shutil
import zipfile
from contextlib import contextmanager
from dataclasses import replace

import duckdb
import pyarrow.parquet as pq
import pytest

import ohdsi_lite
from ohdsi_lite.cdm.cohorts.build import build_cohorts, fingerprint
from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.cdm.files import loading
from ohdsi_lite.cdm.files.watch import CdmChangedError
from ohdsi_lite.io.progress import Progress
from ohdsi_lite.run import pipeline as study_run
from ohdsi_lite.run.folder import read_results
from ohdsi_lite.run.sites import Site
from testbed import timelines as t
from testbed.outputs import undrawn
from testbed.servers import ON_POSTGRES, ON_SPARK
from testbed.studies import write_study

pytestmark = pytest.mark.slow

TABLE = "condition_occurrence"
ASTHMA = {1: CohortDefinition(conditions=[t.ASTHMA])}


def people(count):
    timelines = t.Timelines()
    for number in range(1, count + 1):
        timelines.person(number).condition(t.ASTHMA, 0)
    return timelines


def size(cdm, definitions=ASTHMA):
    found = len(build_cohorts(cdm, definitions, of_people_in=None)["cohort"])
    cdm.confirm()
    return found


@contextmanager
def refusing(place, definitions=ASTHMA):
    """The data are changed in the block, after the fingerprint."""
    reached = []

    with pytest.raises(CdmChangedError), place.open_briefly() as cdm:  # noqa: PT012
        fingerprint(cdm, definitions.values())
        assert size(cdm, definitions) == 3
        yield cdm
        reached.append(True)
        size(cdm, definitions)
    assert reached


def at(source, vocabulary=None):
    return Site("", str(source), 1, vocabulary and str(vocabulary))


@contextmanager
def halved(file, aside):
    """Another file stands in for a while. The first comes back with its own times."""
    rows = pq.read_table(file)
    file.rename(aside)
    pq.write_table(rows.slice(0, len(rows) // 2), file)
    try:
        yield
    finally:
        aside.replace(file)


@pytest.mark.parametrize("step", ["examine", "build_cohorts"])
@undrawn()
def test_a_file_that_is_replaced_and_put_back_leaves_nothing_behind(
    small_cdm, small_run, tmp_path, monkeypatch, step
):
    cdm, study = shutil.copytree(small_cdm, tmp_path / "cdm"), write_study(tmp_path)
    real, out = getattr(study_run, step), tmp_path / "disturbed"

    def disturbed(*arguments, **options):
        with halved(cdm / f"{TABLE}.parquet", tmp_path / "aside"):
            return real(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(study_run, step, disturbed)
        with pytest.raises(CdmChangedError, match=TABLE):
            ohdsi_lite.run_study(study, cdm=cdm, out=out)
    assert not (out / "results.duckdb").exists()
    ohdsi_lite.run_study(study, cdm=cdm, out=out)
    assert read_results(out).equals(read_results(small_run))


def test_a_step_that_swallows_the_fault_is_not_kept(tmp_path):
    folder = people(3).write(tmp_path / "cdm")
    with refusing(at(folder)) as cdm:
        with (
            halved(folder / f"{TABLE}.parquet", tmp_path / "aside"),
            pytest.raises(CdmChangedError),
        ):
            size(cdm)
        with pytest.raises(CdmChangedError):
            cdm.confirm()


def rewrite(folder, file):
    """With the same size and time of writing."""
    before = file.stat()
    file.write_bytes(file.read_bytes())
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def add_part(folder, file):
    (folder / "death").mkdir()
    shutil.copy(file, folder / "death" / f"part-1{file.suffix}")


CHANGES = {
    "rewritten": rewrite,
    "removed": lambda folder, file: file.unlink(),
    "cut short": lambda folder, file: file.write_bytes(file.read_bytes()[:20]),
    "added": add_part,
    "folder moved and back": lambda folder, _: folder.rename(f"{folder}2").rename(folder),
}


@pytest.mark.skipif(os.name == "nt", reason="Windows has no time of a file's last change")
@pytest.mark.parametrize("kind", ["parquet", "csv"])
@pytest.mark.parametrize("change", CHANGES)
def test_each_change_to_a_folder_stops_the_reading(tmp_path, kind, change):
    folder = people(3).write(tmp_path / "cdm", kind)
    with refusing(at(folder)):
        CHANGES[change](folder, folder / f"{TABLE}.{kind}")


def test_files_that_are_no_tables_may_come_and_go(tmp_path):
    folder = people(3).write(tmp_path / "cdm")
    (folder / "notes.txt").write_text("one")
    with at(folder).open_briefly() as cdm:
        cdm.fingerprint()
        for name in (".DS_Store", "notes.txt", "study.toml"):
            (folder / name).write_text("other")
        assert size(cdm) == 3


def test_a_vocabulary_of_its_own_is_watched(tmp_path):
    folder, words = people(3).write(tmp_path / "cdm"), people(1).write(tmp_path / "words")
    with refusing(at(folder, words)):
        (words / "concept_ancestor.parquet").unlink()


def test_a_table_of_cohorts_is_watched(tmp_path):
    folder = people(3).write(tmp_path / "cdm")
    rows = """SELECT 7 AS cohort_definition_id, person_id AS subject_id,
        condition_start_date AS cohort_start_date, condition_start_date AS cohort_end_date"""
    file = folder / "ours.parquet"
    duckdb.sql(f"COPY ({rows} FROM '{folder / TABLE}.parquet') TO '{file}'")
    with refusing(at(folder), {1: CohortDefinition(table="ours", id=7)}):
        pq.write_table(pq.read_table(file).slice(1), file)


def test_a_zip_is_watched(tmp_path):
    archive = shutil.make_archive(tmp_path / "cdm", "zip", people(3).write(tmp_path / "cdm"))
    with refusing(at(archive)), zipfile.ZipFile(archive, "a") as zipped:
        zipped.writestr("death.csv", "person_id,death_date")


def database(folder, kind):
    with duckdb.connect(folder.with_suffix(".duckdb")) as connection:
        for file in folder.iterdir():
            connection.execute(f"CREATE {kind} {file.stem} AS FROM read_parquet('{file}')")
    return folder.with_suffix(".duckdb")


def test_a_duckdb_file_that_is_copied_over_is_noticed(tmp_path):
    first, second = (database(people(n).write(tmp_path / f"cdm{n}"), "TABLE") for n in (3, 2))
    with refusing(at(first)):
        shutil.copyfile(second, first)


def test_the_files_behind_a_duckdb_file_s_views_are_watched(tmp_path):
    folder = people(3).write(tmp_path / "cdm")
    with refusing(at(database(folder, "VIEW"))):
        people(2).write(tmp_path / "less").joinpath(f"{TABLE}.parquet").replace(
            folder / f"{TABLE}.parquet"
        )


def test_a_load_of_changing_files_writes_nothing(tmp_path, monkeypatch):
    folder, real = people(3).write(tmp_path / "cdm"), loading._copy_tables

    def disturbed(*arguments):
        with halved(folder / f"{TABLE}.parquet", tmp_path / "aside"):
            return real(*arguments)

    monkeypatch.setattr(loading, "_copy_tables", disturbed)
    with pytest.raises(CdmChangedError):
        loading.load_files(str(folder), None, tmp_path / "new.duckdb", 1, Progress())
    assert [path.name for path in tmp_path.iterdir()] == ["cdm"]


@ON_POSTGRES
def test_postgresql_keeps_showing_the_rows_of_the_fingerprint(postgres):
    place = postgres.load(people(3).arrow())
    with place.open_briefly() as cdm:
        cdm.fingerprint()
        postgres.execute(f"DELETE FROM {place.schemas.cdm}.{TABLE}")
        assert size(cdm) == 3


@ON_POSTGRES
def test_a_schema_that_takes_the_place_of_postgresql_s_is_noticed(postgres):
    place, other = (postgres.load(people(count).arrow()) for count in (3, 2))
    name = place.schemas.cdm
    with refusing(place):
        postgres.execute(
            f"ALTER SCHEMA {name} RENAME TO {name}_old",
            f"ALTER SCHEMA {other.schemas.cdm} RENAME TO {name}",
        )


@ON_POSTGRES
def test_a_table_that_is_reloaded_before_postgresql_locks_it_is_noticed(postgres):
    place = postgres.load(people(3).arrow())
    table = f"{place.schemas.cdm}.{TABLE}"
    with pytest.raises(CdmChangedError, match=TABLE), place.open_briefly() as cdm:  # noqa: PT012
        postgres.execute(f"TRUNCATE {table}")
        cdm.fingerprint()


@ON_POSTGRES
def test_a_foreign_table_is_outside_postgresql_s_snapshot_and_is_read_again(postgres):
    place, file = postgres.load(people(3).arrow()), postgres.folder / "conditions.csv"
    rows = [f"{person},{t.ASTHMA},2010-01-01\n" for person in (1, 2, 3)]
    file.write_text("".join(rows))
    table = f"{place.schemas.cdm}.{TABLE}"
    postgres.execute(
        "CREATE EXTENSION file_fdw",
        "CREATE SERVER files FOREIGN DATA WRAPPER file_fdw",
        f"DROP TABLE {table}",
        f"CREATE FOREIGN TABLE {table}_file (person_id int, condition_concept_id int, "
        f"condition_start_date date) SERVER files OPTIONS (filename '{file}', format 'csv')",
        f"CREATE VIEW {table} AS SELECT * FROM {table}_file",
    )
    with refusing(place):
        file.write_text(rows[0])


@ON_SPARK
@pytest.mark.parametrize("way", ["folder", "catalog", "connect", "view"])
def test_spark_s_tables_are_watched(spark, way):
    place = spark.load(people(3).arrow())
    schema = place.schemas.cdm
    file = spark.folder / schema / f"{TABLE}.parquet"
    if way == "view":
        spark.execute(
            f"CREATE TABLE {schema}.behind USING PARQUET LOCATION '{file}'",
            f"DROP TABLE {schema}.{TABLE}",
            f"CREATE VIEW {schema}.{TABLE} AS SELECT * FROM {schema}.behind",
        )
    elif way == "connect":
        place = replace(place, source=spark.connect_url)
    elif way == "folder":
        place = at(f"spark+local://{file.parent}")
    with refusing(place):
        if way == "view":
            spark.execute(f"ALTER VIEW {schema}.{TABLE} AS SELECT * FROM {schema}.behind LIMIT 1")
        else:  # Spark itself would stumble over a file of another size.
            file.write_bytes(file.read_bytes())
