import sys

import pytest

from ohdsi_lite.cdm.engines.address import Schemas, files_of
from ohdsi_lite.cdm.engines.advice import advice_on
from ohdsi_lite.errors import InputError
from ohdsi_lite.run.sites import Site, locate


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://ana@db.example:5432/omop?sslmode=verify-full&sslrootcert=/etc/ca.pem",
        "postgres://ana%40site@[::1]:5432,other/omop",
        "postgresql:///omop?host=/var/run/postgresql",
        "postgresql://?service=omop",
        "sc://spark.example:15002/;use_ssl=true;user_id=ana",
        "spark://one:7077,two:7077",
        "spark+local:///data/cdm",
        "sc://dbc.example:443/;use_ssl=true;x-databricks-cluster-id=0123-456789-ab1cd2ef",
    ],
)
def test_a_url_is_kept_as_it_is(url):
    assert locate(url, None, 1).source == url


@pytest.mark.parametrize(
    "source",
    [
        "postgresql://ana:hunter2@host/omop",
        "postgresql://ana:12/hunter2@host/omop",
        "postgresql://ana:hunter2?#@@host/omop",
        "postgresql://ana%3Ahunter2@host/omop",
        "postgresql://ana:hunter2/omop",
        "postgresql://host/omop?password=hunter2",
        "postgresql://host/omop?pass%77ord=hunter2",
        "postgresql://host/omop?sslmode=require&sslpassword=hunter2",
        "jdbc:postgresql://host/omop?user=ana&Password=hunter2",
        "postgresql:/ana:hunter2@host/omop",
        "host=db user=ana password = hunter2",
        "sc://host:443/;token=hunter2",
        "sc://host:443/;authorization=hunter2",
        "mysql://hunter2@host/omop",
    ],
)
def test_a_secret_in_the_address_is_refused_and_not_repeated(source, tmp_path):
    (tmp_path / "site.toml").write_text(f"cdm = '{source}'")
    for cdm, site in ((source, None), (None, tmp_path / "site.toml")):
        with pytest.raises(InputError) as refusal:
            locate(cdm, site, 1)
        assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("start", ["spark+local://", "spark+local:///"])
@pytest.mark.parametrize("path", ["C:/data", r"d:\my data\cdm", "C:/Users/ana@site/cdm"])
def test_local_spark_takes_a_path_with_a_drive(start, path):
    assert files_of(locate(start + path, None, 1).source) == path


@pytest.mark.parametrize(
    ("error", "word"),
    [
        ('password authentication failed for user "ana"', "VARIABLE"),
        ("fe_sendauth: no password supplied", "VARIABLE"),
        ('database "omop" does not exist', "name of the database"),
        ('could not translate host name "db" to address', "name of the host"),
        ('no pg_hba.conf entry for host "::1", user "ana", SSL encryption', "administrator"),
        ("server does not support SSL, but SSL was required", "TLS"),
        ("GSSAPI authentication not supported", "Kerberos"),
        ("sorry, too many clients already", "later"),
    ],
)
def test_advice_on_a_connection_fits_the_cause(error, word):
    advice = advice_on(error, "VARIABLE")
    assert word in advice
    assert ("VARIABLE" in advice) == (word == "VARIABLE")


def test_a_password_key_in_the_site_file_is_refused_and_not_repeated(tmp_path):
    (tmp_path / "site.toml").write_text("cdm = 'postgresql:///omop'\npassword = 'hunter2'")
    with pytest.raises(InputError, match="password") as refusal:
        locate(None, tmp_path / "site.toml", 1)
    assert "hunter2" not in str(refusal.value)


def test_the_site_file_gives_a_place_that_can_be_stored(tmp_path):
    site = tmp_path / "site.toml"
    site.write_text("cdm = 'data'\nvocabulary = 'athena'\ncdm_schema = 'a'\nscratch_schema = 'b'")
    place = locate(None, site, 1)
    assert (place.source, place.vocabulary) == (str(tmp_path / "data"), str(tmp_path / "athena"))
    assert place.schemas == Schemas(cdm="a", scratch="b")
    assert Site.from_connection(place.name, place.source, 1, place.connection()) == place
    assert [place.holds(tmp_path / name / "out") for name in ("data", "athena", "")] == [1, 1, 0]


@pytest.mark.parametrize(
    ("place", "advice"),
    [
        (Site("", "cdm.duckdb", 1, schemas=Schemas(cdm="other")), "Take them out"),
        (Site("", "postgresql:///omop", 1, vocabulary="athena"), "vocabulary_schema"),
    ],
)
def test_a_setting_that_would_go_unused_is_refused(place, advice):
    with pytest.raises(InputError, match=advice):
        place.open_briefly().__enter__()


@pytest.mark.parametrize(
    ("url", "extra", "package"),
    [
        ("postgresql://127.0.0.1/omop", "postgres", "adbc_driver_manager"),
        ("spark+local://", "spark", "pyspark.sql"),
    ],
)
def test_a_missing_extra_says_what_to_install(url, extra, package, monkeypatch):
    monkeypatch.delitem(sys.modules, f"ohdsi_lite.cdm.engines.{extra}", raising=False)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(InputError, match=rf'pip install "ohdsi-lite\[{extra}\]"'):
        Site("", url, 1).open_briefly().__enter__()
