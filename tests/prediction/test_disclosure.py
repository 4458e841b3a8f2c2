"""Whatever carries a risk model from its site holds nothing of one person."""

import io
import json
import os
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ohdsi_lite import InputError, develop, transport, validate
from ohdsi_lite.network.combine import combine
from ohdsi_lite.network.export.predictions import coarse_protocol
from ohdsi_lite.network.export.writing import export_bundle, write_masked_report
from ohdsi_lite.network.packing import pack_study
from ohdsi_lite.prediction.model import RiskModel
from ohdsi_lite.run.pipeline import run_study
from ohdsi_lite.simulation import risk_world as world
from ohdsi_lite.simulation.output import render
from ohdsi_lite.study.reading import read_study
from testbed.commands import as_json
from tests.network.sharing import members_of, resealed, write

pytestmark = pytest.mark.slow

COLUMNS = list(world.COEFFICIENTS)
PLAN = {"horizon": 5, "predictors": {name: {} for name in COLUMNS}}
PEOPLE = world.draw_people(2000, seed=1)
EVERY_ROW = pd.MultiIndex.from_product(
    [range(25, 96), (0, 1), (0, 1), range(80, 220)], names=COLUMNS
).to_frame(index=False)


def rows_given_back(model):
    """One over a step is a risk set's sum, so neighbours differ by whoever left between them."""
    steps = model["baseline_hazard"]
    left = -np.diff(1 / np.diff([0, *steps["cumulative"]]))
    lp = EVERY_ROW @ [model["predictors"][name]["coefficients"][0] for name in COLUMNS]
    relative = np.exp(lp.to_numpy() - model["center"])
    nearest = EVERY_ROW.iloc[[np.abs(relative - each).argmin() for each in left]]
    return len(nearest.assign(time=steps["time"][:-1]).merge(PEOPLE))


def events_by_step(times, people=PEOPLE):
    return np.diff(np.searchsorted(np.sort(people.time[people.event == 1]), [-1, *times], "right"))


def saved(model, folder):
    model.save(folder / "saved.json")
    return json.loads((folder / "saved.json").read_text())


@pytest.fixture(scope="module")
def fitted():
    return develop(PLAN, PEOPLE, bootstrap=0).model


@pytest.fixture
def study(fitted, tmp_path):
    """Its model file has every step, as earlier releases saved it."""
    (tmp_path / "model.json").write_text(fitted.model_dump_json(exclude_defaults=True))
    (tmp_path / "study.toml").write_text(render("risk_study.toml"))
    return tmp_path / "study.toml"


def test_every_step_of_a_baseline_gives_back_peoples_rows(study):
    assert rows_given_back(json.loads(study.with_name("model.json").read_text())) > 50


def test_a_saved_model_gives_back_no_row_and_the_exact_risk(fitted, tmp_path):
    model = saved(fitted, tmp_path)
    assert rows_given_back(model) == 0
    again = RiskModel.load(model)
    np.testing.assert_allclose(again.score(PEOPLE).risk, fitted.score(PEOPLE).risk, rtol=1e-13)
    for earlier in (1, 2.6, 4.99):
        found, exact = (each.score(PEOPLE, earlier).risk.mean() for each in (again, fitted))
        assert found == pytest.approx(exact, abs=0.002)
    assert saved(again, tmp_path) == model


@pytest.mark.parametrize("events", [3, 9, 10, 19, 20, 21, 35, 200])
@pytest.mark.parametrize("unit", [None, 0.5])
def test_each_step_has_ten_events_and_ends_at_a_round_time(events, unit, tmp_path):
    people = world.draw_people(3000, seed=events)
    cases = people.index[(people.event == 1) & (people.time <= 5)]
    people = people.drop(cases[events:])
    people = people.assign(time=np.ceil(people.time / unit) * unit) if unit else people
    fitted = develop({"horizon": 5, "predictors": {"age": {}}}, people, bootstrap=0).model
    model = saved(fitted, tmp_path)
    np.testing.assert_allclose(RiskModel.load(model).score(people), fitted.score(people), 1e-11)
    assert model["center"] == round(model["center"], 1)  # in full, it gives the sum of the ages
    if events < 20:
        assert "baseline_hazard" not in model
    elif events > 30 or "baseline_hazard" in model:
        times, hazards = (model["baseline_hazard"][key] for key in ("time", "cumulative"))
        assert events_by_step(times, people).min() >= 10
        assert all(time == round(time, 3) and time % 0.25 in (0, time) for time in times)
        assert all(hazard == float(f"{hazard:.3g}") for hazard in hazards[:-1])


def test_caps_and_knots_are_rounded_and_clear_of_the_most_extreme_people():
    marker = np.random.default_rng(0).lognormal(size=200)
    plan = {"horizon": 5, "predictors": {"marker": {"cap_centile": 99.9, "knot_count": 3}}}
    model = develop(plan, PEOPLE[:200].assign(marker=marker), bootstrap=0).model
    coding = model.predictors["marker"]
    assert not np.isin([coding.cap, *coding.knots], marker).any()
    assert coding.cap == pytest.approx(np.sort(marker)[-10], rel=0.005)


@pytest.mark.parametrize("coding", [{}, {"levels": [0, 1]}, {"levels": [1, 0]}, {"cuts": [0.5]}])
def test_no_coefficient_rests_on_under_five_people(coding):
    plan, early = {"horizon": 5, "predictors": {"rare": coding}}, PEOPLE.query("event & time < 4")
    with pytest.raises(InputError, match=r"predictors\.rare: .*Under 5 people"):
        develop(plan, PEOPLE.assign(rare=1 * PEOPLE.index.isin(early.index[:4])), bootstrap=0)
    develop(plan, PEOPLE.assign(rare=1 * PEOPLE.index.isin(early.index[:5])), bootstrap=0)


def packed_models(file):
    with zipfile.ZipFile(file) as package:
        predictions = json.loads(package.read("study.json"))["predictions"]
    return [each["model"] for each in predictions.values()]


def test_a_package_gives_back_no_row_and_keeps_the_hash_and_the_risks(study, fitted, tmp_path):
    first, again = tmp_path / "first.zip", tmp_path / "again.zip"
    protocol_hash = read_study(study).finish().protocol_hash
    assert pack_study(study, first) == pack_study(first, again) == protocol_hash
    assert first.read_bytes() == again.read_bytes()
    [model] = packed_models(first)
    assert rows_given_back(model) == 0
    assert events_by_step(model["baseline_hazard"]["time"]).min() >= 10
    np.testing.assert_allclose(RiskModel.load(model).score(PEOPLE), fitted.score(PEOPLE), 1e-13)
    changed = read_study(first, lambda raw: raw | {"seed": 2}).finish()
    assert changed.protocol_hash != protocol_hash


def test_one_model_packed_for_two_horizons_shows_no_more_than_for_one(study, fitted, tmp_path):
    text = study.read_text()
    sister = text[text.index("[predictions.") :].replace(".heart_attack", ".early")
    study.write_text(text + sister.replace("= 1826", "= 742\nmodel_horizon = 2.03"))
    assert (
        pack_study(study, tmp_path / "p.zip")
        == read_study(tmp_path / "p.zip").finish().protocol_hash
    )
    whole, early = packed_models(tmp_path / "p.zip")
    times = np.union1d(*(each["baseline_hazard"]["time"] for each in (whole, early)))
    assert events_by_step(times).min() >= 10
    np.testing.assert_allclose(
        RiskModel.load(early).score(PEOPLE), fitted.score(PEOPLE, 2.03), 1e-13
    )


def test_a_protocols_text_is_coarsened_once(study):
    coarse = coarse_protocol(read_study(study).finish().to_json())
    assert rows_given_back(json.loads(coarse)["predictions"]["heart_attack"]["model"]) == 0
    assert coarse_protocol(coarse) == coarse
    for damaged in ([], {"a": 1}, {"a": {"model": {}}}):
        with pytest.raises(InputError, match="risk models cannot be read"):
            coarse_protocol(json.dumps({"predictions": damaged}))


def test_nothing_exported_or_combined_gives_back_a_row(study, tmp_path):
    out, bundle = tmp_path / "out", tmp_path / "north.zip"
    world.write_risk_cdm(world.draw_people(300, seed=2), tmp_path / "cdm", 2)
    run_study(study, out=out, cdm=tmp_path / "cdm", threads=1)
    export_bundle(out, "North", bundle)
    members, protocol = members_of(bundle), read_study(study).finish()
    about = pd.read_csv(io.BytesIO(members["study.csv"]), dtype=str)
    assert about.protocol_hash[0] == protocol.protocol_hash
    older = members | {
        "study.csv": about.assign(protocol=protocol.to_json()).to_csv(index=False).encode()
    }
    combine([write(tmp_path / "older.zip", resealed(older))], out=tmp_path / "pool")
    [pooled] = as_json("query", tmp_path / "pool", "SELECT protocol FROM study")
    for text in (about.protocol[0], pooled["protocol"]):
        assert rows_given_back(json.loads(text)["predictions"]["heart_attack"]["model"]) == 0
    step = str(protocol.predictions["heart_attack"].model.baseline_hazard.time[20])[:8].encode()
    pages = write_masked_report(out), tmp_path / "pool" / "report.html"
    assert step in (out / "report.html").read_bytes()
    assert not any(step in each for each in (*members.values(), *map(Path.read_bytes, pages)))


@pytest.mark.skipif(os.name == "nt", reason="Windows has access lists")
def test_reports_on_tables_are_their_owners_alone_and_say_so(fitted, tmp_path):
    people = PEOPLE[:300].assign(risk=fitted.score(PEOPLE[:300]).risk)
    develop(PLAN, people, bootstrap=0, report=tmp_path / "develop.html")
    validate(people, 5, report=tmp_path / "validate.html")
    transport(people, people[COLUMNS], model=fitted, bootstrap=0, report=tmp_path / "moved.html")
    for page in tmp_path.iterdir():
        assert not page.stat().st_mode & 0o077
        assert "Not for sharing" in page.read_text("utf-8").partition("</header>")[0]
