from dataclasses import replace

import pyarrow as pa
import pytest

from ohdsi_lite.cdm.cohorts.build import build_cohorts
from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.errors import InputError
from ohdsi_lite.run.sites import Site
from testbed import timelines as t
from testbed.servers import ON_SPARK, closed_port
from tests.cdm.engines.tour import small_cdm

pytestmark = ON_SPARK


def entries(place):
    with place.open_briefly() as cdm:
        found = build_cohorts(cdm, {1: CohortDefinition(drugs=[t.LISINOPRIL])}, of_people_in=None)
    return found["cohort"].to_numpy().tolist()


def test_local_spark_reads_a_folder_of_parquet_files(spark, tmp_path):
    timelines = t.Timelines()
    timelines.person(1).drug(t.LISINOPRIL_TABLET, 0, 29)
    folder = timelines.write(tmp_path / "cdm [2]")
    assert entries(Site("", f"spark+local://{folder}", 1)) == [[1, 1, t.day(0), t.day(29)]]
    folder = timelines.write(tmp_path / "text", "csv")
    with pytest.raises(InputError, match=r"only Parquet.*person\.csv"):
        entries(Site("", f"spark+local://{folder}", 1))


@pytest.mark.parametrize("url", ["url", "connect_url"])
def test_a_result_comes_in_parts_with_every_row_once(spark, url, monkeypatch):
    monkeypatch.setattr("ohdsi_lite.cdm.engines.spark.BATCH_ROWS", 30)
    place = replace(spark.load(small_cdm()), source=getattr(spark, url))
    with place.open_briefly() as cdm, cdm.uploaded("ours", pa.table({"n": range(100, 0, -1)})):
        cdm._engine._session.conf.set("spark.sql.shuffle.partitions", "7")
        batches = list(cdm._engine.stream("SELECT n FROM ours ORDER BY n"))
        assert not list(cdm._engine.stream("SELECT n FROM ours WHERE n < 0"))
    assert max(batch.num_rows for batch in batches) <= 30
    assert pa.Table.from_batches(batches)["n"].to_pylist() == list(range(1, 101))


def test_a_wrong_token_is_a_message_without_it(spark, monkeypatch):
    monkeypatch.setenv("SPARK_CONNECT_AUTHENTICATE_TOKEN", "hunter2")
    with pytest.raises(InputError, match=r"\(Invalid authentication token\)") as refusal:
        entries(Site("", spark.connect_url, 1))
    assert "hunter2" not in str(refusal.value)


def test_a_refused_connection_is_a_message(spark, monkeypatch):
    monkeypatch.setattr("ohdsi_lite.cdm.engines.spark._RETRIES", {"max_retries": 1})
    with closed_port() as port, pytest.raises(InputError, match=r"Cannot start Spark.*refused"):
        entries(Site("", f"sc://localhost:{port}", 1))


def test_a_running_spark_is_not_taken_for_another_cluster(spark):
    with closed_port() as port, pytest.raises(InputError, match="already runs Spark on local"):
        entries(Site("", f"spark://127.0.0.1:{port}", 1))
