"""Why follow-up ended, what it tells while blinded, and the risks over it."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from ohdsi_lite import run_study, unblind
from ohdsi_lite.stats.events import Events
from testbed.cohort_worlds import Population
from testbed.thin_cohorts import ADJUSTMENTS
from testbed.timelines import ANGIOEDEMA, LISINOPRIL, THIAZIDE, Timelines
from tests.designs.cohort_method.test_population import Study

pytestmark = pytest.mark.slow

NONE = {"method": "none"}


def dying(people, yearly):
    """Each arm's people die at its own rate, which ends their observation. Gives the deaths."""
    day = people.random.exponential(365 / np.where(people.treated, *yearly)).astype(np.int32)
    periods = people.data.periods.assign(end_day=np.minimum(day, 999))
    people.data = replace(people.data, periods=periods, death_day=day)
    return Events.of(people.person, day)


def test_each_reason_for_leaving_is_counted_by_arm(tmp_path):
    timelines = Timelines()
    timelines.person(1).drug(LISINOPRIL, 0, 200).condition(ANGIOEDEMA, 9).dies(20)
    timelines.person(2).drug(LISINOPRIL, 0, 200).dies(19)
    timelines.person(3).drug(LISINOPRIL, 0, 200)
    timelines.person(4).drug(LISINOPRIL, 0, 29)
    timelines.person(5, observed=((-400, 39),)).drug(LISINOPRIL, 0, 200)
    timelines.person(6).drug(THIAZIDE, 100, 300)
    with timelines.open(tmp_path) as cdm:
        sample = Study(cdm).sample(time_at_risk={"max_days": 99}, study_end="2020-05-01")
    rows = pd.DataFrame(sample.estimate(detailed=True).tables["outcome_follow_up"])
    assert rows.filter(like="ended_").rename(columns=lambda name: name[6:]).to_dict("list") == {
        **{why: [1, 0] for why in ("outcome", "death", "window", "observation", "exposure")},
        "study": [0, 1],
        "reentry": [0, 0],
    }
    assert rows.p50.tolist() == [30, 22]


def test_follow_up_does_not_hint_at_an_effect_on_death_while_blinded():
    people = Population(np.random.default_rng(1), people=20_000)
    deaths = dying(people, (0.9, 0.1))
    analysis = people.analysis(adjustment=NONE)
    blind = pd.DataFrame(analysis.diagnose(detailed=True).tables["follow_up"]).drop(columns="arm")
    for centile in (10, 50, 90):
        planned = np.percentile(people.days, centile)
        assert blind[f"p{centile}"].tolist() == pytest.approx([planned] * 2, abs=10)
    assert blind.filter(like="ended").nunique().eq(1).all()
    opened = analysis.sample(deaths).estimate(detailed=True).tables["outcome_follow_up"]
    assert opened[0]["p50"] < 0.7 * opened[1]["p50"]


def test_an_opened_question_tells_no_deaths_while_death_itself_is_blinded(tmp_path):
    random, timelines = np.random.default_rng(1), Timelines()
    for concept in range(1000, 1006):
        timelines.concept(concept, f"Control {concept}", "Condition", 291)
    for number in range(600):
        person = timelines.person(number).drug(THIAZIDE if number % 2 else LISINOPRIL, 0, 200)
        for concept in (ANGIOEDEMA, *range(1000, 1006)):
            if random.random() < 0.3:
                person.condition(concept, int(random.integers(1, 80)))
        if number < 5:  # too few for the check of power
            person.dies(85)
    study = {
        "cohorts": {
            "ace": {"drugs": [LISINOPRIL]},
            "thiazide": {"drugs": [THIAZIDE]},
            "swelling": {"conditions": [ANGIOEDEMA]},
            "died": {"death": True},
        },
        "questions": [
            {"target": "ace", "comparator": "thiazide", "outcomes": ["swelling", "died"]}
        ],
        "controls": {"negative_outcomes": [*range(1000, 1006)], "positive_effect_sizes": []},
        "analyses": {
            "main": {"design": "cohort_method", "adjustment": NONE, "outcome_model": "fine_gray"}
        },
    }
    results = run_study(study, cdm=timelines.write(tmp_path / "cdm"), out=tmp_path / "out")
    for override in (False, True):
        results = unblind(results, reason="A test", override=override)
        assert results.estimates.status.eq("estimated").tolist() == [True, override]
        assert results.absolute_effects.cal_difference.notna().all()
        for name, column in {
            "outcome_follow_up": "ended_death",
            "kaplan_meier": "death_risk",
            "risk_difference": "death_target_risk",
        }.items():
            assert results.table(name)[column].notna().any() == override


@pytest.fixture(scope="module")
def mortal():
    people = Population(np.random.default_rng(1), people=20_000)
    dying(people, (0.6, 0.2))
    return people, people.outcome("cox", 1, yearly=0.2)


@pytest.mark.parametrize("adjustment", ADJUSTMENTS)
def test_a_target_that_only_kills_lowers_the_risk_and_the_subdistribution_hazard(
    mortal, adjustment
):
    people, events = mortal
    cox, fine_gray = (
        people.analysis(adjustment=ADJUSTMENTS[adjustment], outcome_model=model, risk_horizons=[99])
        .sample(events)
        .estimate(detailed=False)
        for model in ("cox", "fine_gray")
    )
    assert abs(cox.estimate.log_rr) < 3 * cox.estimate.se_log_rr
    assert fine_gray.estimate.log_rr < cox.estimate.log_rr - 0.08
    risk, lost = cox.absolute()
    hazard = 0.2 * np.exp(people.log_risk[people.treated])
    for arm, death in (("target", 0.6), ("comparator", 0.2)):
        truth = np.mean(hazard / (hazard + death) * -np.expm1(-(hazard + death) * 99 / 365))
        assert risk[f"{arm}_value"] == pytest.approx(truth, rel=0.2)
        assert lost[f"{arm}_value"] == pytest.approx(99 / 2 * risk[f"{arm}_value"], rel=0.15)
