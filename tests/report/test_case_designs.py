"""The self-controlled cohort and the case designs, from a study file to the report."""

import pytest

import ohdsi_lite
from ohdsi_lite.results.store import open_results
from testbed.studies import STUDY, small_cdm, write_study
from tests.report.test_study_report import Page

pytestmark = pytest.mark.slow

ANALYSES = """
[analyses.self_controlled]
design = "self_controlled_cohort"
time_at_risk = { end = "cohort_end" }

[analyses.case_control]
design = "case_control"

[analyses.time_control]
design = "case_crossover"
control_days_before = 180
time_control = true
"""
RATES, EXPOSURE = "Users' rate of the outcome", "The share exposed"
HINTS = ("rate_before_exposure", "rate_after_exposure", "case_exposure")


@pytest.fixture(scope="module")
def stages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("case_designs")
    study = write_study(
        folder,
        ("[controls]", "[controls]\npositive_effect_sizes = [2]\nmin_events_to_model = 30"),
        text=STUDY.split("[analyses")[0] + ANALYSES,
    )

    def seen():
        with open_results(folder / "out") as results:
            return Page(folder / "out" / "report.html"), {
                name: results[name] for name in ("estimate", *HINTS)
            }

    cdm = small_cdm().write(folder / "cdm")
    ohdsi_lite.run_study(study, cdm=cdm, out=folder / "out")
    blinded = seen()
    ohdsi_lite.unblind(folder / "out", reason="A test", override=True)
    return blinded, seen()


def test_a_blinded_report_shows_only_the_controls(stages):
    page, tables = stages[0]
    assert all(tables[name].empty for name in HINTS)
    exposure = page.figures(EXPOSURE)
    assert not page.figures(RATES)
    assert exposure
    assert all("Matched controls" in texts and "Cases" not in texts for texts in exposure)


def test_unblinding_adds_the_time_at_risk_and_the_cases(stages):
    page, _ = stages[1]
    assert "At risk" in page.figures(RATES)[0]
    assert "Cases" in page.figures(EXPOSURE)[0]
    assert "Controls drawn for these cases" in page.text


def test_each_design_finds_the_tripled_risk_and_has_positive_controls(stages):
    estimates = stages[1][1]["estimate"]
    of_interest = estimates[estimates.true_rr.isna()]
    # Calibrated, since asthma confounds the case-control study.
    assert (of_interest.cal_ci_95_lb.between(1, 3) & (of_interest.cal_ci_95_ub > 3)).sum() == 3
    typical = estimates.groupby(["true_rr", "analysis"]).rr.median()
    assert (typical[2] / typical[1]).between(1.6, 2.5).tolist() == [True] * 3
