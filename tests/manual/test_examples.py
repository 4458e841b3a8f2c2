"""The manual's examples, done as a reader would do them."""

import json
import re
import tomllib
from contextlib import chdir

import numpy as np
import pytest

import ohdsi_lite
from ohdsi_lite.prediction.model import read_document
from ohdsi_lite.study.schema import FILES
from testbed import atlas_json
from testbed.commands import command
from testbed.plain_worlds import kidney_tables
from testbed.risks import simulate_risks
from tests.manual.pages import PAGES, commands_in
from tests.schemas import complaints

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("manual")]


NUMBER = r"\d+\.\d+"
AROUND_A_FRAGMENT = tomllib.loads("""
[cohorts]
ace_inhibitors = { drugs = [1] }
thiazides = { drugs = [2] }
beta_blockers = { drugs = [6] }
angioedema = { conditions = [3] }
hypertension = { conditions = [4] }

[[questions]]
target = "ace_inhibitors"
comparator = "thiazides"
outcomes = ["angioedema"]

[analyses.main]
design = "cohort_method"
""")


def _examples(language):
    return [
        pytest.param(block.content, id=f"{page}:{block.map[0] + 1}")
        for page in PAGES.values()
        for block in page.blocks(language)
    ]


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory):
    """Its folder afterwards, and each output that it shows beside the real one."""
    folder, outputs = tmp_path_factory.mktemp("tutorial"), []
    with chdir(folder):
        for block in PAGES["tutorials/first-study.md"].blocks("sh", "toml", "text"):
            if block.info == "sh":
                printed = [command(*words).stdout for words in commands_in(block.content)]
            elif block.info == "toml":
                (folder / "study.toml").write_text(block.content, encoding="utf-8")
            else:
                outputs.append((block.content, printed[-1].split("There are 2 ")[0]))
    return folder, outputs


@pytest.fixture
def files_that_examples_name(tmp_path, monkeypatch):
    model = {"horizon": 5, "baseline_survival": 0.9, "predictors": {"age": {"coefficients": [0.1]}}}
    files = {
        "bleeding_set.json": json.dumps(atlas_json.concept_set(atlas_json.item(1))),
        "stroke.json": json.dumps(atlas_json.new_users()),
        "low_sodium.sql": PAGES["how-to/cohorts.md"].blocks("sql")[0].content,
        "model.json": json.dumps(model),
        "sim/negative_controls.csv": "concept_id\n5\n",
    }
    (tmp_path / "sim").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text, encoding="utf-8")
    monkeypatch.chdir(tmp_path)


def test_the_tutorial_prints_what_it_shows(tutorial):
    _, outputs = tutorial
    assert len(outputs) == 2
    for shown, real in outputs:
        assert re.sub(NUMBER, "", shown).split() == re.sub(NUMBER, "", real).split()
        numbers = [[float(n) for n in re.findall(NUMBER, text)] for text in (shown, real)]
        # Room for another processor's rounding.
        assert numbers[0] == pytest.approx(numbers[1], rel=0.01, abs=0.011)


def test_the_tutorial_s_story_is_true(tutorial):
    rows = ohdsi_lite.open_results(tutorial[0] / "results").estimates
    truth = rows.outcome.map({"angioedema": 3, "infarction": 1})
    assert (rows.ci_95_lb > 1).all()
    assert truth.between(rows.cal_ci_95_lb, rows.cal_ci_95_ub).all()
    assert list(rows.cal_ci_95_lb > 1) == list(truth > 1)


def _run_python(page, **names):
    for block in PAGES[page].blocks("python"):
        exec(block.content, names)
    return names


def test_each_page_with_python_has_a_test_below():
    assert {name for name, page in PAGES.items() if page.blocks("python")} == {
        "how-to/python.md",
        "how-to/risk-models.md",
        "tutorials/dataframes.md",
    }


def test_the_python_page_runs_after_the_tutorial(tutorial, monkeypatch):
    monkeypatch.chdir(tutorial[0])
    _run_python("how-to/python.md")
    assert (tutorial[0] / "calibration.pdf").read_bytes().startswith(b"%PDF")


def test_dataframes_lead_to_a_calibrated_answer_that_holds_the_truth(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [answer] = _run_python("tutorials/dataframes.md")["results"].estimates.itertuples()
    assert answer.cal_ci_95_lb < 1 < answer.cal_ci_95_ub


def test_a_model_is_developed_from_the_page_s_plan_and_validated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = "how-to/risk-models.md"
    (tmp_path / "model.toml").write_text(PAGES[page].blocks("toml")[0].content, encoding="utf-8")
    rng = np.random.default_rng(0)
    people = simulate_risks(400).assign(size=rng.uniform(5, 80, 400), nodes=rng.poisson(3, 400))
    _run_python(page, ohdsi_lite=ohdsi_lite, development=people, others=people)
    assert list(ohdsi_lite.RiskModel.load("model.json").predictors) == ["size", "nodes"]


def test_the_summary_of_a_target_is_read(tmp_path):
    [block] = PAGES["how-to/risk-models.md"].blocks("text")
    (tmp_path / "summary.csv").write_text(block.content, encoding="utf-8")
    assert ohdsi_lite.read_summary(tmp_path / "summary.csv").n == 3729


@pytest.mark.usefixtures("files_that_examples_name")
@pytest.mark.parametrize("text", _examples("toml"))
def test_toml_examples_are_valid(text):
    given = tomllib.loads(text)
    kind = next(k for k, model in FILES.items() if given.keys() <= model.model_fields.keys())
    assert complaints(kind, given) == []
    if kind != "study":
        read_document(FILES[kind], given)
        return
    if '"new"' in text:  # a whole study, on plain tables
        people, events = kidney_tables(300)
        ohdsi_lite.check_study(given, people=people, events=events)
        return
    study = AROUND_A_FRAGMENT | given
    study["cohorts"] = AROUND_A_FRAGMENT["cohorts"] | given.get("cohorts", {})
    ohdsi_lite.check_study(study)
