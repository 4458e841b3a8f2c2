"""Exports in many files, vocabularies of their own, zips from anyone, and `load`."""

import gzip
import shutil
import zipfile
from datetime import date, datetime

import duckdb
import pyarrow.parquet as pq
import pytest

from ohdsi_lite.cdm.files import locate
from ohdsi_lite.cdm.files.tables import converted
from ohdsi_lite.cdm.source import open_cdm
from ohdsi_lite.errors import InputError
from testbed.commands import as_json, command
from tests.cdm.test_source import sample

pytestmark = pytest.mark.slow


@pytest.fixture
def folder(tmp_path):
    return sample().write(tmp_path / "csv", "csv")


@pytest.fixture
def fingerprint(tmp_path):
    def of(source, **more):
        with open_cdm(str(source), threads=1, scratch=tmp_path / "scratch", **more) as cdm:
            return cdm.fingerprint()

    return of


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    with sample().open(tmp_path_factory.mktemp("clean")) as cdm:
        return cdm.fingerprint()


def split(folder, *names):
    """Puts each of the two drug exposures in a file of its own."""
    header, *rows = (folder / "drug_exposure.csv").read_bytes().splitlines(keepends=True)
    (folder / "drug_exposure.csv").unlink()
    for name, row in zip(names, rows, strict=True):
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        pack = gzip.compress if name.lower().endswith(".gz") else bytes
        (folder / name).write_bytes(pack(header + row))


@pytest.mark.parametrize(
    "names",
    [
        ("drug_exposure_1.csv", "DRUG_EXPOSURE_2.CSV.GZ"),
        ("drug_exposure000000000000.csv", "drug_exposure000000000001.csv"),
        ("Drug_Exposure/year=2019/part-0.csv", "Drug_Exposure/year=2020/part-0.csv.gz"),
    ],
)
def test_a_table_may_be_many_csv_files(names, folder, fingerprint, clean):
    split(folder, *names)
    assert fingerprint(folder) == clean


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (("drug_exposure.csv", "drug_exposure_2.csv"), "is in both"),
        (("drug_exposure_20240101.csv", "drug_exposure_20240601.csv"), "is in both"),
        (("drug_exposure/0.csv", "drug_exposure/1.parquet"), "both Parquet and CSV"),
        (("drug_exposure/0.csv", "drug_exposure/_delta_log/0.json"), "Delta table"),
    ],
)
def test_files_that_may_repeat_rows_are_refused(names, message, folder, fingerprint):
    split(folder, *names)
    with pytest.raises(InputError, match=message):
        fingerprint(folder)


def test_a_fault_in_a_part_names_the_part(folder, fingerprint):
    split(folder, "drug_exposure_1.csv", "drug_exposure_2.csv")
    part = folder / "drug_exposure_2.csv"
    text = part.read_text()
    part.write_text(text.replace("2020-04-03", "03/04/2020"))
    with pytest.raises(InputError, match=r"drug_exposure_2\.csv, column \w+, line 2"):
        fingerprint(folder)
    part.write_text(text.replace("days_supply", "supply"))
    with pytest.raises(InputError, match=r"drug_exposure_2\.csv has other columns"):
        fingerprint(folder)


def test_lines_of_spaces_are_skipped_and_hide_no_fault(folder, fingerprint, clean):
    file = folder / "drug_exposure.csv"
    text = file.read_text().replace(",", "|").replace("\n", "\n  \n")
    file.write_text(text)
    assert fingerprint(folder) == clean
    file.write_text(text.replace("100000|", ""))
    with pytest.raises(InputError, match="line 5: the line does not have"):
        fingerprint(folder)


@pytest.mark.parametrize(
    ("text", "time"),
    [
        *[(each, (0, 0)) for each in ("01MAR2020", "1-Mar-2020", "1 March 2020", "Mar 1, 2020")],
        *[(each, (13, 5)) for each in ("01MAR2020:13:05:00", "Mar  1 2020 1:05PM")],
        *[(each, None) for each in ("01-MAR-20", "31 Feb 2020", "1 Mars 2020", "March 2020")],
    ],
)
def test_dates_with_a_named_month_and_a_whole_year_are_read(text, time):
    values = ", ".join(converted("given", "VARCHAR", kind) for kind in ("DATE", "TIMESTAMP"))
    with duckdb.connect() as connection:
        [found] = connection.execute(f"SELECT {values} FROM (SELECT ? AS given)", [text]).fetchall()
    assert found == ((date(2020, 3, 1), datetime(2020, 3, 1, *time)) if time else (None, None))


def test_nan_in_parquet_is_missing_and_not_a_high_value(tmp_path, fingerprint):
    found = set()
    for value in (None, float("nan")):
        timelines = sample()
        timelines.tables["measurement"][0]["value_as_number"] = value
        found.add(fingerprint(timelines.write(tmp_path / str(value))))
    assert len(found) == 1


def test_the_version_of_the_cdm_changes_nothing(tmp_path, fingerprint, clean):
    for column in ("discharge_to_concept_id", "discharged_to_concept_id"):
        timelines = sample()
        timelines.add("visit_occurrence", **{column: 1})
        folder = timelines.write(tmp_path / column, "csv")
        visits = folder / "visit_occurrence.csv"
        visits.write_text(visits.read_text().splitlines()[0])
        assert fingerprint(folder) == clean


@pytest.fixture
def athena(folder, tmp_path):
    """The sample's vocabulary as Athena packs it. The CDM keeps a stale one."""
    download = tmp_path / "vocabulary"
    download.mkdir()
    for name in ("concept", "concept_ancestor"):
        text = (folder / f"{name}.csv").read_text()
        (download / f"{name.upper()}.csv").write_text(text.replace(",", "\t"))
        (folder / f"{name}.csv").write_text("".join(text.splitlines(keepends=True)[:3]))
    shutil.copy(download / "CONCEPT.csv", download / "CONCEPT_CPT4.csv")
    (download / "VOCABULARY.csv").write_text("vocabulary_id\tvocabulary_name\nNone\tOMOP\n")
    (download / "readme.txt").write_text("Run cpt.sh to add the names of CPT4.\n")
    return download


def test_a_vocabulary_of_its_own_replaces_the_sources(athena, folder, fingerprint, clean):
    assert fingerprint(folder) != clean
    assert fingerprint(folder, vocabulary=str(athena)) == clean
    packed = [shutil.make_archive(each, "zip", each) for each in (folder, athena)]
    assert fingerprint(packed[0], vocabulary=packed[1]) == clean
    (athena / "CONCEPT.csv").unlink()
    with pytest.raises(InputError, match="has no concept table"):
        fingerprint(folder, vocabulary=str(athena))


def test_athenas_download_may_lie_inside_the_cdm(athena, folder, fingerprint, clean):
    for file in folder.glob("concept*.csv"):
        file.unlink()
    athena.rename(folder / "vocabulary")
    assert fingerprint(folder) == clean


def test_a_zips_member_never_lands_where_its_name_says(folder, tmp_path, fingerprint, clean):
    with zipfile.ZipFile(tmp_path / "cdm.zip", "w") as zipped:
        for file in folder.iterdir():
            zipped.writestr(f"../../{file.name}", file.read_bytes())
    before = set(tmp_path.rglob("*"))
    assert fingerprint(tmp_path / "cdm.zip") == clean
    assert set(tmp_path.rglob("*")) - before == {tmp_path / "scratch"}


@pytest.mark.parametrize(
    ("limits", "compression", "message"),
    [
        ({"HARMLESS_BYTES": 1000}, zipfile.ZIP_DEFLATED, "over 200 times its size"),
        ({"MAX_MEMBERS": 0}, zipfile.ZIP_DEFLATED, "members"),
        ({}, zipfile.ZIP_BZIP2, "not compressed with Deflate"),
    ],
)
def test_a_zip_over_a_limit_is_refused(
    limits, compression, message, tmp_path, fingerprint, monkeypatch
):
    for name, value in limits.items():
        monkeypatch.setattr(locate, name, value)
    with zipfile.ZipFile(tmp_path / "cdm.zip", "w", compression) as zipped:
        zipped.writestr("person.csv", "0" * 1_000_000)
    with pytest.raises(InputError, match=message):
        fingerprint(tmp_path / "cdm.zip")


def test_load_types_every_column_and_replaces_nothing(athena, folder, tmp_path, fingerprint, clean):
    (folder / "location.csv").write_text("LOCATION_ID,ZIP\n1,00120\n")
    (folder / "notes.txt").write_text("Exported on Monday\n")
    out = tmp_path / "new" / "cdm.duckdb"
    loaded = as_json("load", folder, "--out", out, "--vocabulary", athena)
    assert (loaded["rows"]["person"], loaded["left_out"]) == (3, ["notes.txt"])
    assert fingerprint(out) == clean
    with duckdb.connect(out, read_only=True) as connection:
        assert connection.execute("FROM location").fetchall() == [(1, "00120")]
    before = out.read_bytes()
    assert "never replaced" in command("load", folder, "--out", out, exit_code=2).output
    assert (out.read_bytes(), list(out.parent.iterdir())) == (before, [out])
    assert out.stat().st_mode & 0o077 == 0


def test_a_load_that_fails_names_every_fault_and_leaves_nothing(folder, tmp_path):
    (folder / "location.csv").write_text("location_id\nabc\n")
    (folder / "death.csv").write_text("person_id,death_date\n3,03/04/2020\n")
    faults = as_json("load", folder, "--out", tmp_path / "cdm.duckdb", exit_code=2)["faults"]
    assert [fault.split(",")[0] for fault in faults] == ["death.csv", "location.csv"]
    assert list(tmp_path.iterdir()) == [folder]


def test_numbered_parquet_files_are_one_table(tmp_path, fingerprint, clean):
    folder = sample().write(tmp_path / "parts")
    (folder / "person.parquet").unlink()
    people = sample().arrow()["person"]
    for number, part in enumerate([people[:1], people[1:]]):
        pq.write_table(part, folder / f"person-{number:05}.snappy.parquet")
    assert fingerprint(folder) == clean


def test_both_synthea_zips_load_as_published(shared, tmp_path, fingerprint):
    rows = []
    for name in ("Synthea27Nj_5.4", "Synthea27NjParquet_5.4"):
        source, out = shared / "cdm" / f"{name}.zip", tmp_path / f"{name}.duckdb"
        loaded = as_json("load", source, "--out", out)
        rows.append({table: count for table, count in loaded["rows"].items() if count})
        assert fingerprint(out) == fingerprint(source)
    assert rows[0] == rows[1]
    assert rows[0]["person"] == 28
