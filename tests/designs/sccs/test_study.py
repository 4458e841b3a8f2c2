"""A whole study of case series on a simulated CDM."""

import shutil

import numpy as np
import pytest

import ohdsi_lite
from ohdsi_lite.results.store import open_results
from testbed import studies

pytestmark = pytest.mark.slow

ANALYSES = """
[analyses.series]
design = "sccs"
further_windows = { "<b>after</b>" = { start = "cohort_end + 1", end = "cohort_end + 30" } }

[analyses.adjusted]
same_as = "series"
first_outcome_only = false
splines = []
other_exposures = true
event_dependent_observation = true
"""
CONTROLS = 8
KEYS = ["analysis", "question_id"]


@pytest.fixture(scope="module")
def folder(made_once):
    def fill(folder):
        made = ohdsi_lite.simulate(folder, persons=8000)
        study = made.study.read_text().partition("[analyses.")[0] + ANALYSES
        made.study.write_text(study.replace("[1.5, 2, 4]", "[2]\nmin_events_to_model = 60"))
        controls = folder / "negative_controls.csv"
        controls.write_text("\n".join(controls.read_text().splitlines()[: CONTROLS + 1]))
        ohdsi_lite.run_study(made.study, cdm=made.cdm, out=folder / "blinded", threads=2)
        shutil.copytree(folder / "blinded", folder / "opened")
        ohdsi_lite.unblind(folder / "opened", reason="A test", override=True)

    return made_once("case series", fill)


def test_blinded_study_has_no_months_and_no_window(folder):
    with open_results(folder / "blinded") as results:
        assert results["sccs_window"].empty
    page = (folder / "blinded" / "report.html").read_text("utf-8")
    assert "for censored and uncensored cases" in page
    assert "Events in each calendar month" not in page
    assert "since they would reveal the effect" in page


def test_opened_study_lists_the_windows_with_their_names_as_text(folder):
    with open_results(folder / "opened") as results:
        first = results["sccs_window"].query("position == 1").merge(results["estimate"], on=KEYS)
        assert len(first) == results["estimate"].true_rr.isna().sum()
    assert first.rr_x.tolist() == first.rr_y.tolist()
    page = (folder / "opened" / "report.html").read_text("utf-8")
    assert "Events in each calendar month" in page
    assert "&lt;b&gt;after&lt;/b&gt;" in page
    assert "<b>after</b>" not in page


def test_positive_controls_double_their_parents(folder):
    with open_results(folder / "blinded") as results:
        rows = results["estimate"]
    pairs = rows.merge(rows, left_on=["analysis", "parent_id"], right_on=KEYS)
    assert set(pairs.analysis) == {"series", "adjusted"}
    assert np.exp((pairs.log_rr_x - pairs.log_rr_y).mean()) == pytest.approx(2, rel=0.1)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_handful_of_events_gives_a_bound_and_no_warning(tmp_path):
    text = studies.STUDY.partition("[analyses.")[0] + '[analyses.series]\ndesign = "sccs"'
    study = studies.write_study(tmp_path, (str(studies.CONTROLS)[1:-1] + ", ", ""), text=text)
    cdm = studies.small_cdm(250, 1).write(tmp_path / "cdm")
    ohdsi_lite.run_study(study, cdm=cdm, out=tmp_path / "out", threads=1)
    with open_results(tmp_path / "out") as results:
        [rare] = results["estimate"].query("true_rr == 1").itertuples()
    assert rare.status == "estimated"
    assert rare.ci_95_lb < 1 < rare.ci_95_ub
