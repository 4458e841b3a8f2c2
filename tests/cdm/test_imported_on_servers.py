"""The ATLAS definitions of the Methods Benchmark give the same entries on every engine."""

import pandas as pd

from ohdsi_lite.cdm.cohorts.build import build_cohorts
from ohdsi_lite.cdm.cohorts.checks import definition_faults
from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition, with_files_read
from testbed import timelines as t
from testbed.atlas_json import new_users
from testbed.seeded_cdm import seeded_tables
from testbed.servers import ON_POSTGRES


def test_the_benchmarks_six_definitions_give_the_same_entries(shared, files, server):
    folder = shared / "cdm" / "atlas"
    definitions = {
        number: CohortDefinition.model_validate(with_files_read({"atlas": file.name}, folder))
        for number, file in enumerate(sorted(folder.glob("*.json")))
    }
    tables = seeded_tables([each.atlas for each in definitions.values()], 40)
    built = []
    for engine in (files, server):
        with engine.open({name: table for name, table in tables.items() if len(table)}) as cdm:
            assert engine is server or not definition_faults(cdm, definitions)
            built.append(build_cohorts(cdm, definitions, of_people_in=None))
    assert len(built[0]["size"]) == 6
    assert built[0]["size"].persons.min() >= 5
    for name in ("cohort", "size", "steps"):
        pd.testing.assert_frame_equal(built[0][name], built[1][name])


@ON_POSTGRES
def test_many_definitions_hold_few_of_postgresql_s_locks(timelines, postgres, monkeypatch):
    monkeypatch.setattr("ohdsi_lite.cdm.engines.postgres.MAX_SPENT_TABLES", 0)
    timelines.person(1).condition(t.ASTHMA, -5).drug(t.LISINOPRIL, 0, 29)
    definitions = {
        days: CohortDefinition(
            atlas=new_users(EndStrategy={"DateOffset": {"DateField": "StartDate", "Offset": days}})
        )
        for days in (1, 2, 3)
    }
    with postgres.open(timelines.arrow()) as cdm:
        built = build_cohorts(cdm, definitions, of_people_in=None)["cohort"]
        assert (built.end_day - built.start_day).tolist() == [1, 2, 3]
        assert len(postgres.scratch_tables(cdm)) == len(definitions)
        cdm.release()
        assert postgres.scratch_tables(cdm) == []
