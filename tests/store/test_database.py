import shutil
import subprocess
import sys
from unittest.mock import patch

import duckdb
import pandas as pd
import pyarrow as pa
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from ohdsi_lite import InputError
from ohdsi_lite.io.resources import data_folder
from ohdsi_lite.results import schema as results_schema
from ohdsi_lite.store import cache, database, private
from ohdsi_lite.store.cache import StepCache
from ohdsi_lite.store.database import StoreBusyError, open_store

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("kind", "schema"), [("private", private), ("results", results_schema)])
def test_the_migrations_build_the_declared_tables(tmp_path, kind, schema):
    with open_store(tmp_path / "store.duckdb", kind) as connection:
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []


@pytest.mark.parametrize(("kind", "schema"), [("private", private), ("results", results_schema)])
def test_a_store_made_from_the_declared_tables_equals_a_migrated_one(tmp_path, kind, schema):
    columns = "table_name, column_name, data_type, is_nullable, column_default"
    asked = f"SELECT {columns} FROM duckdb_columns ORDER BY ALL", "FROM alembic_version"
    found = []
    for name, declared in {"made": schema.metadata, "migrated": None}.items():
        with open_store(tmp_path / name, kind, declared=declared) as connection:
            found.append([database.select(connection, sql).to_pylist() for sql in asked])
    assert found[0] == found[1]


def test_an_older_store_is_migrated_with_its_rows_or_not_at_all(tmp_path, monkeypatch):
    path, row = tmp_path / "store.duckdb", pd.DataFrame({"message": ["kept"]})
    with open_store(path, "results") as connection, connection.begin():
        database.insert(connection, results_schema.metadata.tables["notice"], row)
    latest = database.revisions("results")[-1]
    later = shutil.copytree(data_folder("migrations"), tmp_path / "migrations")
    migration = later / "results" / "9999_later.py"
    renaming = (
        f"from alembic import op\nrevision, down_revision = 'results_9999', '{latest}'\n"
        "def upgrade():\n    op.alter_column('notice', 'message', new_column_name='text')\n"
    )
    monkeypatch.setattr(database, "data_folder", lambda _: later)
    migration.write_text(renaming + "    raise KeyboardInterrupt\n")
    with pytest.raises(KeyboardInterrupt), open_store(path, "results", read_only=True):
        pass
    migration.write_text(renaming)
    with open_store(path, "results", read_only=True) as connection:
        assert database.select(connection, "SELECT text FROM notice").to_pylist() == [
            {"text": "kept"}
        ]


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("CREATE TABLE alembic_version AS SELECT 'results_9999' AS version_num", "Upgrade"),
        ("CREATE TABLE person AS SELECT 1 AS person_id", "is not a store"),
    ],
)
def test_a_newer_or_foreign_file_is_refused_untouched(tmp_path, sql, message):
    path = tmp_path / "store.duckdb"
    with duckdb.connect(path) as other:
        other.execute(sql)
    before = path.read_bytes()
    with pytest.raises(InputError, match=message), open_store(path, "results"):
        pass
    assert path.read_bytes() == before


def test_a_store_in_use_by_another_program_is_named(tmp_path):
    path = tmp_path / "store.duckdb"
    hold = "import duckdb, sys; c = duckdb.connect(sys.argv[1]); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", hold, path], **pipes) as other:
        other.stdout.readline()
        with pytest.raises(StoreBusyError, match="in use"), open_store(path, "private"):
            pass
        other.communicate(b"\n")


@pytest.mark.parametrize(
    "sql",
    [
        "DELETE FROM notice",
        "SELECT 1; DROP TABLE notice",
        "COPY notice TO '{}'",
        "FROM read_text('{}')",
    ],
)
def test_a_query_can_only_read_the_store(tmp_path, sql):
    (tmp_path / "other.txt").write_text("untouched")
    with open_store(tmp_path / "store.duckdb", "results") as connection, pytest.raises(InputError):
        database.select(connection, sql.format(tmp_path / "other.txt"))
    assert (tmp_path / "other.txt").read_text() == "untouched"


def test_a_fraction_is_never_rounded_into_a_count(tmp_path):
    cohort = results_schema.metadata.tables["cohort"]
    with open_store(tmp_path / "store.duckdb", "results") as connection:
        database.insert(connection, cohort, pd.DataFrame({"persons": [2.0, None]}))
        with pytest.raises(TypeError, match=r"cohort\.persons"):
            database.insert(connection, cohort, pd.DataFrame({"persons": [0.4]}))


def test_a_step_comes_back_whole_until_the_data_change(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "ROWS_PER_PART", 2)
    rows = pd.DataFrame({"id": [2**53 + 1, 2**53, 3, 4, 5], "x": 0.1234567890123, "name": None})
    computed = []

    def run(fingerprint, inputs):
        with open_store(tmp_path / "store.duckdb", "private") as connection:
            steps = StepCache(connection, fingerprint)
            return steps.step(
                "s", inputs, lambda: computed.append(inputs) or {"a": rows, "b": rows[:0]}
            )

    run("data", 1)
    loaded = run("data", 1)
    pd.testing.assert_frame_equal(loaded["a"], rows, check_exact=True)
    assert loaded["b"].columns.tolist() == ["id", "x", "name"]
    run("data", 2)
    run("other data", 1)
    assert computed == [1, 2, 1]


@pytest.mark.parametrize("harm", ["lose", "cut", "flip"])
def test_a_step_whose_file_is_harmed_is_done_again(tmp_path, harm):
    rows, computed = pd.DataFrame({"x": [0x0123456789] * 50}), []

    def run(fingerprint="data"):
        with open_store(tmp_path / "store.duckdb", "private") as connection:
            steps = StepCache(connection, fingerprint)
            return steps.step("s", 1, lambda: computed.append(1) or {"a": rows})["a"]

    run()
    [file] = (tmp_path / "steps").iterdir()
    content = file.read_bytes()
    file.write_bytes(content[:-30] if harm == "cut" else content.replace(b"\x89\x67", b"\x88\x67"))
    if harm == "lose":
        file.unlink()
    assert run().equals(rows)
    assert run().equals(rows)
    assert len(computed) == 2
    run("other data")
    assert not file.exists()


def test_a_lost_step_that_is_interrupted_as_it_is_saved_again_is_not_reused(tmp_path):
    rows = pd.DataFrame({"x": [1]})

    def run():
        with open_store(tmp_path / "store.duckdb", "private") as connection:
            return StepCache(connection, "data").step("s", 1, lambda: {"a": rows, "b": rows})

    run()
    shutil.rmtree(tmp_path / "steps")
    cut_short = [cache._packed(pa.table(rows)), KeyboardInterrupt]
    with patch.object(cache, "_packed", side_effect=cut_short), pytest.raises(KeyboardInterrupt):
        run()
    assert run().keys() == {"a", "b"}
