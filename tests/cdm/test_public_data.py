"""Public CDMs, and HADES's covariates on the benchmark workload."""

import numpy as np
import pandas as pd
import pytest

from ohdsi_lite.cdm.checks import data_findings, describe
from ohdsi_lite.cdm.cohorts.build import build_cohorts
from ohdsi_lite.cdm.cohorts.checks import definition_faults
from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.cdm.covariates.extract import extract_covariates
from ohdsi_lite.cdm.covariates.settings import CovariateSettings
from ohdsi_lite.cdm.source import open_cdm

pytestmark = pytest.mark.slow

ARMS = {
    1: CohortDefinition(drugs=[1308216, 1341927, 1334456]),
    2: CohortDefinition(drugs=[974166, 1395058]),
}


def test_gibleed_has_hadess_people_and_covariates(shared, tmp_path):
    arms = {1: CohortDefinition(drugs=[1118084]), 2: CohortDefinition(drugs=[1124300])}
    with open_cdm(str(shared / "cdm/gibleed"), threads=1, scratch=tmp_path) as cdm:
        built = build_cohorts(cdm, arms, of_people_in=arms)
        entries = built["cohort"].set_axis(["cohort", "person_id", "index_day", "end"], axis=1)
        entries = entries.merge(built["observation"], on="person_id")
        entries = entries[entries.index_day.between(entries.start_day + 365, entries.end_day)]
        covariates = extract_covariates(cdm, entries, CovariateSettings(), list(arms.values()))
        findings = data_findings(cdm).set_index(["table", "check"]).rows
    assert built["size"].persons.tolist() == [1844, 850]
    assert covariates.matrix.shape == (1800 + 830, 389)
    assert findings["observation_period", "No such person"] == 2649


@pytest.mark.parametrize("name", ["Synthea27Nj_5.4.zip", "Synthea27NjParquet_5.4.zip"])
def test_synthea_loads_and_its_empty_tables_are_named(name, shared, tmp_path):
    with open_cdm(str(shared / "cdm" / name), threads=1, scratch=tmp_path) as cdm:
        assert describe(cdm).loc[0, ["cdm_version", "persons"]].tolist() == ["5.4", 28]
        assert {"concept_ancestor", "drug_era"} <= set(data_findings(cdm).table)
        [fault] = definition_faults(cdm, {"x": CohortDefinition(drugs=[1308216])})
        assert "concept_ancestor is empty" in fault
        product = CohortDefinition(drugs=[19073183])
        built = build_cohorts(cdm, {1: product}, of_people_in=None)
        users = cdm.select(
            "SELECT DISTINCT person_id FROM drug_exposure WHERE drug_concept_id = 19073183"
        )
    assert set(built["cohort"].subject_id) == set(users["person_id"].to_pylist()) != set()


@pytest.mark.parametrize("has_eras", [True, False])
def test_workload_covariates_equal_hadess(has_eras, shared, small_workload, tmp_path):
    folder = tmp_path / "cdm"
    folder.mkdir()
    for file in small_workload.glob("*.parquet"):
        if has_eras or not file.stem.endswith("_era"):
            (folder / file.name).symlink_to(file)
    persons = pd.read_csv(shared / "workload/hades/small/persons.csv")
    expected = pd.read_csv(shared / "workload/hades/small/covariate_ref.csv.gz")
    days = persons.cohortStartDate.to_numpy("datetime64[D]").astype(np.int32)
    entries = pd.DataFrame({"person_id": persons.subjectId, "index_day": days})
    with open_cdm(str(folder), threads=1, scratch=tmp_path / "scratch") as cdm:
        size = build_cohorts(cdm, ARMS, of_people_in=[])["size"]
        covariates = extract_covariates(cdm, entries, CovariateSettings(), list(ARMS.values()))
    assert size.persons.tolist() == [9776, 8188]
    assert covariates.reference.covariate_id.tolist() == expected.covariateId.tolist()
    assert covariates.reference.concept_id.tolist() == expected.conceptId.tolist()
    assert covariates.matrix.sum(axis=0).tolist() == expected.sumValue.tolist()
    # HADES stores the zeros of these two scores, and so counts everyone.
    counted = ~expected.analysisId.isin([903, 904])
    present = covariates.matrix != 0
    assert present.sum(axis=0)[counted].tolist() == expected.persons[counted].tolist()
    in_target = persons.treatment.to_numpy() @ present
    assert in_target[counted].tolist() == expected.targetPersons[counted].tolist()
