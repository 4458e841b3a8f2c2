"""A true model validated at simulated sites, then pooled and transported from their bundles."""

import json
import zipfile

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit

from ohdsi_lite import read_summary, transport, validate
from ohdsi_lite.errors import InputError
from ohdsi_lite.network.bundles import read_bundles
from ohdsi_lite.network.export.masking import banded
from ohdsi_lite.network.export.predictions import PREDICTION_TABLES, masked_predictions
from ohdsi_lite.network.export.writing import export_bundle, write_masked_report
from ohdsi_lite.network.predictions import comparable, site_summary
from ohdsi_lite.results.store import open_results
from ohdsi_lite.run.folder import read_results
from ohdsi_lite.run.pipeline import run_study
from ohdsi_lite.simulation import risk_world as world
from ohdsi_lite.simulation.output import render
from ohdsi_lite.study.reading import read_study
from testbed import studies
from testbed.commands import as_json, command

pytestmark = pytest.mark.slow

TRUE_MODEL = {
    "horizon": 5,
    "center": world.CENTER,
    "baseline_survival": float(np.exp(-5 * world.YEARLY_HAZARD)),
    "predictors": {name: {"coefficients": [b]} for name, b in world.COEFFICIENTS.items()},
}
SITES = {
    "Old": {"count": 5000, "mean_age": 68},
    "Frail": {"count": 3000, "hazard_ratio": 2},
    "Tiny": {"count": 40},
}
READ = [*PREDICTION_TABLES, "prediction_decisions"]


def true_risk(people):
    lp = sum(people[name] * b for name, b in world.COEFFICIENTS.items())
    return 1 - TRUE_MODEL["baseline_survival"] ** np.exp(lp - world.CENTER)


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sites")
    (folder / "model.json").write_text(json.dumps(TRUE_MODEL))
    (folder / "study.toml").write_text(render("risk_study.toml"))
    for seed, (name, options) in enumerate(SITES.items()):
        world.write_risk_cdm(world.draw_people(seed=seed, **options), folder / f"{name}-cdm", seed)
        run_study(folder / "study.toml", out=folder / name, cdm=folder / f"{name}-cdm", threads=1)
        export_bundle(folder / name, name, folder / f"{name}.zip")
    return folder


def test_the_cdm_gives_back_each_true_risk_and_the_true_model_holds(sites):
    people = world.draw_people(seed=0, **SITES["Old"])
    scores = pd.DataFrame(as_json("query", sites / "Old", "--private", "FROM prediction_score"))
    drawn = people.iloc[scores.subject_id - 1]
    np.testing.assert_allclose(scores.risk, true_risk(drawn))
    np.testing.assert_allclose(scores.days, drawn.time * world.YEAR)
    with open_results(sites / "Old") as results:
        treated = results["prediction_decisions"].set_index("threshold").treated
    assert treated[0.2] == pytest.approx((scores.risk > 0.2).mean())
    [old], [frail] = (as_json("results", sites / name) for name in ("Old", "Frail"))
    for metric in ("oe_ratio", "calibration_slope"):
        assert abs(old["measures"][metric]["estimate"] - 1) < 3 * old["measures"][metric]["se"]
    assert frail["measures"]["oe_ratio"]["lb"] > 1.5


def test_a_bundle_has_rounded_counts_and_nothing_from_too_few(sites):
    old, tiny = (each.tables for each in read_bundles([sites / "Old.zip", sites / "Tiny.zip"]))
    for name, allowed in PREDICTION_TABLES.items():
        assert (old[name][allowed.counts.split()] % 5 == 0).all(axis=None)
    se = old["prediction_metric"].set_index("metric").se
    assert se.oe_ratio == pytest.approx(old["prediction"].events[0] ** -0.5, rel=0.005)
    assert tiny["prediction_metric"].empty
    assert tiny["prediction_predictor"].empty
    with zipfile.ZipFile(sites / "Old.zip") as bundle:
        sent = {name for name in bundle.namelist() if name.startswith("prediction")}
    assert sent == {f"{name}.csv" for name in PREDICTION_TABLES}
    with pytest.raises(InputError, match="too few people"):
        site_summary(sites / "Tiny.zip")
    page = write_masked_report(sites / "Old").read_text("utf-8")
    assert "Calibration slope" in page
    assert "<svg" not in page.partition('id="prediction-1"')[2]


def test_the_mean_of_a_number_that_few_differ_on_stays_at_home(sites):
    with open_results(sites / "Old") as results:
        tables = {name: results[name].copy() for name in READ}
    rows = tables["prediction_predictor"]
    rows.loc[rows.predictor == "pressure", "varied"] = 4
    means = masked_predictions(tables, 5)["prediction_predictor"].set_index("predictor")["mean"]
    assert means.dropna().index.tolist() == ["age"]


def binary_validation(sites, exposed_cases, other_cases, people=1000, exposed=200):
    """What leaves a site of a model whose one predictor is yes or no, and whose risks are known."""
    x = 1 * (np.arange(people) < exposed)
    event = 1 * np.isin(np.arange(people), np.r_[:exposed_cases, exposed : exposed + other_cases])
    found = validate(pd.DataFrame({"risk": 0.02 + 0.04 * x, "event": event}), curves=False)
    with open_results(sites / "Old") as results:
        tables = {name: results[name] for name in READ}
    counts = {"people": people, "events": event.sum(), "event_free": people - event.sum()}
    tables["prediction"] = tables["prediction"].assign(**counts, varied=exposed_cases)
    metrics = found.metrics.assign(se=(found.metrics.ub - found.metrics.estimate) / 1.96)
    tables["prediction_metric"] = metrics.assign(
        prediction="heart_attack", site="", protocol_hash=""
    )
    return masked_predictions(tables, 5)["prediction_metric"].set_index("metric"), found


def test_shared_measures_do_not_give_the_exact_events(sites):
    shared = {events: binary_validation(sites, 10, events - 10) for events in range(30, 50)}
    for metric in ("oe_ratio", "brier", "auc", "calibration_slope"):
        told = [rows.estimate[metric] for rows, _ in shared.values()]
        assert len(set(told)) <= len(told) / 2
        for rows, exact in shared.values():
            assert rows.lb[metric] < exact.interval(metric).estimate < rows.ub[metric]


def test_useful_thresholds_leave_only_as_round_ones_with_many_events_on_each_side(sites):
    def released(spared_events):
        event = np.r_[np.arange(1000) < spared_events, np.arange(1000) < 400]
        rows = pd.DataFrame({"risk": np.repeat([0.005, 0.6], 1000), "event": 1 * event})
        with open_results(sites / "Old") as results:
            tables = {name: results[name] for name in READ}
        curve = validate(rows, curves=False).decisions.assign(prediction="heart_attack")
        about = tables["prediction"].assign(people=len(rows))
        tables |= {"prediction": about, "prediction_decisions": curve}
        [row] = masked_predictions(tables, 5)["prediction"].itertuples()
        return (row.useful_from, row.useful_to) if row.useful else None

    assert {released(events) for events in (0, 1, 4, 9)} == {None}
    assert {released(events) for events in (15, 20, 30)} == {(0.05, 0.3)}


def test_measures_stay_at_home_where_few_cases_differ_in_risk(sites, tmp_path):
    model = {
        "horizon": 5,
        "baseline_survival": 0.9,
        "predictors": {"diabetes": {"coefficients": [1]}},
    }
    (tmp_path / "model.json").write_text(json.dumps(model))
    lines = render("risk_study.toml").partition("\n[predictions.heart_attack.predictors.")[0]
    kept = (line for line in lines.splitlines() if not line.startswith(("age", "male")))
    (tmp_path / "study.toml").write_text("\n".join(kept))
    people = world.draw_people(600, seed=0)
    cases = people.query("diabetes & event & time <= 5").index
    world.write_risk_cdm(people.drop(cases[3:]).reset_index(drop=True), tmp_path / "cdm", 0)
    run_study(tmp_path / "study.toml", out=tmp_path / "out", cdm=tmp_path / "cdm", threads=1)
    [bundle] = read_bundles([export_bundle(tmp_path / "out", "Few", tmp_path / "few.zip")])
    assert bundle.tables["prediction"].events[0] >= 10
    assert bundle.tables["prediction_metric"].empty


def test_no_small_count_follows_from_a_total_its_levels_or_the_step_before():
    counts = pd.DataFrame(np.mgrid[1:5, 50:60, 50:60].reshape(3, -1).T, columns=["few", "a", "b"])
    totals = counts.assign(both=counts.a + counts.few, all=counts.sum(axis=1))
    told = totals.apply(banded, minimum=5)
    for shown in (["a", "both"], ["a", "b", "all"]):
        assert counts.few.groupby([told[name] for name in shown]).nunique().min() >= 3


def test_measures_are_pooled_on_their_own_scales(sites):
    zips = [sites / f"{name}.zip" for name in SITES]
    for method in ("dl", "fixed"):  # the second replaces the first
        answer = as_json("combine", *zips, "--out", sites / "network", "--method", method)
    pooled, frail, old, tiny = (each["measures"] for each in answer["predictions"])
    assert tiny == {}
    for metric, there, back in (("uno_c", logit, expit), ("oe_ratio", np.log, np.exp)):
        x, se = (np.array([s[metric][key] for s in (frail, old)]) for key in ("estimate", "se"))
        weights = (x * (1 - x) / se if metric == "uno_c" else 1 / se) ** 2
        mean = np.average(there(x), weights=weights)
        assert pooled[metric]["estimate"] == pytest.approx(back(mean))
        assert pooled[metric]["ub"] == pytest.approx(back(mean + 1.959964 / weights.sum() ** 0.5))
        q = weights @ (there(x) - mean) ** 2
        assert pooled[metric]["i2"] == pytest.approx(max(0, 1 - 1 / q))
    assert pooled["oe_ratio"]["i2"] > 0.9
    assert "Too few people had the event" in (sites / "network/report.html").read_text("utf-8")


def test_a_bundles_summary_transports_the_brier_score_to_its_site(sites):
    source = world.draw_people(20_000, seed=9)  # a third are lost before the horizon
    as_json("summarise", sites / "Old.zip", "--out", sites / "old.csv")
    summary = read_summary(sites / "old.csv")
    found = transport(source, summary, model=TRUE_MODEL, bootstrap=0).estimates
    there = true_risk(world.draw_people(seed=0, **SITES["Old"]))
    truth = (there * (1 - there)).mean()
    assert found["brier_doubly_robust"].estimate == pytest.approx(truth, abs=0.01)
    assert found["brier_source"].estimate < truth - 0.02


BESIDE_QUESTIONS = """
[predictions.by_age]
model = {{ intercept = -3, predictors.age.coefficients = [0.01] }}
cohort = "{cohort}"
outcome = "{outcome}"
horizon_days = 30
washout_days = 0
predictors.age.kind = "age"
"""


def test_a_model_beside_questions_changes_no_estimate(small_run, small_cdm, tmp_path):
    file, out = studies.write_study(tmp_path), tmp_path / "both"
    asked = read_study(file).finish().questions[0]
    text = file.read_text()
    file.write_text(text + BESIDE_QUESTIONS.format(cohort=asked.target, outcome=asked.outcomes[0]))
    with pytest.raises(InputError, match="which a question keeps blinded"):
        read_study(file).finish()
    other = f"[cohorts.other]\nconditions = [{studies.CONTROLS[0]}]\n"
    file.write_text(text + other + BESIDE_QUESTIONS.format(cohort=asked.target, outcome="other"))
    assert "- age: Age in completed years" in command("check", file, "--cdm", small_cdm).stdout
    run_study(file, out=out, cdm=small_cdm, threads=1)
    before, after = (read_results(each).drop(columns="protocol_hash") for each in (small_run, out))
    pd.testing.assert_frame_equal(before, after)
    bundle = export_bundle(out, "North", tmp_path / "north.zip")
    said = command("combine", bundle, "--out", tmp_path / "network").stdout
    assert "by age: Risk model, pooled" in said
    for folder in (out, tmp_path / "network"):
        page = (folder / "report.html").read_text("utf-8")
        assert "<h2>Answers</h2>" in page
        assert "<h2>Risk model: by age</h2>" in page


def test_a_run_that_censored_deaths_is_not_pooled_with_one_where_they_compete(sites):
    def with_measures(*deaths):
        bundles = read_bundles([sites / "Old.zip", sites / "Frail.zip"])
        for bundle, count in zip(bundles, deaths, strict=True):
            bundle.tables["prediction"]["deaths"] = pd.array([count], "Int64")
        return [len(each.tables["prediction_metric"]) > 0 for each in comparable(bundles)]

    assert with_measures(40, None) == [True, False]
    assert with_measures(-5, None) == with_measures(None, None) == [True, True]
