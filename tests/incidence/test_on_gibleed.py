"""Incidence and Table 1 against HADES's on GiBleed, and incidence on each engine."""

import json

import numpy as np
import pandas as pd
import pytest

import ohdsi_lite
from ohdsi_lite.incidence.rates import IDS, STRATA
from testbed import changes

SPECIFICATIONS = {
    "strategus_testdata": "specs/strategus_testdata.json",
    "operators_v5": "gibleed/operators_v5/specification.json",
    "operators_v6": "gibleed/operators_v6/specification.json",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SPECIFICATIONS)
def test_a_specification_gives_hades_s_incidence(shared, tmp_path, name):
    specification = json.loads((shared / "strategus" / SPECIFICATIONS[name]).read_text("utf-8"))
    specification["moduleSpecifications"] = [
        each for each in specification["moduleSpecifications"] if "Incidence" in each["module"]
    ]
    (file := tmp_path / "specification.json").write_text(json.dumps(specification))
    changes.run_undrawn(file, shared / "cdm" / "gibleed", tmp_path / "out")
    expected = pd.read_csv(shared / "strategus" / "gibleed" / name / "incidence.csv")
    keys = [key for key in (*IDS, *STRATA) if key in expected]
    ours, theirs = (
        rows[expected.columns].astype(float).sort_values(keys).to_numpy()
        for rows in (ohdsi_lite.open_results(tmp_path / "out").incidence, expected)
    )
    np.testing.assert_allclose(ours, theirs, atol=5.01e-4, rtol=0)  # the rates have 3 decimals


@pytest.mark.slow
def test_a_server_gives_duckdb_s_rows(server, files, tmp_path):
    tables = changes.varied_cdm(people=200).arrow()
    study = json.loads(json.dumps(changes.STUDIES["incidence"]))
    study["incidence"]["rates"] |= {
        "outcomes": [{"cohort": "angioedema", "clean_window_days": 30, "exclude": "other"}],
        "strata": ["age", "sex", "year"],
    }
    place = server.load(tables)
    found = ohdsi_lite.run_study(study, site=place.site_file(tmp_path), out=tmp_path / "server")
    changes.run_undrawn(study, files.load(tables).source, tmp_path / "local")
    sites = ["site", "database_id", "source_name"]
    expected = ohdsi_lite.open_results(tmp_path / "local").incidence.drop(columns=sites)
    assert expected.outcomes.max() > 0
    pd.testing.assert_frame_equal(found.incidence.drop(columns=sites), expected, check_exact=True)


@pytest.mark.slow
def test_table_one_is_cohort_method_s(shared, tmp_path):
    """Before matching, which alone does not depend on an unseeded score."""
    file = shared / "strategus" / SPECIFICATIONS["strategus_testdata"]
    specification = json.loads(file.read_text("utf-8"))
    [module] = (m for m in specification["moduleSpecifications"] if "CohortMethod" in m["module"])
    settings = module["settings"]
    settings["cmAnalysisList"] = [a for a in settings["cmAnalysisList"] if a["analysisId"] == 2]
    [pair] = (c for c in settings["targetComparatorOutcomesList"] if c["targetId"] == 1002)
    pair["outcomes"] = [each for each in pair["outcomes"] if each["outcomeOfInterest"]]
    settings |= {"targetComparatorOutcomesList": [pair], "analysesToExclude": None}
    specification["moduleSpecifications"] = [module]
    (file := tmp_path / "specification.json").write_text(json.dumps(specification))
    changes.run_undrawn(file, shared / "cdm" / "gibleed", tmp_path / "out")

    ours = ohdsi_lite.open_results(tmp_path / "out").table_one[1:]  # HADES has no mean age
    file = shared / "strategus" / "gibleed" / "strategus_testdata" / "table1.csv"
    theirs = pd.read_csv(file, skiprows=2, skipinitialspace=True).dropna(subset="%")
    names = theirs.Characteristic.replace({r" - +": " to ", "Gender: f": "F"}, regex=True)
    assert list(ours.characteristic) == list(names)
    found = ours[["target_before", "comparator_before", "sdm_before"]].to_numpy() * [100, 100, 1]
    expected = theirs.iloc[:, 1:4].to_numpy(float)
    # CohortMethod 5 leaves a cell empty where an arm has nobody.
    assert (found[np.isnan(expected[:, 1]), 1] == 0).all()
    # It divides by the SD of both arms together, where version 6 averages the arms' variances.
    shares = ours[["target_before", "comparator_before"]].to_numpy()
    sizes = ours[["target_people_before", "comparator_people_before"]].to_numpy(float)
    both = np.average(shares, axis=1, weights=sizes)
    averaged = (shares * (1 - shares)).mean(axis=1)
    found[:, 2] *= np.sqrt(averaged / np.maximum(both * (1 - both), 1e-12))
    assert not (np.abs(found - expected) > [0.0501, 0.0501, 0.00501]).any()
