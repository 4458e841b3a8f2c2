"""Developing a model where death can come before the event."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from ohdsi_lite import InputError, develop
from ohdsi_lite.prediction.model import RiskModel
from ohdsi_lite.prediction.stats.cox import CoxModel
from ohdsi_lite.prediction.stats.follow_up import FollowUp
from testbed.populations import followed

pytestmark = pytest.mark.slow

PLAN = {"horizon": 5, "predictors": {"x1": {}, "x2": {}}}


def people(size):
    return followed(np.random.default_rng(0), size, deaths=True)


def test_the_pair_of_models_matches_risk_regression(shared):
    folder = shared / "reference" / "competing_risks"
    figures = json.loads((folder / "expected.json").read_text())["figures"]
    new = pd.read_csv(folder / "new_people.csv")
    plan = {"horizon": 10, "predictors": {name: {} for name in new}}  # all follow-up, as there
    model = develop(plan, folder / "development.csv", bootstrap=0).model

    def expected(key):
        return figures[f"cause_specific_model.efron.{key}"]["value"]

    for name in new:
        found = [*model.predictors[name].coefficients, *model.death.coefficients[name]]
        wanted = [expected(f"{cause}.coefficients.{name}") for cause in ("event", "death")]
        assert_allclose(found, wanted, atol=1e-5)
    for horizon in (1, 3, 5):
        risk, wanted = model.score(new, horizon).risk, expected(f"risk.{horizon}")
        # R multiplies tied steps, and its other convention is up to 0.022 away from this one.
        assert_allclose(risk, wanted, atol=0.01)
        assert_allclose(risk[:3], wanted[:3], rtol=0.02)


def test_before_coarsening_both_baselines_and_all_risks_are_those_of_r(shared):
    folder = shared / "reference" / "competing_risks"
    figures = json.loads((folder / "expected.json").read_text())["figures"]
    rows, new = (pd.read_csv(folder / f"{name}.csv") for name in ("development", "new_people"))
    ours, steps, times = {}, [], np.unique(rows.time)
    for code, cause in enumerate(("event", "death"), 1):
        people = FollowUp(rows.time.to_numpy(), (rows.event == code).to_numpy())
        cox = CoxModel(people, rows[list(new)].to_numpy(float).T)
        fit = cox.fit()
        for name, b, variance in zip(new, fit.coefficients, fit.covariance.diagonal(), strict=True):
            ours |= {f"{cause}.coefficients.{name}": b, f"{cause}.se.{name}": variance**0.5}
        baseline, center = cox.baseline(fit.coefficients), fit.coefficients @ cox.means
        for years in (1, 3, 5):
            ours[f"{cause}.baseline_cumulative_hazard.{years}"] = baseline.at(years) / np.exp(
                center
            )
        relative = np.exp(new.to_numpy() @ fit.coefficients - center)
        steps.append(np.diff(baseline.at(times), prepend=0)[:, None] * relative)
    before = np.vstack([0 * steps[0][:1], sum(steps)[:-1]])
    free, smooth = np.cumprod(1 - before, axis=0), np.exp(-before.cumsum(axis=0))
    for years in (1, 3, 5):
        ours[f"risk.{years}"], ours[f"death_risk.{years}"], ours[f"risk_exponential.{years}"] = (
            each[times <= years].sum(axis=0) for each in (*(free * steps), smooth * steps[0])
        )
        ours[f"risk_ignoring_death.{years}"] = -np.expm1(-steps[0][times <= years].sum(axis=0))
    prefix = "cause_specific_model.efron."
    assert {prefix + key for key in ours} == {key for key in figures if key.startswith(prefix)}
    for key, value in ours.items():
        theirs = figures[prefix + key]
        assert_allclose(value, theirs["value"], 0, theirs["tolerance"], err_msg=key)


def test_the_risks_are_the_true_ones_and_are_saved_as_they_are(tmp_path):
    rows = people(20_000)
    found = develop(PLAN, rows, bootstrap=0)
    assert (found.model.score(rows).risk - rows.true_risk).abs().mean() < 0.01
    assert found.apparent.interval("oe_ratio").estimate == pytest.approx(1, abs=0.05)
    ignored = develop(PLAN, rows.assign(event=rows.event % 2), bootstrap=0).model
    assert ignored.score(rows).risk.mean() > 1.2 * rows.true_risk.mean()
    found.model.save(tmp_path / "model.json")
    assert RiskModel.load(tmp_path / "model.json") == found.model
    for code, own in ((1, found.model), (2, found.model.death)):
        times = np.sort(rows.time[rows.event == code])
        assert np.diff(np.searchsorted(times, [0, *own.baseline_hazard.time])).min() >= 10


def test_the_pair_is_corrected_for_optimism_and_reported(tmp_path):
    found = develop(PLAN, people(400), bootstrap=20, report=tmp_path / "report.html")
    assert found.fit.refits[0] == 20
    assert found.internal.corrected.notna().all()
    assert 'data-name="death_coefficients"' in (tmp_path / "report.html").read_text("utf-8")


def test_terms_without_deaths_are_left_out_of_the_model_of_death():
    rows = people(1000)
    death = develop(PLAN, rows[(rows.event < 2) | (rows.x2 == 0)], bootstrap=0).model.death
    assert death.coefficients["x2"] == [0]
    assert death.coefficients["x1"][0] > 0.2
    few = rows.drop(rows.index[(rows.event == 2) & (rows.time < 5)][3:])
    death = develop(PLAN, few, bootstrap=5).model.death
    assert (death.coefficients, death.baseline_hazard.time) == ({"x1": [0], "x2": [0]}, [5])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"coefficients": {"x1": [0.1]}}, "as many coefficients"),
        ({"baseline_hazard": {"time": [5], "cumulative": [0.1]}}, "coarse = true"),
    ],
)
def test_a_faulty_model_of_death_is_refused(change, message):
    model = develop(PLAN, people(300), bootstrap=0).model.model_dump()
    with pytest.raises(InputError, match=message):
        RiskModel.load(model | {"death": model["death"] | change})
