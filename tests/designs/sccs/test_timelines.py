import math

import numpy as np
import pytest
from pydantic import ValidationError

from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.cdm.covariates.extract import drug_eras, drugs_left_out
from ohdsi_lite.core import Check, Cohort
from ohdsi_lite.designs.sccs import SccsSettings
from testbed import timelines as t
from tests.designs.sccs.series import checks, events, from_cdm, from_spans, prepare

pytestmark = pytest.mark.slow

FROM_DAY_0 = {"start": "cohort_start"}


def effect(data, outcome, **settings):
    return prepare(data, **settings).sample(outcome).estimate(detailed=True)


@pytest.mark.parametrize("zero", [18_000, -1826, -50])
def test_ratio_worked_on_paper_holds_before_and_after_1970(zero):
    data = from_spans([(0, zero + 1, zero + 100)], [(0, zero + 10, zero + 20)])
    found = effect(data, events(*[(0, zero + day) for day in (10, 20, 21, 100)]))
    assert math.exp(found.estimate.log_rr) == pytest.approx(3)
    assert found.counts == {
        "target_subjects": 1,
        "comparator_subjects": 1,
        "target_outcomes": 1,
        "target_informative": 1,
        "comparator_informative": 3,
        "target_days": 10,
        "comparator_outcomes": 3,
        "comparator_days": 90,
    }


@pytest.mark.parametrize(
    ("eras", "window", "days"),
    [
        ([(0, 11, 20), (0, 16, 25)], FROM_DAY_0, 15),
        ([(0, 11, 20), (0, 21, 25)], {}, 14),
        ([(0, 11, 40), (0, 15, 16), (0, 20, 21)], {}, 29),
        ([(0, 11, 20), (0, 30, 35)], {"end": "cohort_end + 30"}, 18 + 35),
        ([(0, 95, 120)], {}, 5),
    ],
    ids=["overlapping", "touching", "enclosed", "stopped by the next era", "past observation"],
)
def test_days_at_risk(eras, window, days):
    found = effect(from_spans([(0, 1, 100)], eras), events((0, 2)), time_at_risk=window)
    assert found.counts["target_days"] == days


def test_each_window_has_its_own_days_events_and_ratio():
    found = effect(
        from_spans([(0, 1, 300)], [(0, 100, 110)]),
        events(*[(0, day) for day in (5, 40, 69, 70, 100, 101, 111, 130, 271)]),
        further_windows={"after": {"start": "cohort_end + 1", "end": "cohort_end + 20"}},
        pre_exposure_days=[30, 60],
        end_of_observation_days=30,
    )
    windows = found.tables["sccs_window"]
    expected = [(10, 1), (20, 2), (30, 2), (30, 1), (30, 1)]
    assert [(w["days"], w["events"]) for w in windows] == expected
    ratios = [count / days / (2 / 180) for days, count in expected]
    assert [w["rr"] for w in windows] == pytest.approx(ratios, rel=1e-5)


def test_first_event_in_the_washout_removes_the_case_but_an_exposure_there_still_counts():
    data = from_spans([(0, 0, 199), (1, 0, 199)], [(0, 90, 120), (1, 90, 120)])
    outcome = events((0, 99), (0, 150), (1, 100), (1, 160))
    counts = effect(data, outcome, washout_days=100, first_outcome_only=True).counts
    assert list(counts.values()) == [1, 1, 1, 1, 21, 0, 0, 79]


def test_cases_who_are_never_or_always_at_risk_are_not_informative():
    data = from_spans([(person, 1, 100) for person in range(3)], [(0, 10, 20), (1, 0, 100)])
    counts = effect(data, events((0, 15), (0, 50), (1, 50), (2, 50), (2, 60))).counts
    assert (counts["target_outcomes"], counts["comparator_outcomes"]) == (2, 3)
    assert (counts["target_informative"], counts["comparator_informative"]) == (1, 1)


def test_periods_of_one_person_are_not_compared_with_each_other():
    data = from_spans([(0, 1, 100), (0, 201, 300)], [(0, 10, 20)])
    found = effect(data, events((0, 15), (0, 50), (0, 210), (0, 220), (0, 230)))
    assert math.exp(found.estimate.log_rr) == pytest.approx(9)


@pytest.mark.parametrize(
    ("settings", "days"),
    [
        ({"nested": True}, 201),
        ({"min_age": 1}, 1000 - 366),
        ({"max_age": 1}, 731),
        ({"study_start": "1970-02-01", "study_end": "1971-12-31"}, 730 - 31),
    ],
)
def test_restrictions_cut_the_time_studied(settings, days):
    data = from_spans([(0, 0, 999)], [(0, 450, 460)], nesting=[(0, 400, 600)], birth_day=0)
    sample = prepare(data, **settings).sample(events((0, 500)))
    assert sample.estimate(detailed=False).counts["comparator_days"] == days - 10
    steps = sample.estimate(detailed=True).tables["sccs_attrition"]
    assert [step["days"] for step in steps] == [1000, days, days]


EVERYTHING = {
    "splines": ["age", "season", "calendar_time"],
    "pre_exposure_days": [30],
    "end_of_observation_days": 30,
    "event_dependent_observation": True,
}


@pytest.mark.parametrize("settings", [{}, EVERYTHING])
@pytest.mark.parametrize(
    ("eras", "outcome", "more", "words"),
    [
        ([(0, 10, 20)], [], {}, "no event"),
        ([(0, 10, 20)], [(0, 50)], {"sex": "male"}, "no event"),
        ([], [(0, 50)], {}, "No case has both"),
        ([(0, 0, 100)], [(0, 50)], {}, "No case has both"),
    ],
    ids=["no events", "nobody", "never exposed", "always exposed"],
)
def test_nothing_to_compare_is_a_reason(settings, eras, outcome, more, words):
    prepared = prepare(from_spans([(0, 1, 100)], eras), **settings, **more)
    diagnosis = prepared.sample(events(*outcome)).diagnose(detailed=True)
    assert words in diagnosis.not_estimable
    assert diagnosis.diagnostics[-1].status is Check.FAIL


def test_no_exposed_event_gives_one_bound():
    found = effect(from_spans([(0, 1, 100)], [(0, 10, 20)]), events((0, 50), (0, 60))).estimate
    assert math.isnan(found.log_rr)
    assert found.log_lb == -math.inf
    assert math.exp(found.log_ub) == pytest.approx(9 * math.expm1(1.920729 / 2), rel=1e-4)


def test_window_that_repeats_another_has_no_estimate():
    data = from_spans([(0, 1, 100)], [(0, 10, 20)])
    found = effect(data, events((0, 15), (0, 60)), further_windows={"same": {}})
    assert "apart from other terms" in found.estimate.reason


def test_an_end_that_many_share_is_by_plan_and_not_censoring():
    fixed = [(person, person, person + 365) for person in range(40)]
    data = from_spans([*fixed, (40, 0, 200), (41, 0, 900)], [(0, 10, 20)])
    sample = prepare(data).sample(events((0, 15), (1, 300), (40, 100)))
    table = sample.estimate(detailed=True).tables["sccs_time_to_end"]
    assert (table.censored.sum(), table.uncensored.sum()) == (1, 2)


def test_overlapping_entries_of_the_nesting_cohort_count_each_day_once():
    nesting = [(0, 400, 600), (0, 420, 430), (0, 550, 700)]
    data = from_spans([(0, 0, 999)], [(0, 450, 460)], nesting=nesting)
    counts = effect(data, events((0, 455), (0, 650)), nested=True).counts
    assert (counts["target_days"], counts["comparator_days"]) == (10, 291)
    assert (counts["target_informative"], counts["comparator_informative"]) == (1, 1)


def test_histograms_tell_early_ends_from_the_end_of_the_data():
    data = from_spans([(0, 0, 50), (1, 0, 100), (2, 0, 100)], [(0, 10, 20)])
    sample = prepare(data).sample(events((0, 21), (0, 45), (1, 70), (2, 5)))
    table = sample.estimate(detailed=True).tables["sccs_time_to_end"]
    assert table.first_day.tolist() == [0, 30, 60, 90]
    assert table.censored.tolist() == [1, 0, 0, 0]
    assert table.uncensored.tolist() == [0, 1, 0, 1]


def test_rarity_is_checked_only_where_events_cannot_recur():
    data = from_spans([(person, 0, 100) for person in range(5)], [(0, 10, 20)])
    once, twice = events((0, 30)), events((0, 30), (0, 40))
    assert "rare_outcome" not in checks(prepare(data).sample(twice))
    for sample in (
        prepare(data).sample(once),
        prepare(data, first_outcome_only=True).sample(twice),
    ):
        rarity = checks(sample)["rare_outcome"]
        assert (rarity.value, rarity.status) == (0.2, Check.FAIL)


def test_positive_controls_get_the_analysis_own_windows():
    eras = [(0, 5, 8), (0, 10, 30), (0, 25, 40), (0, 90, 120)]
    prepared = prepare(from_spans([(0, 0, 100)], eras), washout_days=20, first_outcome_only=True)
    windows = prepared.time_at_risk(events((0, 50)))
    assert np.maximum(windows.end_day - windows.start_day + 1, 0).tolist() == [0, 21, 0, 10]
    assert windows.included.tolist() == [False, True, False, False]


def test_open_ended_observation_makes_no_months_beyond_the_data(tmp_path):
    cdm = t.Timelines()
    person = cdm.person(1, observed=[("1965-01-01", "9999-12-31")])
    person.drug(t.LISINOPRIL, "1966-01-01", "1966-03-01").condition(t.ANGIOEDEMA, "1966-12-15")
    definitions = {
        1: CohortDefinition(drugs=[t.LISINOPRIL]),
        3: CohortDefinition(conditions=[t.ANGIOEDEMA]),
    }
    with cdm.open(tmp_path) as opened:
        data = from_cdm(opened, definitions)
    sample = prepare(data, **EVERYTHING).sample(data.events(Cohort(3, "", "")))
    months = sample.estimate(detailed=True).tables["sccs_time_trend"]
    assert (months.year.min(), months.year.max(), len(months)) == (1965, 1966, 24)


def test_other_drugs_are_ingredients_without_the_target(tmp_path):
    cdm = t.Timelines()
    cdm.person(1).drug(t.LISINOPRIL_WITH_THIAZIDE, 0, 9).drug(t.THIAZIDE_TABLET, 20, 29)
    with cdm.open(tmp_path) as opened:
        eras = drug_eras(opened, [1])
        left_out = drugs_left_out(opened, CohortDefinition(drugs=[t.LISINOPRIL]), [t.METFORMIN])
    assert t.METFORMIN in left_out
    others = eras[~eras.concept_id.isin(left_out)]
    assert others.to_numpy().tolist() == [[1, t.THIAZIDE, t.day(0), t.day(29)]]


@pytest.mark.parametrize(
    "wrong", [{"splines": ["year"]}, {"pre_exposure_days": [-30]}, {"max_time_trend_ratio": 0.9}]
)
def test_wrong_settings_are_refused(wrong):
    with pytest.raises(ValidationError):
        SccsSettings.model_validate({"design": "sccs"} | wrong)
