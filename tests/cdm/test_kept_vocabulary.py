"""The vocabulary is read once, kept between runs, and read again when it changes."""

import os
import random
from contextlib import contextmanager
from unittest.mock import patch

import pytest

from ohdsi_lite.cdm.cohorts.atlas import concept_set_select
from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.cdm.cohorts.members import set_members
from ohdsi_lite.cdm.covariates.extract import extract_covariates
from ohdsi_lite.cdm.covariates.settings import CovariateSettings
from ohdsi_lite.cdm.files import watch
from ohdsi_lite.cdm.files.csv_table import CsvTable
from ohdsi_lite.cdm.reading_ahead import read_ahead
from ohdsi_lite.cdm.vocabulary import concept_names, with_descendants
from ohdsi_lite.run.sites import Site
from testbed import timelines as t
from testbed.servers import ON_POSTGRES
from tests.cdm.engines.tour import ENTRIES, dirty_cdm, small_cdm

pytestmark = pytest.mark.slow


@contextmanager
def counting(cdm):
    """Gives the queries that read the vocabulary."""
    engine, queries = cdm._engine, []

    def noting(real):
        def run(sql):
            if "FROM concept" in sql and not sql.endswith("LIMIT 1"):
                queries.append(sql)
            return real(sql)

        return run

    with patch.multiple(engine, fetch=noting(engine.fetch), digest=noting(engine.digest)):
        yield queries


def run(place, kept):
    """What a run learns, and how often it read the vocabulary."""
    with place.open_briefly() as cdm, counting(cdm) as queries:
        cdm.keep_vocabulary(kept, "code")
        learnt = (
            cdm.fingerprint(),
            with_descendants(cdm, [t.ASTHMA]),
            concept_names(cdm, [t.ASTHMA]),
        )
    return learnt, len(queries)


@pytest.fixture
def settled(monkeypatch):
    monkeypatch.setattr(watch, "SETTLED_NS", -(10**9))


@pytest.mark.parametrize("kind", ["parquet", "csv"])
def test_files_are_read_again_only_when_they_change(timelines, tmp_path, settled, kind):
    timelines.person(1)
    folder, kept = timelines.write(tmp_path / "cdm", kind), tmp_path / "kept"
    place = Site("", str(folder), 1)
    first, _ = run(place, kept)
    with patch.object(CsvTable, "typed", autospec=True, side_effect=CsvTable.typed) as parsed:
        assert run(place, kept) == (first, 0)
    assert not [call for call in parsed.call_args_list if "concept" in call.args[0].label]
    with place.open_briefly() as cdm:
        assert cdm.fingerprint() == first[0]

    file = folder / f"concept_ancestor.{kind}"
    before = file.stat()
    timelines.concept(777, "A new kind of asthma", "Condition", t.ASTHMA)
    file.write_bytes((timelines.write(tmp_path / "new", kind) / file.name).read_bytes())
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    (fingerprint, family, _), _ = run(place, kept)
    assert fingerprint != first[0]
    assert family == first[1] | {777}
    assert len(list(kept.iterdir())) == 1


def test_a_file_that_was_just_written_vouches_for_nothing(timelines, tmp_path, monkeypatch):
    monkeypatch.setattr(watch, "SETTLED_NS", 10**12)
    timelines.person(1)
    place = Site("", str(timelines.write(tmp_path / "cdm")), 1)
    assert run(place, tmp_path / "kept") == run(place, tmp_path / "kept")


def test_a_damaged_answer_is_read_again(timelines, tmp_path, settled):
    timelines.person(1)
    place, kept = Site("", str(timelines.write(tmp_path / "cdm")), 1), tmp_path / "kept"
    first = run(place, kept)
    for file in kept.glob("*/*"):
        file.write_bytes(file.read_bytes()[:-9])
    assert run(place, kept) == first


@ON_POSTGRES
@pytest.mark.parametrize(
    "change",
    [
        "UPDATE {0}.concept SET concept_name = 'Other' WHERE concept_id = {1}",
        "DELETE FROM {0}.concept_ancestor WHERE ancestor_concept_id = {1}",
        "ALTER TABLE {0}.concept RENAME concept_name TO was; "
        "ALTER TABLE {0}.concept ADD concept_name text DEFAULT 'Other'",
    ],
)
def test_postgresql_is_read_again_only_when_it_changes(postgres, tmp_path, change):
    place = postgres.load(small_cdm())
    first, _ = run(place, tmp_path)
    postgres.execute(f"VACUUM FREEZE {place.schemas.vocabulary}.concept")
    assert run(place, tmp_path) == (first, 0)
    postgres.execute(*change.format(place.schemas.vocabulary, t.ASTHMA).split("; "))
    changed, _ = run(place, tmp_path)
    assert changed[0] != first[0]
    assert changed[1:] != first[1:]


@ON_POSTGRES
def test_postgresql_looks_concepts_up_by_its_indexes(postgres):
    place = postgres.load(small_cdm())
    schema = place.schemas.vocabulary
    postgres.execute(
        f"INSERT INTO {schema}.concept_ancestor (ancestor_concept_id, descendant_concept_id) "
        "SELECT n, n FROM generate_series(100000, 130000) AS n",
        f"CREATE INDEX ON {schema}.concept (concept_id)",
        f"CREATE INDEX ON {schema}.concept_ancestor (ancestor_concept_id)",
        f"CREATE INDEX ON {schema}.concept_ancestor (descendant_concept_id)",
        f"ANALYZE {schema}.concept_ancestor",
    )
    read = "SELECT seq_tup_read FROM pg_stat_xact_user_tables WHERE relname = 'concept_ancestor'"
    with place.open_briefly() as cdm:
        assert with_descendants(cdm, [t.ASTHMA]) == {t.ASTHMA, t.SEVERE_ASTHMA}
        assert sum(cdm._engine._table(read)["seq_tup_read"].to_pylist()) < 100
        setting = cdm._engine._table("SELECT current_setting('enable_nestloop') AS is_on")
        assert setting["is_on"].to_pylist() == ["off"]


def test_a_further_comparison_reads_no_vocabulary(files):
    with files.open(dirty_cdm(with_eras=True)) as cdm:
        read_ahead(cdm, [t.LISINOPRIL, t.THIAZIDE], [])
        settings = CovariateSettings()
        extract_covariates(cdm, ENTRIES[:2], settings, [CohortDefinition(drugs=[t.LISINOPRIL])])
        with counting(cdm) as queries:
            extract_covariates(cdm, ENTRIES, settings, [CohortDefinition(drugs=[t.THIAZIDE])])
    assert queries == []


def test_concept_sets_have_the_members_that_circe_s_query_gives(timelines, files):
    draw, ids = random.Random(1), range(5000, 5030)
    timelines.person(1)
    for concept in ids[:-3]:
        timelines.concept(
            concept, "Any", "Condition", invalid_reason=draw.choice([None, None, "D"])
        )
    for _ in range(50):
        up, down = draw.sample(ids, 2)
        pair = {"ancestor_concept_id": up, "descendant_concept_id": down}
        timelines.add("concept_ancestor", **pair, min_levels_of_separation=1)
        timelines.add(
            "concept_relationship",
            concept_id_1=draw.choice(ids),
            concept_id_2=draw.choice(ids),
            relationship_id=draw.choice(["Maps to", "Maps to", "Is a"]),
            invalid_reason=draw.choice([None, None, "D"]),
        )
    flags = ("isExcluded", "includeDescendants", "includeMapped")
    with files.open(timelines.arrow()) as cdm:
        for _ in range(20):
            items = [
                {"concept": {"CONCEPT_ID": concept}} | {flag: draw.random() < 0.4 for flag in flags}
                for concept in draw.sample(ids, 8)
            ]
            with cdm.staged_select("circe", concept_set_select(items)):
                expected = cdm._engine.fetch("SELECT * FROM circe")["concept_id"].to_pylist()
            assert set_members(cdm, items) == set(expected)
