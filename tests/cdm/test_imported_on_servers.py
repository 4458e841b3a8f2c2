"""The ATLAS definitions of the Methods Benchmark give the same entries on every engine."""

import pandas as pd

from ohdsi_lite.cdm.cohorts.build import build_cohorts
from ohdsi_lite.cdm.cohorts.checks import definition_faults
from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition, with_files_read
from testbed.seeded_cdm import seeded_tables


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
