"""`thresholds` takes what `validate` takes."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import ohdsi_lite
from testbed.commands import as_json, command
from testbed.risks import simulate_risks

CELLS = {(0, 0.1): 80, (0, 0.4): 20, (1, 0.1): 25, (1, 0.4): 75}
BINARY = pd.DataFrame([c for c, n in CELLS.items() for _ in range(n)], columns=["event", "risk"])


@pytest.fixture(scope="module")
def people():
    return simulate_risks(400)[["time", "event", "risk"]]


def test_a_binary_outcome_on_paper(tmp_path):
    BINARY.to_csv(file := tmp_path / "risks.csv", index=False)
    [row] = as_json("thresholds", file, "--at", 0.2, "--prevalence", 0.1)["at_thresholds"]
    on_paper = {"sensitivity": 0.75, "specificity": 0.8, "net_benefit": 0.075 - 0.18 / 4}
    on_paper["ppv"] = 0.075 / (0.075 + 0.18)
    assert {name: row[name] for name in on_paper} == pytest.approx(on_paper)


@pytest.mark.slow
def test_nothing_is_said_of_time_where_there_is_none(tmp_path):
    BINARY.assign(other=BINARY.risk / 2, time=3).to_csv(file := tmp_path / "a.csv", index=False)
    page = tmp_path / "page.html"
    options = ["--binary", "--at", 0.2, "--compare", "other", "--recalibrate", "horizon"]
    said = command("thresholds", file, *options, "--report", page).output
    shown = page.read_text("utf-8").partition("<main")[2].partition("</main")[0]
    assert "Risk groups" in shown
    for word in ("horizon", "censor", "y time", "og-rank", "follow-up", " nan"):
        assert word not in said + shown


def test_a_model_gives_what_its_risks_do(people):
    model = {"name": "m", "intercept": -1.0, "predictors": {"x": {"coefficients": [2.0]}}}
    table = people[["event"]].assign(x=people.risk, m=expit(2 * people.risk - 1))
    scored = ohdsi_lite.thresholds(table, model=model, at=0.4)
    given = ohdsi_lite.thresholds(table, risk="m", at=0.4)
    pd.testing.assert_frame_equal(scored.at_thresholds, given.at_thresholds)
    benefit = ohdsi_lite.validate(table, model=model, threshold=0.4).interval("net_benefit")
    assert scored.at_thresholds.net_benefit[0] == pytest.approx(benefit.estimate)


def test_times_need_a_horizon(people):
    with pytest.raises(ohdsi_lite.InputError, match="give the horizon"):
        ohdsi_lite.thresholds(people)


@pytest.mark.parametrize("analyse", [ohdsi_lite.thresholds, ohdsi_lite.validate])
def test_the_table_of_patient_level_prediction_is_read(people, analyse):
    counts = people.event * (1 + np.arange(len(people)) % 3)
    table = pd.DataFrame(
        {"outcomeCount": counts, "survivalTime": people.time, "value": people.risk}
    )
    assert analyse(table, 2).fingerprint == analyse(people, 2).fingerprint
    with pytest.raises(ohdsi_lite.InputError, match="mixes Test, Train"):
        analyse(table.assign(evaluationType=["Train", "Test"] * 200), 2)
    with pytest.raises(ohdsi_lite.InputError, match="no column risk"):
        analyse(people.rename(columns={"risk": "value"}), 2)
