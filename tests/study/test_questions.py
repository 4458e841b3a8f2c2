"""What a question has of its own: analyses, covariates, controls and each outcome's settings."""

import json
import math
import time
from pathlib import Path

import pandas as pd
import pytest

import ohdsi_lite
from ohdsi_lite.errors import InputError
from ohdsi_lite.study.plan import Plan
from ohdsi_lite.study.reading import parse_study, read_study
from testbed import timelines as t
from testbed.changes import run_undrawn
from testbed.outputs import stored
from testbed.studies import CONTROLS, OTHER_DRUGS
from testbed.studies import small_cdm as small_cdm_timelines

COHORTS = {
    "ace": {"drugs": [t.ACE_INHIBITORS], "cohort_id": 11},
    "thiazide": {"drugs": [t.THIAZIDE]},
    "other": {"drugs": OTHER_DRUGS[:2]},
    "angioedema": {"conditions": [t.ANGIOEDEMA], "cohort_id": 31},
    "itch": {"conditions": [CONTROLS[-1]]},
    "named": {"conditions": [CONTROLS[-2]]},
}
CRUDE = {"design": "cohort_method", "adjustment": {"method": "none"}}
SERIES = {"design": "sccs", "splines": []}
PAIR = {"target": "ace", "comparator": "thiazide", "outcomes": ["angioedema", "itch"]}
OWN = {"prior_outcome_days": 100, "time_at_risk": {"end": "cohort_start + 200"}}
FIGURES = ["target_subjects", "target_outcomes", "comparator_days", "log_rr", "cal_ci_95_lb"]


def study(*questions, analyses=None, **more):
    return {
        "cohorts": COHORTS,
        "questions": list(questions),
        "controls": {"negative_outcomes": CONTROLS[:6], "positive_effect_sizes": []},
        "analyses": analyses or {"crude": CRUDE},
    } | more


def plan_of(raw, **more):
    return Plan(read_study(raw).finish(), {}, [], **more)


def asked(plan):
    return {
        (task.analysis, task.exposure.label, question.outcome.name)
        for task in plan.tasks
        for question in task.of_interest
    }


def test_each_analysis_answers_the_questions_that_it_can_or_is_named_by():
    plan = plan_of(
        study(
            PAIR | {"analyses": ["crude", "b"], "outcome_settings": {"itch": {"analyses": ["b"]}}},
            {"target": "other", "outcomes": ["itch"]},
            analyses={"crude": CRUDE, "b": CRUDE, "series": SERIES},
        )
    )
    assert asked(plan) == {
        ("crude", "ace against thiazide", "angioedema"),
        ("b", "ace against thiazide", "angioedema"),
        ("b", "ace against thiazide", "itch"),
        ("series", "other", "itch"),
    }


def test_a_question_has_its_own_controls_and_adds_to_the_analysis_s_covariates():
    own = {"negative_outcomes": [CONTROLS[7], "named"], "exclude_covariates": [5]}
    analyses = {"crude": CRUDE | {"covariates": {"exclude": [9]}}}
    plan = plan_of(study(PAIR | own, PAIR | {"target": "other"}, analyses=analyses))
    second, first = ([q.outcome.name for q in task.questions if q.true_rr] for task in plan.tasks)
    assert first == [f"concept {CONTROLS[7]}", "named"]
    assert second == [f"concept {each}" for each in CONTROLS[:6]]
    assert [task.settings.covariates.exclude for task in plan.tasks] == [[9], [5, 9]]


def test_a_setting_that_the_analysis_has_anyway_makes_no_second_set_of_controls():
    usual = {"itch": {"prior_outcome_days": 99_999, "time_at_risk": {"end": "cohortend"}}}
    assert plan_of(study(PAIR | {"outcome_settings": usual})).tasks == plan_of(study(PAIR)).tasks


def test_a_control_s_own_setting_holds_in_every_set_that_it_serves():
    own = {"itch": OWN, str(CONTROLS[0]): {"prior_outcome_days": 5}}
    found = [
        (q.id, task.settings.prior_outcome_days, task.settings.time_at_risk.end)
        for task in plan_of(study(PAIR | {"outcome_settings": own})).tasks
        for q in task.questions
        if q.outcome.concept_id == CONTROLS[0]
    ]
    assert {each[1:] for each in found} == {(5, "cohort_end"), (5, "cohort_start + 200")}
    assert len({each[0] for each in found}) == 2


def test_exposures_are_the_pairs_written_out():
    rest = {"outcomes": ["angioedema"], "min_arm_size": 100}
    pairs = [("ace", "thiazide"), ("ace", "other"), ("thiazide", "other")]
    short = study({"exposures": ["ace", "thiazide", "other"]} | rest)
    long = study(*({"target": a, "comparator": b} | rest for a, b in pairs))
    assert read_study(short).finish() == read_study(long).finish()
    plan = plan_of(short, persons={"ace": 100, "thiazide": 500, "other": 99})
    assert asked(plan) == {("crude", "ace against thiazide", "angioedema")}


def test_the_plan_s_cost_follows_the_number_of_questions():
    def seconds(drugs):
        cohorts = {f"d{n}": {"drugs": [n + 1]} for n in range(drugs)}
        question = {"exposures": list(cohorts), "outcomes": ["angioedema"]}
        raw, start = study(question, cohorts=COHORTS | cohorts), time.process_time()
        tasks = plan_of(raw).tasks
        return (time.process_time() - start) / len(tasks)

    assert seconds(60) < 3 * seconds(15)  # 17 times the questions


@pytest.mark.parametrize(
    ("questions", "place"),
    [
        ([PAIR | {"analyses": ["crud"]}], "questions[1].analyses"),
        ([PAIR | {"analyses": ["crude"]}], "analyses.series"),
        (
            [PAIR, {"target": "ace", "outcomes": ["itch"], "analyses": ["crude"]}],
            "questions[2].comp",
        ),
        ([PAIR | {"outcome_settings": {"ich": {}}}], "questions[1].outcome_settings.ich"),
        ([PAIR | {"outcome_settings": {"itch": OWN}}], "questions[1].outcome_settings.itch.prior"),
        (
            [PAIR | {"outcome_settings": {"itch": {"time_at_risk": {"end": "cohort_start - 9"}}}}],
            "questions[1].outcome_settings.itch, in",
        ),
        ([PAIR, PAIR | {"exclude_covariates": [1]}], "questions[2]: questions[1]"),
        ([PAIR, PAIR | {"negative_outcomes": []}], "questions[2]: questions[1]"),
        ([PAIR | {"negative_outcomes": ["ich"]}], "negative_outcomes: "),
        ([PAIR | {"negative_outcomes": [1.5]}], "questions[1].negative_outcomes[1]: "),
        ([PAIR | {"exposures": ["ace", "other"]}], "questions[1].exposures"),
        ([{"exposures": ["ace", "ace"], "outcomes": ["itch"]}], "questions[1].exposures"),
        ([PAIR | {"min_arm_size": 3}], "questions[1].min_arm_size"),
    ],
)
def test_faults_name_their_place(questions, place):
    faults = read_study(study(*questions, analyses={"crude": CRUDE, "series": SERIES})).faults
    assert faults
    assert all(fault.startswith(place) for fault in faults), faults


def test_an_analysis_s_limits_lie_over_the_study_s_and_survive_json():
    analyses = {"crude": CRUDE | {"diagnostics": {"max_mdrr": math.inf}}, "b": CRUDE}
    written = read_study(study(PAIR, analyses=analyses, diagnostics={"max_ease": 0.5})).finish()
    text = json.dumps(json.loads(written.to_json()), allow_nan=False)
    again = parse_study(json.loads(text), Path()).finish()
    assert again.protocol_hash == written.protocol_hash
    limits = [(again.limits_of(n).max_mdrr, again.limits_of(n).max_ease) for n in analyses]
    assert limits == [(math.inf, 0.5), (10, 0.5)]
    assert read_study(study(PAIR, diagnostics={"max_mdrr": math.nan})).faults


def test_lists_of_covariates_may_be_files(tmp_path):
    (tmp_path / "plain.csv").write_text("concept_id,name\n7,a\n8,b\n")
    (tmp_path / "set.csv").write_text("concept_id,exclude\n7,false\n8,true\n")
    raw = study(PAIR | {"exclude_covariates": "plain.csv"})
    raw["analyses"] = {"crude": CRUDE | {"covariates": {"exclude": "plain.csv"}}}
    read = parse_study(raw, tmp_path).finish()
    assert (
        read.questions[0].exclude_covariates == read.analyses["crude"].covariates.exclude == [7, 8]
    )
    with pytest.raises(InputError, match="exclude_covariates"):
        parse_study(study(PAIR | {"exclude_covariates": "set.csv"}), tmp_path).finish()


MIXED = study(
    PAIR | {"analyses": ["crude"], "label": "First", "outcome_settings": {"itch": OWN}},
    {"target": "other", "outcomes": ["angioedema"], "negative_outcomes": [*CONTROLS[4:9], "named"]},
    {"target": "thiazide", "outcomes": [], "negative_outcomes": CONTROLS[:2]},
    analyses={
        "crude": CRUDE | {"id": 4, "label": "As it is", "diagnostics": {"max_mdrr": math.inf}},
        "series": SERIES | {"id": 4, "diagnostics": {"max_ease": 0.9}},
    },
    blind=False,
)


@pytest.fixture(scope="module")
def mixed(made_once, small_cdm):
    return made_once(
        "mixed", lambda out: ohdsi_lite.run_study(MIXED, cdm=small_cdm, out=out / "out")
    )


@pytest.mark.slow
def test_an_outcome_s_own_settings_give_what_an_analysis_with_them_gives(
    mixed, small_cdm, tmp_path
):
    analyses = {"crude": CRUDE | OWN}
    run_undrawn(study(PAIR, analyses=analyses, blind=False), small_cdm, tmp_path / "out")
    plain = ohdsi_lite.read_results(tmp_path / "out").query("outcome != 'angioedema'")
    rows = ohdsi_lite.read_results(mixed / "out")
    own = rows[rows.own_settings.notna()]
    assert len(own) == 7
    pd.testing.assert_frame_equal(*(each.set_index("outcome")[FIGURES] for each in (own, plain)))


@pytest.mark.slow
def test_two_designs_on_different_cohorts_are_one_study_from_report_to_pool(mixed, tmp_path):
    checked = ohdsi_lite.check_study(MIXED)
    assert [each["analyses"] for each in checked.as_record()["questions"]] == [
        ["crude"],
        ["series"],
        ["series"],
    ]
    assert "thiazide" in str(checked)
    tables = stored(mixed / "out")
    limits = tables["diagnostic"].groupby(["analysis", "name"]).threshold.first()
    assert (limits["crude", "mdrr"], limits["crude", "ease"]) == (math.inf, 0.25)
    assert (limits["series", "mdrr"], limits["series", "ease"]) == (10, 0.9)
    ids = tables["estimate"].set_index(["target", "outcome"])[
        ["analysis_id", "target_id", "outcome_id"]
    ]
    assert ids.loc[[("ace", "angioedema")]].to_numpy().ravel().tolist() == [4, 11, 31]
    page = (mixed / "out" / "report.html").read_text()
    assert all(text in page for text in ("First.", "As it is", "200 days after the first day"))

    other = small_cdm_timelines(seed=1).write(tmp_path / "cdm")
    run_undrawn(MIXED, other, tmp_path / "second")
    sites = {"a": mixed / "out", "b": tmp_path / "second"}
    bundles = [tmp_path / f"{name}.zip" for name in sites]
    for (name, out), bundle in zip(sites.items(), bundles, strict=True):
        ohdsi_lite.export_bundle(out, name, bundle)
    pooled = ohdsi_lite.combine(bundles, out=tmp_path / "pool")
    answers = pooled.answers.set_index(["target", "outcome"]).estimand
    assert sorted(answers.index) == [
        ("ace", "angioedema"),
        ("ace", "itch"),
        ("other", "angioedema"),
    ]
    assert "200 days" in answers["ace", "itch"]
    assert "200 days" not in answers["ace", "angioedema"]
    assert set(ohdsi_lite.read_results(tmp_path / "pool").analysis_id) == {4}


def test_a_frame_in_place_of_a_cdm_is_a_fault_in_the_input(tmp_path):
    with pytest.raises(InputError, match="DataFrame"):
        ohdsi_lite.run_study(study(PAIR), cdm=pd.DataFrame({"a": [1]}), out=tmp_path)
