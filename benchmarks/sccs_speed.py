"""CPU seconds for one case series with its diagnostics, on the workload's CDM.

python -m benchmarks.sccs_speed CDM
"""

import sys
import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from threadpoolctl import threadpool_limits

from ohdsi_lite.cdm.cohorts.build import build_cohorts
from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.cdm.covariates.extract import drug_eras, drugs_left_out
from ohdsi_lite.cdm.source import open_cdm
from ohdsi_lite.core import Cohort, Exposure
from ohdsi_lite.designs.inputs import DrugEras, StudyData
from ohdsi_lite.designs.sccs import DESIGN
from testbed.series_worlds import TARGET, VARIANTS

OUTCOMES = [2009000020, 432791, 4329847, 2009000010]
DEFINITIONS = {TARGET.id: CohortDefinition(drugs=[1308216, 1341927, 1334456])} | {
    concept: CohortDefinition(conditions=[concept]) for concept in OUTCOMES
}


def timed(prepared, events):
    started = time.process_time()
    sample = prepared.sample(events)
    cases = sample.diagnose(detailed=False).counts["comparator_subjects"]
    sample.estimate(detailed=False)
    return f"{time.process_time() - started:.3f} s for {cases:,} cases"


def main(source):
    with (
        TemporaryDirectory() as scratch,
        open_cdm(source, threads=1, scratch=Path(scratch)) as cdm,
        threadpool_limits(1),
    ):
        data = StudyData.of(build_cohorts(cdm, DEFINITIONS, of_people_in=None), DEFINITIONS)
        eras = data.numbered(drug_eras(cdm, data.person_ids))
        left_out = np.asarray(drugs_left_out(cdm, DEFINITIONS[TARGET.id], []))
        data = replace(data, other_drugs=DrugEras(eras, left_out))
        outcomes = [data.events(Cohort(concept, "", "")) for concept in OUTCOMES]
        for name, variant in VARIANTS.items():
            settings = DESIGN.settings.model_validate({"design": "sccs"} | variant)
            prepared = DESIGN.prepare(data, settings, Exposure("target", TARGET))
            timed(prepared, outcomes[0])  # loads the compiled code
            print(f"{name:28}", "; ".join(timed(prepared, events) for events in outcomes))


if __name__ == "__main__":
    main(sys.argv[1])
