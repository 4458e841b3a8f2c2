"""Whatever a parser is given, it answers or raises InputError. Any other exception fails."""

import copy
import json
import math
import tomllib
import zipfile
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ohdsi_lite import InputError
from ohdsi_lite.calibration.estimate_table import EstimateTable
from ohdsi_lite.cdm.cohorts.definitions import with_files_read
from ohdsi_lite.cdm.cohorts.query import parse_query
from ohdsi_lite.cdm.connection import connect
from ohdsi_lite.cdm.engines.address import dialect_of
from ohdsi_lite.cdm.files.csv_table import CsvFile
from ohdsi_lite.cdm.files.locate import unpack
from ohdsi_lite.controls.evidence import read_evidence
from ohdsi_lite.controls.lists import read_outcome_controls, read_reference_set
from ohdsi_lite.designs.settings import Moment
from ohdsi_lite.io.documents import write_csv
from ohdsi_lite.io.parse import parse_concept_id
from ohdsi_lite.io.table import read_table
from ohdsi_lite.io.zips import json_object, read_zip, write_zip
from ohdsi_lite.network.site_table import SiteTable
from ohdsi_lite.network.typed_csv import from_csv, result_types
from ohdsi_lite.prediction.model import RiskModel
from ohdsi_lite.prediction.transport.summary import read_summary
from ohdsi_lite.run.sites import locate
from ohdsi_lite.study.reading import parse_study, read_study
from ohdsi_lite.study.site import read_site
from testbed.atlas_json import new_users
from testbed.studies import STUDY

pytestmark = pytest.mark.slow

PIECES = [
    *(bytes([each]) for each in b"\"',;\t|\n\r\0\xff %-.e0[]{}()=\\@*"),
    *(b"", b"NA", b"inf", b"1e999", b"9" * 30, b"\\ud800", b"\\u0000", b" AS ", b" NOT "),
]
VALUES = [None, True, 0, -1, 1.5, 2**70, math.nan, "", "x", "\0", "a.csv", [], [[]], {}, {"a": 1}]
MODEL = {"horizon": 5, "baseline_survival": 0.8, "predictors": {"age": {"coefficients": [0.1]}}}
QUERY = "SELECT person_id AS subject_id, death_date AS cohort_start_date FROM death WHERE 1 < 2"


def read_cdm_table(path):
    columns, typed = ("person_id", "death_date"), path.with_name("typed")
    typed.unlink(missing_ok=True)
    with connect(1, path.parent) as connection:
        return CsvFile(path.name, path, columns).typed(connection, columns, typed)


def read_bundle_table(path):
    return from_csv(path.name, path.read_bytes(), result_types("likelihood_profile"))


def cohort_file(key):
    return lambda path: with_files_read({key: path.name}, path.parent)


READERS = {
    "controls.csv": (read_outcome_controls, "concept_id,decision\n80180,accept\n81151,reject\n"),
    "reference.csv": (read_reference_set, 'target_id,outcome_id,stratum\n1,2,"a, b"\n'),
    "evidence.csv": (read_evidence, "concept_id,label_count\n80180,1200\n"),
    "estimates.csv": (EstimateTable, "rr;lower;upper;true_rr\n1,5;1,1;2,5;1\n"),
    "sites.csv": (SiteTable, "database,log_rr,se_log_rr\nNorth,0.1,0.2\nSouth,0.3,0.1\n"),
    "summary.csv": (read_summary, "covariate,n,mean,sd\nage,90,61.5,10\nsmoker,90,0.2,\n"),
    "death.csv": (read_cdm_table, "person_id,death_date\n1,2020-03-01\n2,01MAR2020\n"),
    "likelihood_profile.csv": (read_bundle_table, 'analysis,log_rr\n"a",0.5\n'),
    "study.toml": (lambda path: read_study(path).finish(), STUDY),
    "site.toml": (read_site, 'name = "North"\ncdm = "cdm"\nthreads = 2\n'),
    "model.json": (RiskModel.load, json.dumps(MODEL)),
    "cohort.json": (cohort_file("atlas"), json.dumps(new_users())),
    "cohort.sql": (cohort_file("sql"), QUERY),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzzing")


@st.composite
def damaged(draw, content):
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(content)))
        end = start + draw(st.integers(0, 4))
        content = content[:start] + draw(st.sampled_from(PIECES)) + content[end:]
    return content


def slots(tree):
    for key in tree if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from slots(tree[key])


@st.composite
def with_wrong_value(draw, document):
    document = copy.deepcopy(document)
    places = list(slots(document))
    holder, key = places[draw(st.integers(0, len(places) - 1))]
    holder[key] = copy.deepcopy(draw(st.sampled_from(VALUES)))
    return document


@pytest.mark.parametrize("name", READERS)
def test_a_damaged_file_is_read_or_refused(name, folder):
    (read, text), path = READERS[name], folder / name
    path.write_text(text, encoding="utf-8")
    assert read(path) is not None

    @settings(max_examples=15 if name == "death.csv" else 40)
    @given(damaged(text.encode()))
    def check(content):
        path.write_bytes(content)
        with suppress(InputError):
            read(path)

    check()


@given(with_wrong_value(json.loads(parse_study(tomllib.loads(STUDY), Path()).finish().to_json())))
def test_a_study_with_any_value_is_refused_or_comes_back_the_same(folder, document):
    draft = parse_study(document, folder)
    if not draft.faults:
        study = draft.finish()
        assert parse_study(json.loads(study.to_json()), folder).finish() == study


@given(with_wrong_value(new_users()))
def test_an_atlas_definition_with_any_value_is_read_or_refused(folder, document):
    (folder / "any.json").write_text(json.dumps(document), encoding="utf-8")
    with suppress(InputError):
        assert "PrimaryCriteria" in cohort_file("atlas")(folder / "any.json")["atlas"]


@given(st.data())
def test_a_damaged_zip_is_refused_or_gives_the_true_content(folder, data):
    path = folder / "any.zip"
    write_zip(path, {"person.csv": b"person_id\n1\n"})
    path.write_bytes(data.draw(damaged(path.read_bytes())))
    with suppress(InputError):
        assert set(read_zip(path, 1000).values()) <= {b"person_id\n1\n"}


def test_a_zips_member_may_have_no_name(tmp_path):
    with zipfile.ZipFile(tmp_path / "cdm.zip", "w") as zipped:
        zipped.writestr("x.csv", "1")
    content = (tmp_path / "cdm.zip").read_bytes().replace(b"x.csv", b"\0.csv")
    (tmp_path / "cdm.zip").write_bytes(content)
    assert unpack(tmp_path / "cdm.zip", tmp_path, lambda name: name.suffix) == {}
    with pytest.raises(InputError, match="damaged"):
        read_zip(tmp_path / "cdm.zip", 1000)


def test_a_package_with_half_a_character_is_damaged():
    with pytest.raises(InputError, match="damaged"):
        json_object({"study.json": b'{"title": "\\ud800"}'}, "study.json")


def test_a_path_under_an_unknown_home_does_not_exist(tmp_path):
    place = locate("~no-such-user/cdm", None, 1)
    with pytest.raises(InputError, match="does not exist"), place.open(tmp_path):
        pass


def test_a_method_in_the_wrong_table_is_an_unknown_key(tmp_path):
    text = STUDY.replace('same_as = "crude"', 'same_as = "crude"\nmethod = "match"')
    [fault] = parse_study(tomllib.loads(text), tmp_path).faults
    assert fault.startswith("analyses.stratified.method: unknown key")


def test_a_query_that_is_too_deep_is_refused():
    with pytest.raises(InputError):
        parse_query(QUERY.replace("1 < 2", "(" * 2000 + "1" + ")" * 2000))


@given(st.sampled_from(["start", "end"]), st.integers(-99_999, 99_999), st.data())
def test_a_moment_comes_back_and_a_damaged_one_gets_advice(anchor, days, data):
    moment = Moment(anchor, days)
    assert Moment.parse(str(moment)) == moment
    text = data.draw(damaged(str(moment).encode())).decode(errors="replace")
    try:
        Moment.parse(text)
    except ValueError as error:
        assert "cohort_end + 30" in str(error)  # noqa: PT017  # Some damage leaves a sound one.


@given(damaged(b"postgresql://user"), damaged(b"host:5432/cdm"))
def test_no_fault_repeats_an_address(start, end):
    address = (start + b":hunter2@" + end).decode(errors="replace")
    try:
        assert dialect_of(address) == "duckdb"
    except InputError as error:
        assert "hunter2" not in str(error)  # noqa: PT017  # Without :// it is a path.


@given(st.integers(1, 2**31 - 1), st.sampled_from([",", ".", " ", "'"]), st.integers(0, 10))
def test_an_id_is_read_exactly_or_not_at_all(concept, group, digits):
    assert parse_concept_id(f"{concept:,}".replace(",", group)) == concept
    with suppress(ValueError):
        assert parse_concept_id(f"{concept:.{digits}E}") == concept


@given(st.lists(st.text("=+-@'\",;\n a1", min_size=1).map(str.strip), min_size=1))
def test_any_text_that_we_write_comes_back(folder, cells):
    write_csv(pd.DataFrame({"n": 1, "text": cells}), folder / "any.csv")
    assert read_table(folder / "any.csv", {"text": []}).text("text") == cells
