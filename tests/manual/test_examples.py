"""The manual's examples, done as a reader would do them."""

import json
import re
import shutil
import tomllib
from contextlib import chdir

import pandas as pd
import polars as pl
import pytest

import ohdsi_lite
from ohdsi_lite.prediction.model import read_document
from ohdsi_lite.simulation import risk_world
from ohdsi_lite.simulation.output import render
from ohdsi_lite.study.schema import FILES
from testbed import atlas_json
from testbed.commands import command
from testbed.plain_worlds import kidney_tables
from testbed.populations import pair
from testbed.risks import simulate_risks
from tests.manual.pages import PAGES, commands_in
from tests.schemas import complaints

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("manual")]

WHOLE = ("python.md", "plain-tables.md")  # pages that have a test of their own
NUMBER = r"\d+\.\d+"
AROUND_A_FRAGMENT = tomllib.loads("""
[cohorts]
ace_inhibitors = { drugs = [1] }
thiazides = { drugs = [2] }
angioedema = { conditions = [3] }
hypertension = { conditions = [4] }

[[questions]]
target = "ace_inhibitors"
comparator = "thiazides"
outcomes = ["angioedema"]

[analyses.sccs_from_day_0]
design = "sccs"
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
        for block in PAGES["tutorial.md"].blocks("sh", "toml", "text"):
            if block.info == "sh":
                printed = [command(*words).stdout for words in commands_in(block.content)]
            elif block.info == "toml":
                (folder / "study.toml").write_text(block.content, encoding="utf-8")
            else:
                outputs.append((block.content, printed[-1].split("Report: ")[0]))
    return folder, outputs


@pytest.fixture
def files_that_examples_name(tmp_path, monkeypatch):
    model = {"horizon": 5, "baseline_survival": 0.9}
    model["predictors"] = {name: {"coefficients": [0.1]} for name in risk_world.COEFFICIENTS}
    files = {
        "bleeding_set.json": json.dumps(atlas_json.concept_set(atlas_json.item(1))),
        "stroke.json": json.dumps(atlas_json.new_users()),
        "acute_pancreatitis.json": json.dumps(atlas_json.new_users()),
        "low_sodium.sql": PAGES["cohorts.md"].blocks("sql")[0].content,
        "model.json": json.dumps(model),
        "model.toml": render("risk_model.toml"),
        "set.csv": "target_id,outcome_id\n1,1\n",
        "sim/negative_controls.csv": "concept_id\n5\n",
    }
    (tmp_path / "sim").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text, encoding="utf-8")
    estimates = {"log_rr": [-0.2, 0.0, 0.1, 0.2, 0.4, 0.3], "se_log_rr": 0.1, "true_log_rr": 0}
    pd.DataFrame(estimates).assign(question_id=list("abcdef")).to_csv(
        tmp_path / "estimates.csv", index=False
    )
    monkeypatch.chdir(tmp_path)


def test_the_tutorial_prints_what_it_shows(tutorial):
    _, outputs = tutorial
    assert len(outputs) == 2
    for shown, real in outputs:
        assert re.sub(NUMBER, "", shown).split() == re.sub(NUMBER, "", real).split()
        numbers = [[float(n) for n in re.findall(NUMBER, text)] for text in (shown, real)]
        # Room for another processor's rounding, which matching amplifies. A change to the lasso
        # moves the matched rows much further: then put the new output on the page.
        assert numbers[0] == pytest.approx(numbers[1], rel=0.01, abs=0.011)


def test_the_tutorial_s_story_is_true(tutorial):
    rows = ohdsi_lite.open_results(tutorial[0] / "results").estimates
    truth = rows.outcome.map({"angioedema": 3, "infarction": 1})
    assert (rows.ci_95_lb > 1).all()
    assert truth.between(rows.cal_ci_95_lb, rows.cal_ci_95_ub).all()
    assert list(rows.cal_ci_95_lb > 1) == list(truth > 1)


def test_the_python_page_runs_after_the_tutorial(tutorial, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(tutorial[0], tmp_path / "tutorial"))
    shutil.copytree("results", "notebook")  # so that its steps are cached
    names = {}
    for block in PAGES["python.md"].blocks("python"):
        exec(block.content, names)
    assert names["calibrated"].estimates.query("outcome == 'angioedema'").cal_p.item() < 0.05
    assert (tmp_path / "tutorial" / "forest.pdf").read_bytes().startswith(b"%PDF")


def test_ten_lines_lead_from_dataframes_to_a_calibrated_answer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [block], (people, events) = PAGES["plain-tables.md"].blocks("python"), kidney_tables(2000)
    names = {"people": pl.from_pandas(people), "events": pl.from_pandas(events)}
    exec(block.content, names)
    [answer] = names["results"].estimates.query("outcome == 'injury'").itertuples()
    assert answer.cal_ci_95_lb < 1 < answer.cal_ci_95_ub
    assert len(block.content.splitlines()) <= 10


@pytest.mark.usefixtures("files_that_examples_name")
@pytest.mark.parametrize(
    "page", [p for p in PAGES.values() if p.blocks("python") and str(p) not in WHOLE], ids=str
)
def test_python_examples_run(page, tmp_path):
    people, before = simulate_risks(400), set(tmp_path.iterdir())
    source, target = (each.rename(columns={"x3": "sex"}) for each in pair(200, 150))
    names = {"ohdsi_lite": ohdsi_lite, "source": source, "target": target}
    names |= dict.fromkeys(["people", "development", "others", "new_people"], people)
    if str(page) == "transport.md":
        names["people"] = target.drop(columns="risk")
    for block in page.blocks("python"):
        exec(block.content, names)
    assert {path.suffix for path in set(tmp_path.iterdir()) - before} >= {".html"}


@pytest.mark.usefixtures("files_that_examples_name")
@pytest.mark.parametrize("text", _examples("toml"))
def test_toml_examples_are_valid(text):
    given = tomllib.loads(text)
    kind = next(k for k, model in FILES.items() if given.keys() <= model.model_fields.keys())
    assert complaints(kind, given) == []
    if kind != "study":
        read_document(FILES[kind], given)
        return
    study = AROUND_A_FRAGMENT | given
    study["cohorts"] = AROUND_A_FRAGMENT["cohorts"] | given.get("cohorts", {})
    if "benchmark" in given:
        study |= {"questions": [], "benchmark": {"reference_set": "set.csv"} | given["benchmark"]}
    ohdsi_lite.check_study(study)
