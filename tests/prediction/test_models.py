"""Model files, saved models and typed-in ones."""

import json
import math

import numpy as np
import pandas as pd
import pytest

from ohdsi_lite import InputError
from ohdsi_lite.prediction.develop.develop import develop, development_verdict
from ohdsi_lite.prediction.model import RiskModel
from ohdsi_lite.prediction.validate.validate import validate
from testbed.risks import simulate_risks

pytestmark = pytest.mark.slow

TRUE_MODEL = {
    "horizon": 5,
    "baseline_survival": math.exp(-0.12),
    "center": 0.04 * 60,
    "predictors": {
        "age": {"coefficients": [0.04]},
        "smoker": {"coefficients": [0.5]},
        "stage": {"levels": ["I", "II", "III"], "coefficients": [0.4, 0.9]},
        "marker": {"log": True, "coefficients": [0.6]},
    },
}
PREDICTORS = {
    "age": {},
    "smoker": {},
    "stage": {"levels": ["I", "II", "III"]},
    "marker": {"log": True},
}


def plan(**predictors):
    return {"horizon": 5, "predictors": PREDICTORS | predictors}


def test_a_typed_in_model_gives_the_true_risks_at_its_horizon_only():
    rows, model = simulate_risks(200).set_index(np.arange(200)[::-1]), RiskModel.load(TRUE_MODEL)
    pd.testing.assert_series_equal(model.score(rows[list(PREDICTORS)]).risk, rows.risk)
    with pytest.raises(InputError, match="only at time 5, not at 3"):
        model.score(rows, 3)


def test_a_cox_model_on_a_binary_outcome_equals_its_column_of_risks():
    rows = simulate_risks(400).drop(columns="time")
    scored, given = validate(rows, model=TRUE_MODEL), validate(rows)
    assert scored.interval("calibration_slope").estimate == pytest.approx(
        given.interval("calibration_slope").estimate
    )


def test_development_finds_the_truth_and_saves_its_risks_exactly(tmp_path):
    rows = simulate_risks(5000)
    found = develop(plan(), rows, bootstrap=20)
    error = found.coefficients.coefficient - [0.04, 0.5, 0.4, 0.9, 0.6]
    assert (error.abs() < 3 * found.coefficients.se).all()
    assert development_verdict(found).tone == "ready"
    found.model.save(tmp_path / "model.json")
    saved = RiskModel.load(tmp_path / "model.json")
    pd.testing.assert_frame_equal(saved.score(rows), found.model.score(rows), rtol=1e-13)
    over_time = (validate(rows, model=each, curves=False) for each in (saved, found.model))
    coarse, fine = (each.interval("oe_ratio_range").estimate for each in over_time)
    assert coarse == pytest.approx(fine, abs=0.003)
    assert develop(plan(), rows[::-1], bootstrap=0).model == found.model
    early = -np.expm1(np.log1p(-rows.risk) * (2 / 5) ** 1.3)
    assert found.model.score(rows, 2).risk.mean() == pytest.approx(early.mean(), rel=0.15)


def test_a_model_of_noise_is_called_overfitted_and_corrected_towards_chance():
    noise = pd.DataFrame(np.random.default_rng(1).normal(size=(300, 15))).add_prefix("x")
    rows = simulate_risks(300).join(noise)
    found = develop({"horizon": 5, "predictors": {x: {} for x in noise}}, rows, bootstrap=50)
    assert found.internal.set_index("metric").optimism.harrell_c > 0.05
    assert "overfitted" in development_verdict(found).headline


def test_a_bent_predictor_entered_as_a_line_is_pointed_out():
    found = develop(plan(marker={}), simulate_risks(5000), bootstrap=0)
    assert (
        "A straight line fits marker poorly. Consider a spline."
        in development_verdict(found).findings
    )


@pytest.mark.parametrize(
    ("predictors", "message"),
    [
        ({"age": {"knot": [1, 2, 3]}}, "predictors.age.knot: unknown key. Did you mean knots?"),
        ({"age": {"knots": [60, 50, 70]}}, "rising order"),
        ({"age": {"cuts": [60], "cap": 70}}, "cap and cuts do not go together"),
        ({"age": {"cuts": [60, 200]}}, "none of the 0 people in 'over 200' has an event"),
        ({"smoker": {"knot_count": 3}}, "too many people share a value"),
        ({"stage": {"levels": ["I", "II"]}}, "stage is not a level of the model in rows"),
        ({"stage": {}}, "column stage: 'I+': not a number"),
        ({"one": {}}, "predictors.one: A term is constant"),
        ({"twice": {}}, "follows from the others"),
        ({"leak": {}}, "predictors.leak: A term separates"),
        ({"smoker": {"log": True}}, "smoker has no logarithm"),
        ({"event": {}}, "cannot be predictors"),
    ],
)
def test_a_model_that_cannot_be_fitted_says_why(predictors, message):
    rows = simulate_risks(300)
    rows = rows.assign(one=0.1, twice=2 * rows.age, leak=rows.event)
    with pytest.raises(InputError, match=message):
        develop(plan(**predictors), rows)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps(TRUE_MODEL | {"intercept": 1}), "give one of"),
        (json.dumps(TRUE_MODEL | {"horizon": None}), "give the horizon"),
        (json.dumps(TRUE_MODEL | {"baseline_survival": 88}), "baseline_survival: must be less"),
        (json.dumps(TRUE_MODEL).replace("0.4, 0.9", "0, 0.4, 0.9"), "give 2 coefficients, not 3"),
        (json.dumps(TRUE_MODEL).replace("0.5", "NaN"), "a finite number"),
        (json.dumps(TRUE_MODEL).replace("0.5", '"2 * 0.25"'), "a number without quotes"),
        (json.dumps(TRUE_MODEL).replace('"smoker"', '"age"'), "has the key age twice"),
        ("horizon = 5", "not valid JSON"),
        ("[]", "write a table"),
    ],
)
def test_a_faulty_saved_model_says_where(tmp_path, text, message):
    (tmp_path / "model.json").write_text(text)
    with pytest.raises(InputError, match=message):
        RiskModel.load(tmp_path / "model.json")
