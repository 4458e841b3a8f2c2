"""Specifications on GiBleed, against what CohortMethod 5 and 6 made of them."""

import json

import numpy as np
import pandas as pd
import pytest

import ohdsi_lite
from testbed.outputs import undrawn

IDS = ["analysis_id", "target_id", "comparator_id", "outcome_id"]
COUNTS = [
    f"{arm}_{measure}"
    for arm in ("target", "comparator")
    for measure in ("subjects", "days", "outcomes")
]
SPECIFICATIONS = {
    "strategus_testdata": "specs/strategus_testdata.json",
    "operators_v5": "gibleed/operators_v5/specification.json",
    "operators_v6": "gibleed/operators_v6/specification.json",
}
MODULES = ("CohortGeneratorModule", "CohortMethodModule")


def beside_hades(shared, name, out):
    folder = shared / "strategus"
    whole = json.loads((folder / SPECIFICATIONS[name]).read_text("utf-8"))
    modules = [each for each in whole["moduleSpecifications"] if each["module"] in MODULES]
    with undrawn():
        study = whole | {"moduleSpecifications": modules}
        ohdsi_lite.run_study(study, cdm=shared / "cdm" / "gibleed", out=out, threads=1)
        blinded = ohdsi_lite.read_results(out)
        ohdsi_lite.unblind(out, reason="A test", override=True)
    # The test study's control 101 holds its outcome 3, so it would show a blinded effect.
    assert blinded[blinded.outcome_id.isin([3, 101])].target_outcomes.isna().all()
    hades = pd.read_csv(folder / "gibleed" / name / "estimates.csv")
    ours = ohdsi_lite.read_results(out)
    return hades.merge(ours, how="left", on=IDS, suffixes=("_hades", ""), validate="1:1")


@pytest.mark.slow
@pytest.mark.parametrize("name", SPECIFICATIONS)
def test_counts_days_and_ratios_equal_hades(shared, name, tmp_path):
    """The test study fixes its penalty, so its stratified estimates must be HADES's too."""
    rows = beside_hades(shared, name, tmp_path)
    if name == "strategus_testdata":
        rows = rows.query("crude == 1")
    for count in COUNTS:
        np.testing.assert_array_equal(rows[count].astype(float), rows[f"{count}_hades"], count)
    usable = rows.query("usable == 1")
    # Where the target's events all come after the comparator's last day, the likelihood has no
    # peak. HADES reports where its solver stopped, and here there is only a bound.
    runaway = usable.log_rr_hades < -15
    assert (usable[runaway].target_informative == 0).all()
    assert usable[runaway].ci_95_ub.notna().all()
    usable = usable[~runaway]
    assert runaway.sum() <= 1
    assert len(usable) >= 10
    np.testing.assert_allclose(usable.log_rr, usable.log_rr_hades, rtol=0, atol=1e-3)
    np.testing.assert_allclose(usable.se_log_rr, usable.se_log_rr_hades, rtol=0, atol=1e-3)
