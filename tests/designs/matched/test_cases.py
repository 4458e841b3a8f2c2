"""Case-control and case-crossover, against timelines and against statsmodels."""

from collections import defaultdict

import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from statsmodels.discrete.conditional_models import ConditionalLogit

from testbed.case_worlds import EXPOSURE_TREND, World, prepare
from tests.designs.matched.tiny import MALE, counts, data_of, events, person


def pairs(rows):
    return list(zip(rows.person.tolist(), rows.day.tolist(), strict=True))


def matched(people, outcome, design="case_control", **settings):
    return prepare(data_of(*people), design, **settings).sample(events(*outcome)).matched


def test_who_may_be_a_control():
    people = [
        person(),
        person(born=-10_731),
        person(observed=[(635, 1000)]),
        person(),  # becomes a case the next day
        person(born=-10_732),
        person(sex=MALE),
        person(observed=[(636, 2000)]),
        person(observed=[(0, 999), (1001, 2000)]),
        person(),  # had the outcome in the washout
        person(),  # has it on the same day
    ]
    outcome = [(0, 1000), (3, 1001), (8, 5), (9, 1000)]

    def controls(**settings):
        found = matched(people, outcome, **settings)
        return sorted(found.controls.person[found.case_of == 0])

    assert controls() == [1, 2, 3]
    assert controls(first_outcome_only=False) == [1, 2, 3, 8]
    assert controls(match_on_sex=False, age_caliper_years=150) == [1, 2, 3, 4, 5]


def test_cases_and_controls_are_in_the_indication_on_the_day():
    people = [person(diagnosed=day) for day in (1000, 1000, 1001, None, 1001)]
    found = matched(people, [(0, 1000), (4, 1000)], nested=True)
    assert (pairs(found.cases), pairs(found.controls)) == ([(0, 1000)], [(1, 1000)])


def test_attrition_shows_cases_lost_to_the_washout_and_to_matching():
    people = [person(), person(), person(sex=MALE), person()]
    steps = matched(people, [(0, 365), (0, 900), (1, 364), (1, 900), (2, 900)]).attrition(
        with_controls=True
    )
    assert [step["target_entries"] for step in steps] == [5, 3, 2, 1]
    assert steps[-1]["comparator_entries"] == 1


def test_exposure_covers_both_ends_of_the_time_at_risk_but_not_a_later_period():
    people = [*[person((500, 600))] * 4, person((500, 600), observed=[(0, 600), (602, 900)])]
    window = {"start": "cohort_start + 1", "end": "cohort_end + 30"}
    study = prepare(data_of(*people, person()), "case_control", time_at_risk=window, washout_days=0)
    sample = study.sample(events((0, 500), (1, 501), (2, 630), (3, 631), (4, 610)))
    assert study.exposed(sample.matched.cases).tolist() == [False, True, True, False, False]


def test_with_first_exposures_only_a_second_era_does_not_pass_for_unexposed_time():
    restarts = person((400, 500), (900, 1000))
    people = [restarts, restarts, restarts, person()]
    found = matched(people, [(0, 899), (1, 900)], first_exposure_only=True)
    assert pairs(found.cases) == [(0, 899)]
    assert pairs(matched(people, [(3, 900)], first_exposure_only=True).controls) == []


def test_a_crossover_counts_cases_exposed_on_just_one_day():
    study = prepare(data_of(*[person((500, 600))] * 6), "case_crossover")
    found = counts(study, *enumerate([499, 500, 529, 530, 630, 631]))
    assert (found["target_outcomes"], found["comparator_outcomes"]) == (2, 1)
    assert (found["target_informative"], found["comparator_informative"]) == (2, 1)


def test_only_cases_whose_set_differs_in_exposure_are_informative():
    user, other = [(500, 600)], []
    sets = [(user, user), (user, other), (user, other), (other, user), (other, other)]
    people = [person(*eras, born=-2000 * n) for n, pair in enumerate(sets) for eras in pair]
    found = counts(prepare(data_of(*people), "case_control"), *[(2 * n, 550) for n in range(5)])
    assert (found["target_outcomes"], found["comparator_outcomes"]) == (3, 2)
    assert (found["target_informative"], found["comparator_informative"]) == (2, 1)


def test_a_control_day_before_observation_drops_the_case():
    settings = {"washout_days": 0, "control_days_before": 180}
    found = matched([person()] * 2, [(0, 179), (1, 180)], "case_crossover", **settings)
    assert pairs(found.cases) == [(1, 180)]


def test_only_a_time_control_drops_cases_without_controls():
    people, outcome = [person(), person(sex=MALE)], [(0, 900)]
    assert pairs(matched(people, outcome, "case_crossover").cases) == [(0, 900)]
    assert pairs(matched(people, outcome, "case_crossover", time_control=True).cases) == []


class Rebuilt:
    """A simulated study, with its cases and exposures worked out by plain loops."""

    def __init__(self):
        self.world = world = World(EXPOSURE_TREND, np.random.default_rng(1), people=3000)
        self.outcome, self.data = world.outcome(rr=2), world.data(world.end)
        self.eras, self.first = defaultdict(list), {}
        for who, start, end in world.eras.itertuples(index=False):
            self.eras[who].append((start, end))
        for who, day in pairs(self.outcome):
            self.first[who] = min(day, self.first.get(who, day))
        self.cases = [(who, day) for who, day in self.first.items() if self.studied(who, day)]

    def studied(self, who, day):
        return self.world.start[who] + 365 <= day <= self.world.end[who]

    def exposed(self, who, day):
        return any(start <= day <= end for start, end in self.eras[who])

    def sets(self, sample, size):
        """The cases that have a match, each with the controls drawn, which must be eligible."""
        found, world, sets = sample.matched, self.world, {}
        drawn = defaultdict(list)
        for case, control in zip(found.case_of, found.controls.person, strict=True):
            drawn[found.cases.person[case]].append(control)
        for case, day in self.cases:
            alike = (abs(world.birth - world.birth[case]) <= 731) & (world.male == world.male[case])
            eligible = {
                who
                for who in np.flatnonzero(alike)
                if self.studied(who, day) and self.first.get(who, np.inf) > day
            }
            assert set(drawn[case]) <= eligible
            assert len(set(drawn[case])) == len(drawn[case]) == min(size, len(eligible))
            if eligible:
                sets[case, day] = drawn[case]
        return sets


@pytest.fixture(scope="module")
def rebuilt():
    return Rebuilt()


def assert_same_fit(sample, rows):
    """Rows are a set, whether the row is its event, and terms, of which the first is reported."""
    rows = np.array(rows, float)
    model = ConditionalLogit(rows[:, 1], rows[:, 2:], groups=rows[:, 0])
    fit, ours = model.fit(method="newton"), sample.estimate(detailed=False).estimate
    assert ours.log_rr == pytest.approx(fit.params[0], abs=1e-6)
    for bound in (ours.log_lb, ours.log_ub):
        if fit.params.size == 1:
            best = model.loglike(np.array([bound]))
        else:
            best = -minimize_scalar(
                lambda x, b=bound: -model.loglike(np.array([b, x])), tol=1e-5
            ).fun
        assert fit.llf - best == pytest.approx(1.920729, abs=1e-5)


@pytest.mark.parametrize("size", [2, 10])
def test_case_control_is_conditional_logistic_regression(rebuilt, size):
    sample = prepare(rebuilt.data, "case_control", controls_per_case=size).sample(rebuilt.outcome)
    rows = [
        (case, who == case, rebuilt.exposed(who, day))
        for (case, day), controls in rebuilt.sets(sample, size).items()
        for who in (case, *controls)
    ]
    assert_same_fit(sample, rows)


def test_case_crossover_is_conditional_logistic_regression(rebuilt):
    study = prepare(rebuilt.data, "case_crossover", control_days_before=180)
    rows = [
        (case, back == 0, rebuilt.exposed(case, day - back))
        for case, day in rebuilt.cases
        for back in (0, 180)
    ]
    assert_same_fit(study.sample(rebuilt.outcome), rows)


def test_case_time_control_is_the_interaction_of_exposure_with_being_a_case(rebuilt):
    settings = {"control_days_before": 180, "time_control": True, "controls_per_case": 1}
    sample = prepare(rebuilt.data, "case_crossover", **settings).sample(rebuilt.outcome)
    rows = [
        (case * 10_000 + who, back == 0, exposed and who == case, exposed)
        for (case, day), controls in rebuilt.sets(sample, 1).items()
        for who in (case, *controls)
        for back in (0, 180)
        for exposed in [rebuilt.exposed(who, day - back)]
    ]
    assert_same_fit(sample, rows)


def test_a_record_within_another_does_not_end_the_exposure():
    study = prepare(data_of(*[person((500, 700), (510, 520))] * 4, person()), "case_control")
    sample = study.sample(events(*enumerate([515, 521, 700, 701])))
    assert study.exposed(sample.matched.cases).tolist() == [True, True, True, False]


@pytest.mark.parametrize("observed", [[(10, 2000)], [(0, 100), (110, 2000)]])
def test_an_era_from_before_the_observation_period_is_exposure(observed):
    window = {"start": "cohort_start", "end": "cohort_end + 30"}
    data = data_of(*[person((5, 900), observed=observed)] * 3, person())
    study = prepare(data, "case_control", time_at_risk=window)
    sample = study.sample(events(*enumerate([800, 930, 931])))
    assert study.exposed(sample.matched.cases).tolist() == [True, True, False]
