"""Risk models on the CDM, against timelines worked on paper and a simulation with a known truth."""

import json
import math

import pytest

from ohdsi_lite.errors import InputError
from ohdsi_lite.results.store import open_results
from ohdsi_lite.run.folder import select
from ohdsi_lite.run.pipeline import run_study
from ohdsi_lite.study.package import write_package
from ohdsi_lite.study.reading import read_study
from testbed import timelines as t

pytestmark = pytest.mark.slow

MODEL = {
    "horizon": 1,
    "baseline_survival": 0.9,
    "predictors": {
        "age": {"coefficients": [0.01]},
        "sex": {"levels": ["F", "M"], "coefficients": [0.5]},
        "treated": {"coefficients": [-0.25]},
        "glucose": {"coefficients": [0.1]},
    },
}
STUDY = f"""
[cohorts]
asthma = {{ conditions = [{t.ASTHMA}] }}
angioedema = {{ conditions = [{t.ANGIOEDEMA}] }}
thiazide = {{ drugs = [{t.THIAZIDE}] }}
glucose = {{ measurements = [{t.GLUCOSE}] }}

[predictions.swelling]
model = "model.json"
cohort = "asthma"
outcome = "angioedema"
horizon_days = 365
model_time_unit = "years"

[predictions.swelling.predictors]
age = {{ kind = "age" }}
sex = {{ kind = "sex", male = "M", female = "F" }}
treated = {{ kind = "record", cohort = "thiazide", lookback_days = 30 }}

[predictions.swelling.predictors.glucose]
kind = "measurement"
cohort = "glucose"
lookback_days = 100
units = [0, 8753]
between = [1, 40]
missing = "exclude"
"""


def study_file(folder, *edits, model=MODEL):
    text = STUDY
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    (folder / "model.json").write_text(json.dumps(model))
    (folder / "study.toml").write_text(text)
    return folder / "study.toml"


@pytest.fixture(scope="module")
def cdm(tmp_path_factory):
    lines = t.Timelines()

    def entering(number, glucose=((0, 5.0),), **columns):
        person = lines.person(number, **columns).condition(t.ASTHMA, 0)
        for when, value in glucose:
            person.measurement(t.GLUCOSE, when, value_as_number=value)
        return person

    readings = [(-50, 9.0), (-10, 6.0), (-10, 8.0), (-5, 120.0), (-2, None), (1, 30.0)]
    first = entering(1, readings, sex=t.MALE).drug(t.THIAZIDE, -90, -30)
    first.condition(t.ANGIOEDEMA, 365)
    first.measurement(t.GLUCOSE, -20, value_as_number=20.0, unit_concept_id=8753)
    first.measurement(t.GLUCOSE, -1, value_as_number=35.0, unit_concept_id=8840)
    entering(2, [(-100, 4.0)], day_of_birth=2).drug(t.THIAZIDE, -90, -31).dies(40)
    entering(3, observed=[(-365, 100), (200, 900)]).condition(t.ANGIOEDEMA, 300)
    entering(4).drug(t.THIAZIDE, 1, 30).condition(t.ASTHMA, 50).condition(t.ANGIOEDEMA, 366)
    entering(5, observed=[(10, 900)])
    entering(6, observed=[(-364, 900)])
    entering(7).condition(t.ANGIOEDEMA, 0).condition(t.ANGIOEDEMA, 20)
    entering(8, observed=[(-400, 0)])
    entering(9, sex=0)
    entering(10, [(-101, 5.0)])
    return lines.write(tmp_path_factory.mktemp("timelines") / "cdm")


def run(folder, cdm, *edits):
    run_study(study_file(folder, *edits), out=folder / "out", cdm=cdm, threads=1)
    scores = select(str(folder / "out"), "SELECT * FROM prediction_score", private=True)
    with open_results(folder / "out") as results:
        names = ("prediction", "prediction_attrition", "prediction_predictor", "notice")
        return scores.to_pandas().set_index("subject_id"), {name: results[name] for name in names}


def test_predictors_follow_up_and_attrition_are_as_worked_on_paper(tmp_path, cdm):
    scores, tables = run(tmp_path, cdm)
    lp = {1: 0.6 + 0.5 - 0.25 + 0.7, 2: 0.59 + 0.4, 3: 0.6 + 0.5, 4: 0.6 + 0.5}
    assert scores.lp.to_dict() == pytest.approx(lp)
    assert scores.risk[2] == pytest.approx(1 - 0.9 ** math.exp(0.99))
    assert scores.days.to_dict() == {1: 365, 2: 40, 3: 100, 4: 366}
    assert scores.event.to_dict() == {1: True, 2: False, 3: False, 4: True}
    assert tables["prediction_attrition"].people.tolist() == [10, 9, 8, 7, 6, 5, 4]
    [about] = tables["prediction"].itertuples()
    assert (about.events, about.deaths, about.lost, about.event_free) == (1, 1, 1, 1)
    assert scores.died.to_dict() == {1: False, 2: True, 3: False, 4: False}
    assert (about.death_risk, about.observed_risk) == pytest.approx((1 / 4, 3 / 4 * 1 / 2))
    assert tables["notice"].message.str.contains("2 of 6 people are left out").any()
    assert tables["notice"].message.str.contains("glucose in these units.*: 8840 ").any()
    assert not tables["notice"].message.str.contains("negative controls").any()


def test_death_does_not_compete_with_itself(tmp_path, cdm):
    death = {"CriteriaList": [{"Death": {}}], "ObservationWindow": {"PriorDays": 0, "PostDays": 0}}
    (tmp_path / "death.json").write_text(json.dumps({"ConceptSets": [], "PrimaryCriteria": death}))
    edit = (f"{{ conditions = [{t.ANGIOEDEMA}] }}", '{ atlas = "death.json" }')
    scores, tables = run(tmp_path, cdm, edit)
    assert scores.index[scores.event].tolist() == [2]
    assert not scores.died.any()
    assert tables["prediction"].death_risk[0] == 0


def test_a_filled_value_is_counted_and_an_empty_horizon_is_explained(tmp_path, cdm):
    edits = [
        ('missing = "exclude"', "missing = 6"),
        ('model_time_unit = "years"', 'model_time_unit = "weeks"\nremove_prior_outcomes = false'),
        ("horizon_days = 365", "horizon_days = 7"),
    ]
    scores, tables = run(tmp_path, cdm, *edits)
    assert scores.lp[10] == pytest.approx(0.6 + 0.6)
    assert (scores.days[7], scores.event[7]) == (20, True)
    assert tables["prediction_predictor"].set_index("predictor").filled["glucose"] == 1
    assert "Nobody has angioedema within 7 days" in tables["prediction"].reason[0]
    assert "1 of 6 people lack glucose" in (tmp_path / "out" / "report.html").read_text("utf-8")


def test_a_model_is_not_judged_on_filled_values_alone(tmp_path, cdm):
    edits = [('missing = "exclude"', "missing = 6"), ("units = [0, 8753]", "units = [9529]")]
    _, tables = run(tmp_path, cdm, *edits)
    assert tables["prediction"].reason[0].startswith("Nobody has a value of glucose")


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ('model_time_unit = "years"', "", "model_time_unit: missing"),
        ('"years"', '"months"', "1 months, which is 30 days and not 365"),
        ("horizon_days = 365", "horizon_days = 1", "which is 365 days and not 1"),
        ("horizon_days = 365", "horizon_days = 183\nmodel_horizon = 0.5", "only at time 1"),
        ('age = { kind = "age" }', "", "predictors.age: missing, and the model needs it"),
        ('male = "M"', "male = 1", "1 is not a level of the model"),
        ('male = "M"', "male = true", "write a number, or text"),
        ('missing = "exclude"', "", "needs missing"),
        ("units = [0, 8753]", "", "needs units"),
        ("lookback_days = 30", "lookback_days = 7", "a refill after entry would count"),
        ('missing = "exclude"', "missing = 0", "outside between"),
        ('missing = "exclude"', 'missing = "mean"', "takes a number"),
        ('cohort = "glucose"', 'cohort = "asthma"', "by measurements alone"),
        ('outcome = "angioedema"', 'outcome = "angiodema"', "Did you mean angioedema?"),
        ("model.json", "other.json", "cannot be read"),
    ],
)
def test_a_fault_is_told_once(tmp_path, old, new, fault):
    with pytest.raises(InputError) as raised:
        read_study(study_file(tmp_path, (old, new))).finish()
    [told] = raised.value.faults
    assert told.startswith("predictions.swelling")
    assert fault in told


def test_the_model_is_in_the_protocol_and_in_a_package(tmp_path):
    study = read_study(study_file(tmp_path)).finish()
    write_package(study, tmp_path / "study.zip")
    other = read_study(study_file(tmp_path, model=MODEL | {"baseline_survival": 0.8})).finish()
    assert other.protocol_hash != study.protocol_hash
    assert read_study(tmp_path / "study.zip").finish().predictions == study.predictions
