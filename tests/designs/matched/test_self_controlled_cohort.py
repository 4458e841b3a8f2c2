import numpy as np
import pandas as pd
import pytest
from pydantic import ValidationError

import ohdsi_lite
from ohdsi_lite.stats.ratios import Rate, among_the_event_free
from testbed.case_worlds import A_YEAR, SICK_LEAVE, World, prepare
from tests.designs.matched.tiny import counts, data_of, events, person

DESIGN = "self_controlled_cohort"
EVERY = {"first_exposure_only": False, "first_outcome_only": False}
ANALYSES = """
[analyses."package default windows"]
design = "self_controlled_cohort"

[analyses."30 days each side"]
design = "self_controlled_cohort"
time_at_risk = { end = "cohort_start + 30" }
fully_observed = true
"""


def windows(*people, **settings):
    study = prepare(data_of(*people), DESIGN, **settings)
    sides = (study.unexposed, study.exposed)
    return [list(zip(side.start.tolist(), side.end.tolist(), strict=True)) for side in sides]


def test_the_workload_gives_what_hades_gives(shared, small_workload, tmp_path):
    workload = shared / "workload"
    text = (workload / "study.toml").read_text().split("[analyses")[0].replace("1.5, 2, 4", "")
    (tmp_path / "study.toml").write_text("blind = false\n" + text + ANALYSES)
    (tmp_path / "negative_controls.csv").write_text(
        (workload / "negative_controls.csv").read_text()
    )
    ohdsi_lite.run_study(tmp_path / "study.toml", cdm=small_workload, out=tmp_path / "out")
    ours = ohdsi_lite.read_results(tmp_path / "out")
    of_interest = ours.outcome.map({"angioedema": 432791, "myocardial_infarction": 4329847})
    both = ours.assign(outcomeId=ours.outcome_concept_id.fillna(of_interest)).merge(
        pd.read_csv(workload / "hades/small/scc_estimates.csv").rename(
            columns={"variant": "analysis", "p": "hades_p"}
        )
    )
    assert len(both) == 156
    assert both.target_subjects.tolist() == both.numPersons.tolist()
    for side, theirs in (("target", "Exposed"), ("comparator", "Unexposed")):
        assert both[f"{side}_outcomes"].tolist() == both[f"numOutcomes{theirs}"].tolist()
        assert (
            both[f"{side}_days"].tolist() == (both[f"timeAtRisk{theirs}"] * 365.25).round().tolist()
        )
    finite = np.isfinite(both.logRr)
    assert both.log_rr.notna().tolist() == finite.tolist()
    np.testing.assert_allclose(
        both.loc[finite, ["log_rr", "se_log_rr", "ci_95_lb", "ci_95_ub", "p"]].astype(float),
        both.loc[finite, ["logRr", "seLogRr", "irrLb95", "irrUb95", "hades_p"]],
        atol=1e-6,
        rtol=0,
    )


@pytest.mark.parametrize(
    ("settings", "unexposed", "exposed"),
    [
        ({}, (870, 999), (1001, 1130)),
        (
            {"time_at_risk": {"start": "cohort_start", "end": "cohort_end"}},
            (899, 999),
            (1000, 1100),
        ),
        ({"time_at_risk": {"end": "cohort_start + 30"}}, (970, 999), (1001, 1030)),
        ({"unexposed_time": {"days": 30, "gap_days": 60}}, (910, 939), (1001, 1130)),
        ({"unexposed_time": {"days": 1, "plus_exposure_length": True}}, (899, 999), (1001, 1130)),
        ({"study_start": "1972-09-01", "study_end": "1972-10-01"}, (974, 999), (1001, 1004)),
    ],
)
def test_the_windows_of_one_era(settings, unexposed, exposed):
    assert windows(person((1000, 1100)), **settings) == [[unexposed], [exposed]]


def test_windows_keep_to_the_observation_period_of_their_era():
    user = person((1000, 1400), observed=[(0, 590), (600, 1410), (1420, 2000)])
    assert windows(user) == [[(600, 999)], [(1001, 1410)]]
    assert windows(user, fully_observed=True) == [[], []]


def test_later_eras_count_when_asked_for_and_no_day_counts_twice():
    user = person((500, 600), (620, 700), (800, 900))
    assert windows(user) == [[(370, 499)], [(501, 630)]]
    assert windows(user, **EVERY) == [
        [(370, 499), (731, 799)],
        [(501, 620), (621, 730), (801, 930)],
    ]


def test_an_era_in_the_washout_is_still_the_first_and_is_not_unexposed_time():
    user = person((300, 400), (500, 700))
    assert windows(user) == [[], []]
    assert windows(user, **EVERY) == [[(431, 499)], [(501, 730)]]


def test_attrition_lists_each_restriction_at_its_boundary():
    data = data_of(
        person((365, 400), (900, 950), observed=[(0, 1000)], diagnosed=365),
        person((364, 400), diagnosed=0),
        person((400, 410), diagnosed=401),
        person((400, 410), observed=[(0, 582)], diagnosed=0),
        person((400, 583), observed=[(0, 583)], diagnosed=0),
    )
    study = prepare(data, DESIGN, nested=True, min_follow_up_days=183, fully_observed=True)
    steps = study.sample(events()).diagnose(detailed=True).tables["attrition"]
    assert [(step["description"], step["target_entries"]) for step in steps] == [
        ("In the cohort", 6),
        ("First exposure only", 5),
        ("Observed for 365 days before, in indication", 3),
        ("Observed for 183 days after", 2),
        ("Both windows fully observed", 1),
    ]


def test_the_first_outcome_is_the_first_ever_and_day_zero_is_in_neither_window():
    data = data_of(*[person((1000, 1100))] * 3)
    pairs = [(0, 10), (0, 1050), (1, 999), (1, 1001), (2, 1000)]
    first, every = (counts(prepare(data, DESIGN, **chosen), *pairs) for chosen in ({}, EVERY))
    assert (first["target_outcomes"], first["comparator_outcomes"]) == (0, 1)
    assert (every["target_outcomes"], every["comparator_outcomes"]) == (2, 1)
    assert first["target_days"] == every["target_days"] == 3 * 130


def test_one_event_of_a_non_user_who_matches_many_eras_is_not_a_trend():
    study = prepare(data_of(*[person((1000, 1100))] * 10, person()), DESIGN)
    trend = study.checks.time_trend(events((10, 1050)))
    assert (trend.value, trend.status) == (np.inf, "inconclusive")


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"time_at_risk": {"start": "cohort_start - 1"}}, "before exposure"),
        ({"unexposed_time": {"plus_exposure_length": True}}, "give days too"),
    ],
)
def test_windows_that_make_no_sense_are_refused(settings, advice):
    with pytest.raises(ValidationError, match=advice):
        prepare(data_of(person()), DESIGN, **settings)


def test_where_the_sick_leave_early_rates_are_compared_within_people():
    world = World(SICK_LEAVE, np.random.default_rng(0), people=60_000)
    study = prepare(world.data(world.end), DESIGN, **EVERY, **A_YEAR)
    pooled, ours = [], []
    for _ in range(12):
        found = study.sample(world.outcome(rr=1, scale=3)).estimate(detailed=False)
        target, comparator = (
            found.counts[f"{arm}_outcomes"] / found.counts[f"{arm}_days"]
            for arm in ("target", "comparator")
        )
        pooled.append(np.log(target / comparator))
        ours.append(found.estimate.log_rr)
    # Each mean has a standard error of 0.014.
    assert np.mean(pooled) < -0.04
    assert abs(np.mean(ours)) < 0.04


@pytest.mark.parametrize("window", [{}, {"start": "cohort_end + 1", "end": "cohort_end + 90"}])
def test_with_an_event_every_day_overlapping_eras_count_each_day_once(window):
    rng = np.random.default_rng(0)
    for _ in range(10):
        starts = np.sort(rng.integers(400, 1500, 8))
        user = person(*zip(starts, starts + rng.integers(0, 200, 8), strict=True))
        study = prepare(data_of(user), DESIGN, time_at_risk=window, **EVERY)
        found = counts(study, *[(0, day) for day in range(2001)])
        assert found["target_outcomes"] == found["target_days"] > 0
        assert found["comparator_outcomes"] == found["comparator_days"] > 0
        days = np.arange(2001)
        assert not (
            study.exposed.covers(0 * days, days) & study.unexposed.covers(0 * days, days)
        ).any()


def test_days_of_a_record_that_encloses_another_are_never_unexposed():
    data = data_of(person((500, 700), (510, 520), (750, 849)))
    window = {"start": "cohort_start", "end": "cohort_end"}
    study = prepare(data, "self_controlled_cohort", first_exposure_only=False, time_at_risk=window)
    # At risk on days 500 to 700 and 750 to 849; unexposed on 299 to 499 and 701 to 749.
    assert counts(study, (0, 680)) == {
        "target_outcomes": 1,
        "target_informative": 1,
        "comparator_informative": 0,
        "target_days": 201 + 100,
        "comparator_outcomes": 0,
        "comparator_days": 201 + 49,
    }


def test_time_after_a_first_event_is_left_out_only_where_it_would_bias_the_ratio():
    rates = Rate(90, 10_000), Rate(100, 10_000)
    assert among_the_event_free(rates, (1000, 0)) == (Rate(90, 9_000), rates[1])
    assert among_the_event_free(rates, (1000, 900)) == rates
    few = Rate(4, 10_000), Rate(5, 10_000)
    assert among_the_event_free(few, (1000, 0)) == few
