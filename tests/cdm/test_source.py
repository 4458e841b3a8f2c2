"""The same data give the same content in any format, or a message that names the cause."""

import gzip
import shutil
import zipfile
from datetime import date

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ohdsi_lite.cdm.cohorts.build import build_cohorts
from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.cdm.schema import TABLES
from ohdsi_lite.cdm.source import open_cdm
from ohdsi_lite.cdm.vocabulary import descendants, look_up
from ohdsi_lite.errors import InputError
from testbed.timelines import ASTHMA, GLUCOSE, LISINOPRIL_TABLET, SEVERE_ASTHMA, Timelines

pytestmark = pytest.mark.slow


def sample():
    timelines = Timelines()
    timelines.person(1).drug(LISINOPRIL_TABLET, "2020-03-01", days_supply=30).condition(ASTHMA, 5)
    timelines.person(100000).drug(LISINOPRIL_TABLET, "2020-04-03", "2020-05-01")
    timelines.person(3).measurement(GLUCOSE, 1, value_as_number=5.5).dies(50)
    return timelines


@pytest.fixture
def opened(tmp_path):
    return lambda source: open_cdm(str(source), threads=1, scratch=tmp_path / "scratch")


@pytest.fixture
def fingerprint(opened):
    def of(source):
        with opened(source) as cdm:
            return cdm.fingerprint()

    return of


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    with sample().open(tmp_path_factory.mktemp("clean")) as cdm:
        return cdm.fingerprint()


@pytest.fixture
def csv_folder(tmp_path):
    return sample().write(tmp_path / "csv", "csv")


def rewrite(file, change):
    file.write_bytes(change(file.read_text()).encode())


def write_database(file, schemas=("main",)):
    with duckdb.connect(file) as connection:
        for schema in schemas:
            connection.execute(f"CREATE SCHEMA IF NOT EXISTS {schema}")
            for name, table in sample().arrow().items():
                upper = table.rename_columns([each.upper() for each in table.column_names])
                connection.register("given", upper)
                connection.execute(f"CREATE TABLE {schema}.{name.upper()} AS FROM given")
    return file


SAVED_AS = {
    "plain": lambda text: text,
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "upper case header": lambda text: text.replace("person_id", "PERSON_ID"),
    "semicolons and decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs": lambda text: text.replace(",", "\t"),
    "quoted": lambda text: "".join(f'"{x}"\n'.replace(",", '","') for x in text.splitlines()),
    "title": lambda text: "Exported for the study,,\n\n" + text,
    "empty rows": lambda text: text.replace("\n", "\n\n" + "," * text.split()[0].count(",") + "\n"),
    "timestamps": lambda text: text.replace("2020-03-01", "2020-03-01 00:00:00"),
    "zoned timestamps": lambda text: text.replace("2020-03-01", "2020-03-01T23:30:00-05:00"),
    "compact dates": lambda text: text.replace("2020-03-01", "20200301"),
    "by pandas": lambda text: text.replace(",30\n", ",30.0\n"),
    "by R": lambda text: text.replace("100000", "1e+05"),
}


@pytest.mark.parametrize("style", SAVED_AS)
def test_csv_as_people_save_it_reads_like_parquet(style, csv_folder, fingerprint, clean):
    for file in csv_folder.iterdir():
        rewrite(file, SAVED_AS[style])
    assert fingerprint(csv_folder) == clean


@pytest.mark.parametrize("schema", ["main", "omop"])
def test_duckdb_file_is_read_and_left_as_it_was(schema, tmp_path, opened, clean):
    file = write_database(tmp_path / "it's [a].duckdb", [schema])
    before = file.read_bytes()
    with opened(file) as cdm:
        assert cdm.fingerprint() == clean
        assert cdm.select("SELECT max(person_id) AS last FROM person")["last"][0].as_py() == 100000
    assert file.read_bytes() == before
    assert set(tmp_path.rglob("*")) == {file, tmp_path / "scratch"}


def test_two_cdms_in_one_file_are_refused(tmp_path, fingerprint):
    with pytest.raises(InputError, match="schemas a, b"):
        fingerprint(write_database(tmp_path / "two.duckdb", ["a", "b"]))


def test_zip_with_a_folder_upper_case_and_mac_entries(csv_folder, tmp_path, fingerprint, clean):
    with zipfile.ZipFile(tmp_path / "cdm.zip", "w") as archive:
        for file in csv_folder.iterdir():
            archive.writestr(f"export/{file.name.upper()}.gz", gzip.compress(file.read_bytes()))
            archive.writestr(f"__MACOSX/export/._{file.name.upper()}", b"\0\5\26")
    assert fingerprint(tmp_path / "cdm.zip") == clean
    assert not list((tmp_path / "scratch").iterdir())


@pytest.mark.parametrize("file_type", ["csv", "parquet"])
def test_a_path_is_only_a_path(file_type, tmp_path, opened, clean):
    folder = sample().write(tmp_path / "person_id=9" / "o'brien [1]", file_type)
    with opened(folder) as cdm:
        assert cdm.fingerprint() == clean
        assert cdm.select("SELECT * FROM person").num_rows == 3


def test_a_table_may_be_a_folder_of_parts(tmp_path, fingerprint, clean):
    folder = sample().write(tmp_path / "parts")
    (folder / "person.parquet").unlink()
    (folder / "person").mkdir()
    people = sample().arrow()["person"]
    for number, part in enumerate([people[:1], people[1:]]):
        pq.write_table(part, folder / "person" / f"part-{number}.parquet")
    assert fingerprint(folder) == clean


def test_order_and_unread_columns_leave_the_fingerprint(tmp_path, fingerprint, clean):
    timelines = sample()
    for rows in timelines.tables.values():
        rows.reverse()
        rows[0] |= {"discharged_to_concept_id": 5, "procedure_end_date": date(2020, 1, 1)}
    timelines.tables["cdm_source"] = []
    assert fingerprint(timelines.write(tmp_path / "other")) == clean


@pytest.mark.parametrize("column", TABLES["drug_exposure"].all)
def test_fingerprint_follows_each_column(column, tmp_path, fingerprint, clean):
    timelines = sample()
    timelines.tables["drug_exposure"][0][column] = date(2001, 1, 1) if "date" in column else 77
    assert fingerprint(timelines.write(tmp_path / "changed")) != clean


def test_fingerprint_sees_values_swapped_between_rows(tmp_path, fingerprint, clean):
    timelines = sample()
    first, second = timelines.tables["drug_exposure"]
    second["days_supply"] = first.pop("days_supply")
    assert fingerprint(timelines.write(tmp_path / "changed")) != clean


def test_athena_files_keep_quotes_and_words_that_look_missing(csv_folder, opened):
    names = ['"Big needle', "plain", '5" pad', "'Mini' dose", "None", "NA"]
    rows = [f"{n}\t{name}\tDevice\tV\tC\tS\t00120\t20991231\n" for n, name in enumerate(names)]
    header = "\t".join([*TABLES["concept"].all, "valid_end_date"])
    (csv_folder / "concept.csv").write_text("".join([header, "\n", *rows]))
    with opened(csv_folder) as cdm:
        assert look_up(cdm, range(99)).concept_name.tolist() == names
        assert cdm.select(
            "SELECT DISTINCT concept_code, valid_end_date FROM concept"
        ).to_pylist() == [{"concept_code": "00120", "valid_end_date": date(2099, 12, 31)}]


@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        ("2020-04-03", "03/04/2020", "column drug_exposure_start_date, line 3: '03/04/2020'"),
        ("2020-04-03", "20-04-03", "line 3: '20-04-03'"),
        ("2020-04-03", "2020-02-30", "line 3: '2020-02-30'"),
        ("100000", "9.01E+15", "column person_id, line 3"),
        ("100000", "100.000", "column person_id, line 3"),
        ("100000", "1.5", "column person_id, line 3"),
        ("100000,", "", "line 3: the line does not have the header's 6 fields"),
        ("100000,", "100000,7,8,", "line 3: the line does not have"),
        ("\n1,", '\n"1,', "line 2: a quote is not closed"),
        ("\n100000", '\n"100000', "line 3: a quote is not closed"),
        ("days_supply", "PERSON_ID", "person_id twice"),
        ("person_id,", "7,101,2020-01-01,2020-01-02,1,1\nperson_id,", "line 1: this looks like"),
    ],
)
def test_a_doubtful_line_is_named_never_skipped(good, bad, message, csv_folder, fingerprint):
    rewrite(csv_folder / "drug_exposure.csv", lambda text: text.replace(good, bad))
    with pytest.raises(InputError, match=rf"drug_exposure\.csv.*{message}"):
        fingerprint(csv_folder)


def test_quoted_text_may_hold_anything_and_a_stray_quote_swallows_nothing(csv_folder, opened):
    file = csv_folder / "concept.csv"
    text = file.read_text()
    file.write_text(text.replace("Asthma", '"A, ""b""\nc"'))
    with opened(csv_folder) as cdm:
        assert look_up(cdm, [ASTHMA]).concept_name.tolist() == ['A, "b"\nc']
    file.write_text(text.replace("Asthma", '"Big needle').replace("Stent", '5" pad'))
    with opened(csv_folder) as cdm, pytest.raises(InputError, match=r"concept\.csv.*quote"):
        cdm.fingerprint()


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_are_named(encoding, csv_folder, fingerprint):
    file = csv_folder / "concept.csv"
    file.write_bytes(file.read_text().replace("Asthma", "Sjögren").encode(encoding))
    with pytest.raises(InputError, match=r"concept\.csv.*UTF-8"):
        fingerprint(csv_folder)


def test_bad_values_in_several_files_come_together(csv_folder, fingerprint):
    for name in ("drug_exposure.csv", "death.csv"):
        rewrite(csv_folder / name, lambda text: text.replace("2020-", "x"))
    with pytest.raises(InputError) as raised:
        fingerprint(csv_folder)
    assert len(raised.value.faults) == 3


def test_all_missing_tables_and_columns_come_together(csv_folder, fingerprint):
    (csv_folder / "concept.csv").unlink()
    (csv_folder / "observation_period.csv").unlink()
    rewrite(csv_folder / "person.csv", lambda text: text.replace("year_of_birth", "year"))
    with pytest.raises(InputError, match=r"(?s)no observation_period.*no concept.*year_of_birth"):
        fingerprint(csv_folder)


def test_a_file_left_empty_by_a_failed_export_is_refused(csv_folder, fingerprint):
    (csv_folder / "death.csv").write_text("")
    with pytest.raises(InputError, match=r"death\.csv has no header"):
        fingerprint(csv_folder)


def test_a_table_in_two_files_is_refused(csv_folder, fingerprint):
    shutil.copy(csv_folder / "death.csv", csv_folder / "death.txt")
    with pytest.raises(InputError, match=r"death\.csv and death\.txt"):
        fingerprint(csv_folder)


@pytest.mark.parametrize("name", ["cdm.duckdb", "cdm.zip", "cdm.csv", "cdm/person.parquet"])
def test_a_damaged_source_is_a_fault(name, tmp_path, fingerprint):
    sample().write(tmp_path / "cdm")
    (tmp_path / name).write_text("a,b\n1,2\n" * 1000)
    with pytest.raises(InputError, match="cannot be"):
        fingerprint(tmp_path / name.split("/")[0])


def test_a_missing_source_is_not_created(tmp_path, fingerprint):
    with pytest.raises(InputError, match="does not exist"):
        fingerprint(tmp_path / "typo.duckdb")
    assert not (tmp_path / "typo.duckdb").exists()


@pytest.mark.parametrize("file_type", ["csv", "parquet"])
def test_ids_that_floats_would_confuse_stay_apart(file_type, timelines, tmp_path, opened):
    ids = [-(2**63) + 1, 2**53, 2**53 + 1]
    for person_id in ids:
        timelines.person(person_id).condition(ASTHMA, 0)
    timelines.add("condition_occurrence", person_id=None, condition_concept_id=ASTHMA)
    with opened(timelines.write(tmp_path / "big", file_type)) as cdm:
        built = build_cohorts(cdm, {1: CohortDefinition(conditions=[ASTHMA])}, of_people_in=[1])
    assert built["cohort"].subject_id.tolist() == built["observation"].person_id.tolist() == ids


def test_ids_saved_as_floats_are_read_only_while_exact(tmp_path, fingerprint, clean):
    folder = sample().write(tmp_path / "floats")
    day = ["2020-02-20"]
    pq.write_table(pa.table({"person_id": [3.0], "death_date": day}), folder / "death.parquet")
    assert fingerprint(folder) == clean
    pq.write_table(pa.table({"person_id": [2.0**53], "death_date": day}), folder / "death.parquet")
    with pytest.raises(InputError, match=r"death\.parquet, column person_id"):
        fingerprint(folder)


def test_descendants_include_self_even_when_unknown(tmp_path):
    with sample().open(tmp_path) as cdm:
        pairs = descendants(cdm, [ASTHMA, 7]).to_numpy().tolist()
        assert pairs == [[7, 7], [ASTHMA, ASTHMA], [ASTHMA, SEVERE_ASTHMA]]
        assert look_up(cdm, []).empty


class TestSelect:
    @pytest.fixture(params=["csv", "parquet"])
    def cdm(self, request, tmp_path, opened):
        timelines = sample()
        timelines.add("location", location_id=1, zip="00120")
        with opened(timelines.write(tmp_path / "cdm", request.param)) as cdm:
            yield cdm

    def test_sees_tables_that_studies_do_not(self, cdm):
        assert cdm.select("SELECT * FROM Location;").to_pylist() == [
            {"location_id": 1, "zip": "00120"}
        ]
        assert "location" in cdm.select("SHOW TABLES")["name"].to_pylist()

    def test_neither_writes_nor_reads_other_files(self, cdm, tmp_path):
        (tmp_path / "other.csv").write_text("a\n1\n")
        before = set(tmp_path.rglob("*"))
        for sql in [
            "",
            "SELEC 1",
            "SELECT 1; SELECT 2",
            "SELECT * FROM persons",
            "DELETE FROM person",
            "SELECT * FROM enable_logging()",
            f"COPY person TO '{tmp_path}/copy.csv'",
            f"SELECT * FROM '{tmp_path}/other.csv'",
            f"SELECT * FROM read_text('{tmp_path}/other.csv')",
            f"SELECT * FROM glob('{tmp_path}/*')",
        ]:
            with pytest.raises(InputError):
                cdm.select(sql)
        assert set(tmp_path.rglob("*")) == before
