"""What every design must do, in one study with all the others."""

import shutil

import numpy as np
import pandas as pd
import pytest

import ohdsi_lite
from ohdsi_lite.designs import DESIGNS
from ohdsi_lite.run.runner import HELD_BACK
from ohdsi_lite.store import private
from ohdsi_lite.store.database import open_store
from testbed.outputs import undrawn
from testbed.studies import CONTROLS, OTHER_DRUGS, small_cdm
from testbed.timelines import BIOPSY

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("design", DESIGNS)]

PAIRS = ", ".join(
    f'{{ target = {target}, comparator = {comparator}, outcome = "angioedema" }}'
    for target, comparator in zip(OTHER_DRUGS[::2], OTHER_DRUGS[1::2], strict=True)
)
# These outcomes are common and these eras long, which some designs' defaults do not suit.
FITTING = {
    "sccs": "first_outcome_only = false",
    "case_crossover": "first_outcome_only = false\ncontrol_days_before = 300",
    "historical_comparator": 'time_at_risk.end = "cohort_end"',
    "self_controlled_risk_interval": 'first_outcome_only = false\ntime_at_risk.end = "cohort_end"\n'
    'control_window.end = "cohort_end + 500"',
}
STUDY = f"""
[cohorts]
ace = {{ drugs = [100] }}
thiazide = {{ drugs = [200] }}
angioedema = {{ conditions = [310] }}
biopsy = {{ procedures = [{BIOPSY}] }}

[[questions]]
target = "ace"
comparator = "thiazide"
outcomes = ["angioedema", "biopsy"]

[controls]
negative_outcomes = {CONTROLS}
negative_exposures = [{PAIRS}]
positive_effect_sizes = [2]
min_events_to_model = 40
""" + "".join(
    f'[analyses.{name}]\ndesign = "{name}"\n{FITTING.get(name, "")}\n' for name in DESIGNS
)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The results while blinded, once opened, and after a run that had lost some of its steps."""
    folder = tmp_path_factory.mktemp("contract")
    timelines = small_cdm(people=4000)
    timelines.person(9999, observed=[(0, 10)]).procedure(BIOPSY, 5)  # too briefly seen to count
    cdm, study, out = timelines.write(folder / "cdm"), folder / "study.toml", folder / "out"
    study.write_text(STUDY)
    with undrawn():
        ohdsi_lite.run_study(study, cdm=cdm, out=out, threads=2)
    blinded = ohdsi_lite.read_results(out)
    ohdsi_lite.unblind(out, reason="A test", override=True)
    resumed = shutil.copytree(out, folder / "resumed")
    with (
        open_store(resumed / "private" / "store.duckdb", "private") as connection,
        connection.begin(),
    ):
        lost = private.step.c.name.in_(["controls and diagnostics", "effects"])
        connection.execute(private.step.delete().where(lost))
    with undrawn():
        ohdsi_lite.run_study(study, cdm=cdm, out=resumed, threads=1)
    return blinded, ohdsi_lite.read_results(out), ohdsi_lite.read_results(resumed), out, resumed


def question(rows, design, outcome):
    asked = rows[(rows.analysis == design) & (rows.outcome == outcome) & rows.true_rr.isna()]
    (row,) = asked.itertuples()
    return row


def test_it_is_blinded_and_then_recovers_the_effect(runs, design):
    assert question(runs[0], design, "angioedema").status == "blinded"
    opened = question(runs[1], design, "angioedema")
    assert 1 < opened.cal_ci_95_lb < 3 < opened.cal_ci_95_ub


def test_each_table_that_waits_in_the_cache_reaches_the_results(runs, design):
    for name in HELD_BACK.intersection(DESIGNS[design].tables) - {
        "value_balance",
        "weight_summary",
    }:
        opened, resumed = (ohdsi_lite.open_results(out).table(name) for out in runs[3:])
        assert (opened.analysis == design).any(), name
        pd.testing.assert_frame_equal(opened, resumed)


def test_its_positive_controls_have_their_intended_size(runs, design):
    rows = runs[1][(runs[1].analysis == design) & (runs[1].target == "ace")]
    pairs = rows.merge(rows, left_on="parent_id", right_on="question_id")
    assert len(pairs) == len(CONTROLS)
    assert np.exp((pairs.log_rr_x - pairs.log_rr_y).mean()) == pytest.approx(2, rel=0.1)


def test_it_runs_exposure_controls(runs, design):
    rows = runs[1][
        (runs[1].analysis == design) & (runs[1].target != "ace") & (runs[1].true_rr == 1)
    ]
    assert rows.status.tolist() == ["estimated"] * 6
    assert (
        abs(np.average(rows.log_rr, weights=rows.se_log_rr**-2))
        < 3 * (rows.se_log_rr**-2).sum() ** -0.5
    )


def test_it_survives_an_outcome_without_events(runs, design):
    row = question(runs[1], design, "biopsy")
    assert row.status == "not_estimable"
    assert row.reason


def test_it_resumes_to_the_same_answer_on_any_number_of_threads(runs, design):
    first, again = (rows[rows.analysis == design] for rows in runs[1:3])
    pd.testing.assert_frame_equal(first, again, check_exact=True)
