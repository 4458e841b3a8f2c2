import math

import pyarrow.parquet as pq
import pytest

from ohdsi_lite import InputError
from ohdsi_lite.simulation import engine, simulate

pytestmark = pytest.mark.slow


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def persons_in(simulation):
    return pq.read_metadata(simulation.cdm / "person.parquet").num_rows


def test_the_seed_fixes_every_file(tmp_path):
    first, again, other = (
        simulate(tmp_path / name, persons=100, seed=seed)
        for name, seed in [("first", 7), ("again", 7), ("other", 8)]
    )
    assert contents(first.cdm.parent) == contents(again.cdm.parent)
    assert contents(first.cdm) != contents(other.cdm)


def test_chunks_hold_different_people_and_report_progress(tmp_path, monkeypatch):
    monkeypatch.setattr(engine, "CHUNK_PERSONS", 20)
    finished = []
    simulation = simulate(tmp_path, persons=41, on_progress=finished.append)
    years = pq.read_table(simulation.cdm / "person.parquet")["year_of_birth"].to_pylist()
    assert finished == [20, 20, 1]
    assert len(years) == 41
    assert years[:20] != years[20:40]


def test_all_bad_arguments_are_named_with_their_limits_and_nothing_is_written(tmp_path):
    with pytest.raises(InputError) as raised:
        simulate(tmp_path / "out", persons=2.5, seed=-1, effect=math.nan, unmeasured=True)
    assert raised.value.faults == [
        "persons is 2.5: give a whole number from 1 to 100,000,000.",
        "seed is -1: give a whole number from 0 to 4,294,967,295.",
        "effect is nan: give a number from 0.1 to 10.",
        "unmeasured is True: give a number from -5 to 5.",
    ]
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "name",
    [
        "cdm/person.parquet",
        "cdm/PERSON.csv",
        "cdm",
        "study.toml",
        "negative_controls.csv",
        "truth.json",
    ],
)
def test_the_users_own_files_are_never_overwritten(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(InputError, match="another folder") as raised:
        simulate(tmp_path, persons=10)
    assert str(tmp_path / name) in str(raised.value)
    assert contents(tmp_path) == before


def test_a_table_replaced_since_the_last_run_is_not_overwritten(tmp_path):
    table = simulate(tmp_path, persons=10).cdm / "person.parquet"
    table.write_text("real people")
    with pytest.raises(InputError, match="has changed since"):
        simulate(tmp_path, persons=10)
    assert table.read_text() == "real people"


def test_running_again_replaces_the_data_and_keeps_edits(tmp_path):
    edited = (tmp_path / "negative_controls.csv", tmp_path / "study.toml")
    assert simulate(tmp_path, persons=10).kept == ()
    for path in edited:
        path.write_text("edited")
    for persons in (20, 30):
        simulation = simulate(tmp_path, persons=persons)
        assert persons_in(simulation) == persons
        assert simulation.kept == edited
        assert [path.read_text() for path in edited] == ["edited", "edited"]


def test_an_interrupted_run_leaves_the_last_one_whole(tmp_path):
    def interrupt(_):
        raise KeyboardInterrupt

    simulate(tmp_path, persons=10)
    before = contents(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        simulate(tmp_path, persons=20, on_progress=interrupt)
    assert contents(tmp_path) == before


def test_a_file_in_place_of_the_folder_is_an_input_fault(tmp_path):
    (tmp_path / "out").write_text("mine")
    with pytest.raises(InputError, match="Cannot write to"):
        simulate(tmp_path / "out", persons=10)
