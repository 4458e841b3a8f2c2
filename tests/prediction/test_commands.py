"""`develop` and `validate` as a user meets them: files, faults, verdicts and reports."""

import json

import pandas as pd
import pytest

import ohdsi_lite
from ohdsi_lite.io.resources import data_folder
from ohdsi_lite.prediction.validate.result import verdict
from testbed.commands import command
from testbed.risks import simulate_risks

pytestmark = pytest.mark.slow

KEYS = ["harrell_c", "uno_c", "auc", "oe_ratio", "calibration_slope", "brier", "ipa", "net_benefit"]
SMALL = "time,event,risk\n1,1,0.8\n2,1,0.6\n2,0,0.5\n4,0,0.3\n5,0,0.1\n"


def saved(folder, text):
    (folder / "people.csv").write_text(text)
    return folder / "people.csv"


def test_json_has_the_fixed_keys_and_nulls_for_what_is_missing(tmp_path):
    printed = command("validate", saved(tmp_path, SMALL), "--horizon", 3, "--json")
    document = json.loads(printed.stdout)
    assert list(document) == KEYS
    assert document["brier"]["estimate"] == pytest.approx(0.07)
    assert document["net_benefit"] == {"estimate": None, "lb": None, "ub": None}
    assert "The number with the event is only 2" in printed.stderr


def test_a_spreadsheets_file_reads_like_a_clean_one(tmp_path):
    clean = ohdsi_lite.validate(saved(tmp_path, SMALL), 3).metrics
    text = "Risks\n\nTime;Status;Predicted risk\n"
    text += "1,0;yes;80%\n2;YES;60%\n2;no;0,5\n4;no;0,3\n5;no;0,1\n;;"
    pd.testing.assert_frame_equal(ohdsi_lite.validate(saved(tmp_path, text), 3).metrics, clean)


@pytest.mark.parametrize(
    ("text", "horizon", "messages"),
    [
        (
            SMALL.replace("0.8", "80").replace("4,0", ",3").replace("5,0", "-5,0"),
            3,
            [
                "event is not 0, 1 or 2 in line 5 (3)",
                "time is missing in line 5",
                "time is negative in line 6 (-5)",
                "risk is outside 0 to 1 in line 2 (80)",
            ],
        ),
        (SMALL.replace("0.6", "NA").replace("0.5", ""), 3, ["missing in lines 3 (NA), 4."]),
        (SMALL.replace(",1,", ",0,"), 3, ["has no events: event is 1 in none of its 5 rows"]),
        (SMALL, 5.5, ["horizon 5.5 is past all follow-up: the longest of its 5 rows ends at 5."]),
        (SMALL, 0.5, ["no events by the horizon 0.5: the first is at 1"]),
        (SMALL.replace("5,0", "5,1"), 5, ["nobody reaches the horizon 5 without the event"]),
        (SMALL, None, ["has times, so give the horizon"]),
        (SMALL.replace("time", "days"), 3, ["no column headed time"]),
    ],
)
def test_faults_name_the_cause_and_the_lines(tmp_path, text, horizon, messages):
    with pytest.raises(ohdsi_lite.InputError) as raised:
        ohdsi_lite.validate(saved(tmp_path, text), horizon)
    assert len(raised.value.faults) == len(messages)
    for fault, message in zip(raised.value.faults, messages, strict=True):
        assert message in fault


def test_a_frames_faults_name_its_own_index():
    rows = pd.DataFrame({"event": [1, 0], "risk": pd.array([0.5, None])}, index=["a", "b"])
    with pytest.raises(ohdsi_lite.InputError, match="risk is missing in row b"):
        ohdsi_lite.validate(rows)


@pytest.mark.parametrize("name", ["validate", "thresholds"])
def test_a_command_prints_what_its_function_shows_with_the_warnings_apart(tmp_path, name):
    file = saved(tmp_path, SMALL)
    result, printed = getattr(ohdsi_lite, name)(file, 3), command(name, file, "--horizon", 3)
    warned = printed.stderr.replace("Warning: ", "")
    assert result.warnings == warned.splitlines() != []
    assert repr(result).split() == (printed.stdout + warned).split()


def test_neither_report_nor_tables_overwrite_the_data(tmp_path):
    file = saved(tmp_path, SMALL)
    assert (
        "overwritten"
        in command("validate", file, "--horizon", 3, "--report", file, exit_code=2).stderr
    )
    for analyse in (ohdsi_lite.validate, ohdsi_lite.thresholds):
        with pytest.raises(ohdsi_lite.InputError, match="overwritten"):
            analyse(str(file), 3, report=file)
    file = file.rename(tmp_path / "survival.csv")
    command("validate", file, "--horizon", 3, "--tables", tmp_path, exit_code=2)
    assert file.read_text() == SMALL


@pytest.mark.parametrize(
    ("population", "headline"),
    [
        ({}, "risks hold"),
        ({"hazard_ratio": 1.6}, "too low"),
        ({"hazard_ratio": 0.6}, "too high"),
        ({"slope": 0.5, "hazard_ratio": 1.3}, "too extreme"),
        ({"slope": -1}, "wrong way round"),
    ],
)
def test_the_verdict_follows_the_truth(population, headline):
    found = ohdsi_lite.validate(simulate_risks(5000, **population), 5, curves=False)
    assert headline in verdict(found, "risk").headline


def test_a_model_is_developed_saved_and_validated_elsewhere(tmp_path):
    plan = (data_folder("templates") / "simulation" / "risk_model.toml").read_text()
    (tmp_path / "plan.toml").write_text(plan.replace("Five-year", "<b>$x^</b>"))
    model, page = tmp_path / "model.json", tmp_path / "report.html"
    people = saved(tmp_path, simulate_risks().to_csv(index=False))
    developing = [tmp_path / "plan.toml", people, "--out", model, "--bootstrap", 20]
    assert "little overfitting" in command("develop", *developing, "--report", page).stdout
    assert page.read_text().count("<figure") == 9

    people = saved(tmp_path, simulate_risks(seed=2, hazard_ratio=1.6).to_csv(index=False))
    both = ["--model", model, "--compare-risk", "true_risk", "--threshold", 0.2]
    printed = command("validate", people, *both, "--report", page, "--tables", tmp_path / "tables")
    for text in (" ".join(printed.stdout.split()), page.read_text()):
        assert "too low" in text
        assert "true_risk predicts overall better" in text
    assert "<b>$x^" not in page.read_text()
    assert "oe_ratio_range" in set(pd.read_csv(tmp_path / "tables" / "metrics.csv").metric)


@pytest.mark.parametrize("horizon", [3, None])
def test_a_tiny_sample_still_gets_a_report(tmp_path, horizon):
    page = tmp_path / "report.html"
    ohdsi_lite.validate(saved(tmp_path, SMALL), horizon, binary=not horizon, report=page)
    assert "too few people to judge" in page.read_text()
