"""Who is compared and for how long, on timelines. Day 0 is 2020-01-01."""

import math
from dataclasses import replace

import pandas as pd
import pytest
from pydantic import ValidationError

from ohdsi_lite.cdm.cohorts.build import build_cohorts
from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.cdm.covariates.extract import extract_covariates
from ohdsi_lite.core import Check, Cohort, Exposure
from ohdsi_lite.designs import DESIGNS, describe_analysis
from ohdsi_lite.designs.cohort_method import DESIGN
from ohdsi_lite.designs.inputs import Baseline, StudyData
from testbed.timelines import (
    ANGIOEDEMA,
    ASTHMA,
    BIOPSY,
    LISINOPRIL,
    MALE,
    METFORMIN,
    THIAZIDE,
    Timelines,
)

pytestmark = pytest.mark.slow

DEFINITIONS = {
    1: CohortDefinition(drugs=[LISINOPRIL]),
    2: CohortDefinition(drugs=[THIAZIDE]),
    3: CohortDefinition(conditions=[ANGIOEDEMA]),
    4: CohortDefinition(conditions=[ASTHMA]),
    5: CohortDefinition(drugs=[METFORMIN]),
}
TARGET, COMPARATOR, OUTCOME, WITH_ASTHMA, ON_METFORMIN = (
    Cohort(number, f"cohort {number}", str(number)) for number in DEFINITIONS
)


class Study:
    def __init__(self, cdm):
        cohorts = build_cohorts(cdm, DEFINITIONS, of_people_in=None)
        self.cdm, self.data = cdm, StudyData.of(cohorts, DEFINITIONS)

    def analysis(self, nesting=None, **settings):
        defaults = {"design": "cohort_method", "adjustment": {"method": "none"}}
        defaults["covariates"] = {"include": ["demographics"]}
        settings = DESIGN.settings.model_validate(defaults | settings)
        exposure, data = Exposure("1", TARGET, COMPARATOR, nesting), self.data
        needs = DESIGN.prepare.needs(data, settings, exposure)
        if needs.covariates:
            rows = {"person_id": data.person_ids[needs.person], "index_day": needs.index_day}
            arms = [DEFINITIONS[arm.id] for arm in exposure.arms]
            found = extract_covariates(self.cdm, pd.DataFrame(rows), settings.covariates, arms)
            data = replace(data, baseline=Baseline(found, needs.modelled))
        return DESIGN.prepare(data, settings, exposure)

    def sample(self, **settings):
        return self.analysis(**settings).sample(self.data.events(OUTCOME))

    def compared(self, **settings):
        """For each person id, the arm, the days that count and the events."""
        sample = self.sample(**settings)
        people = sample.analysis.population.person[sample.selection.adjusted.rows]
        found = sample.outcomes
        rows = zip(
            self.data.person_ids[people], found.treated, found.days, found.events, strict=True
        )
        return {id_: ("T" if treated else "C", *rest) for id_, treated, *rest in rows}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    timelines = Timelines()

    def user(person_id, start=0, end=100, **more):
        return timelines.person(person_id, **more).drug(LISINOPRIL, start, end)

    user(1).condition(ANGIOEDEMA, 0)
    user(2).condition(ANGIOEDEMA, 30).condition(ANGIOEDEMA, 50)
    user(3).condition(ANGIOEDEMA, 31)
    user(4, observed=[(-1000, 900)])
    user(5).drug(THIAZIDE, 0, 50)
    user(6).drug(THIAZIDE, 40, 200)
    user(7, 31, 60, observed=[("2018-01-01", "2018-12-31"), (0, 500)])
    user(8, observed=[(-1000, 20), (60, 500)]).condition(ANGIOEDEMA, 70)
    user(9).dies(10).dies(10).condition(ANGIOEDEMA, 40)
    user(10).condition(ANGIOEDEMA, -200)
    user(11, -900, -890).drug(LISINOPRIL, 0, 100)
    user(12, born=2000, sex=MALE).condition(ASTHMA, -50).drug(METFORMIN, -90, -1)
    user(13).condition(ASTHMA, 1).drug(METFORMIN, -90, 0)
    user(14, 1, 100)
    timelines.person(20).drug(THIAZIDE, -10, 100).condition(ASTHMA, -10).condition(ANGIOEDEMA, 9)
    with timelines.open(tmp_path_factory.mktemp("timelines")) as cdm:
        yield Study(cdm)


def window(start, end, **more):
    return {"start": f"cohort_start + {start}", "end": f"cohort_start + {end}", **more}


def test_a_window_of_one_day_counts_an_event_on_that_day(study):
    assert study.compared(time_at_risk=window(0, 0))[1] == ("T", 1, 1)


def test_both_ends_of_a_window_count(study):
    found = study.compared(time_at_risk=window(1, 30))
    assert (found[2], found[3]) == (("T", 30, 1), ("T", 30, 0))


def test_an_event_before_the_window_is_a_prior_outcome(study):
    assert not {1, 10} & set(study.compared(time_at_risk=window(1, 30)))
    kept = study.compared(time_at_risk=window(1, 30), remove_prior_outcomes=False)
    assert kept[1] == ("T", 30, 0)


def test_prior_outcomes_are_looked_for_as_far_back_as_asked(study):
    assert 10 in study.compared(prior_outcome_days=200)
    assert 10 not in study.compared(prior_outcome_days=201)


def test_an_outcome_before_observation_is_prior_only_if_asked(tmp_path):
    timelines = Timelines()
    for person in range(1, 25):
        user = timelines.person(person, observed=[(-800, 900)])
        user.drug(LISINOPRIL if person <= 12 else THIAZIDE, 0, 200)
        for day in {1: (-850, 120), 2: (90,), 13: (100,)}.get(person, ()):
            user.condition(ANGIOEDEMA, day)
    with timelines.open(tmp_path) as cdm:
        found = [
            Study(cdm).sample(prior_outcomes_before_observation=each).estimate(detailed=False)
            for each in (False, True)
        ]
    counts = [(each.counts["target_subjects"], each.counts["target_outcomes"]) for each in found]
    assert counts == [(12, 2), (11, 1)]


@pytest.fixture(scope="module")
def repeaters(tmp_path_factory):
    timelines = Timelines()
    first = timelines.person(1).drug(LISINOPRIL, 0, 10).drug(LISINOPRIL, 100, 110)
    first.condition(ANGIOEDEMA, 150)
    timelines.person(2).drug(LISINOPRIL, 0, 10).drug(THIAZIDE, 50, 60).condition(ANGIOEDEMA, 70)
    timelines.person(3).drug(LISINOPRIL, 0, 10).drug(THIAZIDE, 0, 10).condition(ANGIOEDEMA, 5)
    timelines.person(4).drug(THIAZIDE, 0, 10).drug(THIAZIDE, 300, 310).condition(ANGIOEDEMA, 250)
    with timelines.open(tmp_path_factory.mktemp("repeaters")) as cdm:
        yield Study(cdm)


REPEATS = {"first_exposure_only": False, "in_both_cohorts": "keep_all"}


@pytest.mark.parametrize(
    ("more", "days", "events"),
    [
        ({}, [100, 200, 50, 200, 200], [0, 1, 0, 1, 0]),
        ({"cut_overlaps": False}, [200] * 7, [1, 1, 1, 1, 1, 1, 0]),
    ],
)
def test_no_day_or_event_counts_twice_unless_asked(repeaters, more, days, events):
    settings = REPEATS | more | {"time_at_risk": window(1, 200), "outcome_model": "poisson"}
    found = repeaters.sample(**settings).outcomes
    assert (list(found.days), list(found.events)) == (days, events)


@pytest.mark.parametrize(
    ("settings", "blinded", "opened"),
    [
        ({"time_at_risk": window(80, 200), "in_both_cohorts": "keep_first"}, (2, 1), (1, 1)),
        (REPEATS, (3, 3), (3, 3)),
        ({"first_exposure_only": False}, (2, 1), (2, 1)),
    ],
)
def test_a_diagnosis_counts_nobody_by_an_event_after_day_0(repeaters, settings, blinded, opened):
    settings = {"cut_overlaps": False} | settings
    sample, arms = repeaters.sample(**settings), ("target_subjects", "comparator_subjects")
    unharmed = repeaters.analysis(**settings).sample(repeaters.data.events(WITH_ASTHMA))
    shown, without = (each.diagnose(detailed=True) for each in (sample, unharmed))
    assert (shown.counts, shown.tables) == (without.counts, without.tables)
    effect = sample.estimate(detailed=True)
    assert tuple(shown.counts[arm] for arm in arms) == blinded
    assert tuple(effect.counts[arm] for arm in arms) == opened
    assert effect.tables["attrition"][-1] != shown.tables["attrition"][-1]


def test_the_dead_are_not_taken_to_stay_at_risk(tmp_path):
    timelines = Timelines()
    for person in range(80):
        user = timelines.person(person).drug(LISINOPRIL if person < 40 else THIAZIDE, 0, 200)
        if person < 20:
            user.dies(10)
        elif person < 25 or person >= 75:
            user.condition(ANGIOEDEMA, 50)
        if person in (24, 25):  # after the outcome, and after the time at risk
            user.dies(60 if person == 24 else 300)
    with timelines.open(tmp_path) as cdm:
        tables = Study(cdm).sample(risk_horizons=[100]).estimate(detailed=True).tables
    (row,) = tables["risk_difference"]
    risks = ("target_risk", "comparator_risk", "death_target_risk", "death_comparator_risk")
    assert [row[each] for each in risks] == pytest.approx([5 / 40, 5 / 40, 0.5, 0])
    last = pd.DataFrame(tables["kaplan_meier"].arrays).query("arm == 'target'").iloc[-1]
    assert (last.survival, last.death_risk) == pytest.approx((35 / 40, 0.5))


def test_a_cap_on_treatment_time_is_not_a_fixed_window(study):
    assert study.compared(time_at_risk={"max_days": 365})[4] == ("T", 101, 0)
    assert study.compared(time_at_risk=window(0, 365))[4] == ("T", 366, 0)
    capped = study.analysis(time_at_risk={"max_days": 365}).settings
    assert "365 days" in describe_analysis(capped).partition("Time at risk")[2]


@pytest.mark.parametrize(
    ("model", "counted"), [("cox", (31, 1)), ("logistic", (101, 1)), ("poisson", (101, 2))]
)
def test_each_model_counts_days_and_events_its_own_way(study, model, counted):
    assert study.compared(outcome_model=model)[2][1:] == counted


@pytest.mark.parametrize(
    ("rule", "kept"),
    [("truncate", {6: ("T", 40, 0)}), ("keep_first", {6: ("T", 101, 0)}), ("remove", {})],
)
def test_people_in_both_cohorts_stay_in_at_most_the_first(study, rule, kept):
    found = study.compared(in_both_cohorts=rule)
    assert {person: found[person] for person in (5, 6) if person in found} == kept


def test_neither_washout_nor_follow_up_crosses_a_gap(study):
    assert 7 not in study.compared()
    assert 7 in study.compared(washout_days=31)
    assert study.compared()[8] == ("T", 21, 0)


def test_follow_up_ends_at_death(study):
    assert study.compared()[9] == ("T", 11, 0)


def test_a_later_exposure_does_not_stand_in_for_a_washed_out_first(study):
    assert 11 not in study.compared()
    assert 11 in study.compared(first_exposure_only=False)


def test_age_and_sex_restrict(study):
    assert set(study.compared(max_age=30)) == set(study.compared(sex="male")) == {12}


def test_nesting_takes_a_diagnosis_by_the_index_day_or_an_era_over_it(study):
    assert set(study.compared(nesting=WITH_ASTHMA)) == {12, 20}
    assert set(study.compared(nesting=ON_METFORMIN)) == {13}


def attrition(study, **settings):
    steps = study.sample(**settings).diagnose(detailed=True).tables["attrition"]
    return [step["target_subjects"] for step in steps]


def test_the_last_day_of_the_study_is_in_it(study):
    assert attrition(study, study_end="2020-01-01") == [14, 13, 13, 11, 10, 9, 9]
    assert study.compared(study_end="2020-01-01")[4] == ("T", 1, 0)


def test_steps_that_reach_nobody_are_still_listed(study):
    assert attrition(study, study_end="2000-01-01") == [14, 13, 13, 11, 0, 0, 0]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"sex": "male"}, "Nobody is left in the comparator"),
        ({"min_age": 140}, "Nobody is left in the target or the comparator"),
        ({"adjustment": {"method": "match"}}, "at least 10 people in each arm"),
        ({"adjustment": {"method": "weight"}}, "at least 10 people in each arm"),
        ({"trimming": {"method": "asymmetric"}}, "at least 10 people in each arm"),
    ],
)
def test_arms_that_are_too_small_give_a_reason_and_pass_nothing(study, settings, reason):
    assert reason in study.sample(**settings).diagnose(detailed=True).not_estimable
    shared = study.analysis(**settings).diagnose(detailed=True).diagnostics
    assert {each.status for each in shared} == {Check.NOT_EVALUATED}


@pytest.mark.parametrize("model", ["cox", "poisson", "logistic"])
@pytest.mark.parametrize("covariates", [False, True])
def test_an_arm_of_one_person_gives_a_bound(study, model, covariates):
    sample = study.sample(outcome_model=model, outcome_covariates=covariates)
    effect = sample.estimate(detailed=True)
    assert effect.estimate.log_lb < effect.estimate.log_ub < 10
    assert all(math.isnan(row["difference"]) for row in effect.tables["risk_difference"])


def test_a_covariate_that_goes_with_the_treatment_is_named_and_can_be_excluded(tmp_path):
    timelines = Timelines()
    for person in range(20):
        timelines.person(person).drug(LISINOPRIL, 0, 99).procedure(BIOPSY, 0)
        timelines.person(100 + person).drug(THIAZIDE, 0, 99)
    with timelines.open(tmp_path) as cdm:
        study, groups = Study(cdm), {"include": ["drugs", "procedures"]}
        assert "Biopsy" in study.analysis(covariates=groups).no_propensity
        without = study.analysis(covariates=groups | {"exclude": [BIOPSY]})
        assert without.score == pytest.approx([0.5] * 40)


def test_time_at_risk_can_end_with_observation(study):
    found = study.compared(time_at_risk={"end": "observation_end - 10"})
    assert (found[4], found[8]) == (("T", 891, 0), ("T", 11, 0))
    for design, window in (("cohort_method", "start"), ("sccs", "end")):
        with pytest.raises(ValidationError, match="observation_end"):
            DESIGNS[design].settings(design=design, time_at_risk={window: "observation_end"})


def test_the_second_pass_sees_only_what_the_first_left(study, repeaters):
    # Person 11's first entry has too little observation before it, and the second has enough.
    assert 11 not in study.compared()
    later = {"first_exposure_only": False, "second_pass": {"first_exposure_only": True}}
    assert study.compared(**later)[11] == ("T", 101, 0)
    earliest = repeaters.analysis(**REPEATS, second_pass={"in_both_cohorts": "earliest"})
    people = earliest.population
    assert people.person.size == 8
    kept = repeaters.data.person_ids[people.person[people.studied]].tolist()
    assert (kept, people.treated[people.studied].tolist()) == ([1, 2, 4], [True, True, False])


def test_an_entry_that_the_second_pass_drops_cuts_no_time_at_risk(repeaters):
    rules = {"second_pass": {"in_both_cohorts": "earliest"}, "time_at_risk": window(0, 99)}
    assert repeaters.compared(**REPEATS, **rules)[2] == ("T", 71, 1)


@pytest.mark.parametrize("model", ["cox", "poisson"])
def test_people_with_no_day_at_risk_can_be_kept_and_change_no_rate(study, model):
    def effect(least):
        settings = {"time_at_risk": window(25, 60, min_days=least), "outcome_model": model}
        return study.sample(remove_prior_outcomes=False, **settings).estimate(detailed=True)

    with_all, without = effect(0), effect(1)
    assert with_all.counts["target_subjects"] == without.counts["target_subjects"] + 2
    assert with_all.counts["target_days"] == without.counts["target_days"]
    assert with_all.estimate.log_lb == pytest.approx(without.estimate.log_lb)
