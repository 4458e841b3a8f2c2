"""The historical comparator and the risk interval, on paper and against a second library."""

import math
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from pydantic import ValidationError
from scipy.stats import binom

from ohdsi_lite.core import Estimate
from ohdsi_lite.designs import DESIGNS
from ohdsi_lite.designs.common.checks import exact_ends
from ohdsi_lite.stats.events import Events
from ohdsi_lite.stats.ratios import Informative
from testbed.case_worlds import COMMON, SOUND, World, prepare
from tests.designs.matched.tiny import MALE, counts, data_of, events, person

HISTORICAL, INTERVAL = "historical_comparator", "self_controlled_risk_interval"
BEFORE = {"start": "cohort_start - 43", "end": "cohort_start - 15"}
# Days 730 to 1095 are 1972, and day 1200 is in 1973.
DOSE = (1200, 1200)


def sides(found, name):
    return found[f"target_{name}"], found[f"comparator_{name}"]


def test_the_history_is_the_year_before_in_people_of_that_age_and_sex_not_yet_exposed():
    others = [person(), person(sex=MALE), person(born=-20_000), person((740, 740), born=-10_001)]
    study = prepare(data_of(person(DOSE), *others), HISTORICAL, study_start="1973-01-01")
    outcome = [(0, 1210), (1, 739), (2, 800), (3, 800), (4, 800)]
    found = counts(study, *outcome)
    # The user is 30 from day 958, and so are two others: one has had the event, one the target.
    assert sides(found, "days") == (10, 1095 - 958 + 1)
    assert sides(found, "outcomes") == (1, 0)


def test_a_user_without_a_history_is_left_out():
    people = [person(DOSE), person((400, 400))]
    study = prepare(data_of(*people), HISTORICAL)
    assert [step["target_subjects"] for step in study.studied.attrition] == [2, 2, 1]
    late = prepare(
        data_of(*people), HISTORICAL, history={"start": "1971-01-01", "end": "1974-01-01"}
    )
    assert late.sample(events()).diagnose(detailed=True).not_estimable


@pytest.mark.parametrize("first_only", [True, False])
def test_the_estimate_is_poisson_regression_on_days_counted_one_by_one(first_only):
    world = World(COMMON, np.random.default_rng(3), people=250)
    outcome, eras = world.outcome(rr=2), world.eras
    happened = set(zip(outcome.person.tolist(), outcome.day.tolist(), strict=True))
    days, cases = Counter(), Counter()
    for who, (start, end) in enumerate(zip(world.start, world.end, strict=True)):
        own = eras[eras.subject_id == who].to_numpy().tolist()
        at_risk = {d for _, s, e in own if s > 1095 for d in range(s + 1, e + 1)}
        began, birth = own[0][1] if own else math.inf, int(world.birth[who])
        for day in range(start, end + 1):
            if day in at_risk or (start + 365 <= day <= 1095 and day < began):
                cell = f"{world.male[who]} {(day - birth) // (20 * 365.25)}", int(day in at_risk)
                days[cell] += 1
                cases[cell] += (who, day) in happened
            if first_only and (who, day) in happened:
                break
    rows = pd.DataFrame([(*k, days[k], cases[k]) for k in days], columns=["s", "x", "t", "y"])
    rows = rows[rows.groupby("s").y.transform("sum").gt(0) & rows.duplicated("s", keep=False)]
    fit = smf.poisson("y ~ x + s", rows, exposure=rows.t).fit(disp=0)

    settings = {"history": {"start": "1970-01-01", "end": "1972-12-31"}, "age_band_years": 20}
    settings |= {"time_at_risk": {"end": "cohort_end"}, "first_outcome_only": first_only}
    study = prepare(world.data(world.end), HISTORICAL, **settings)
    effect = study.sample(outcome).estimate(detailed=True)
    assert effect.estimate.log_rr == pytest.approx(fit.params.x, abs=1e-6)
    assert effect.estimate.se_log_rr == pytest.approx(fit.bse.x, rel=0.1)
    wide = rows.pivot(index="s", columns="x")
    expected = sum(row["expected"] for row in effect.tables["expected_events"])
    assert expected == pytest.approx((wide.y[0] / wide.t[0] * wide.t[1]).sum())


@pytest.mark.parametrize("observed", [0, 3])
def test_with_no_events_on_one_side_there_is_the_exact_bound(observed):
    data = data_of(*[person(DOSE, born=-9000)] * 5)
    outcome = [(n, 1210 if observed else 800) for n in range(3)]
    study = prepare(data, HISTORICAL, first_outcome_only=False)
    lower, upper = np.exp(
        exact_ends(study.sample(events(*outcome)).estimate(detailed=True).estimate)
    )
    odds = (lower if observed else upper) * 28 / 366
    assert binom.pmf(observed, 3, odds / (1 + odds)) == pytest.approx(0.025, rel=1e-3)


@pytest.mark.parametrize(("exposed", "chance"), [(2, 0.001), (2, 0.9), (4997, 0.5)])
def test_a_thin_side_has_the_mid_p_interval_however_large_the_other(exposed, chance):
    peak = math.log(exposed / (5000 - exposed) * (1 - chance) / chance)
    some = Informative(np.full(5000, chance))
    found = some.widened_for_a_thin_side(Estimate(peak, peak, peak), exposed)
    odds = np.exp([found.log_lb, found.log_ub]) * chance / (1 - chance)
    count = binom(5000, odds / (1 + odds))
    assert count.sf(exposed) + count.pmf(exposed) / 2 == pytest.approx([0.025, 0.975])


@pytest.mark.parametrize(
    ("who", "settings", "days"),
    [
        (person(DOSE), {}, (28, 28)),
        (person(DOSE, (1221, 1221)), {}, (49, 28)),
        (person(DOSE, (1250, 1250)), {"first_exposure_only": True}, (28, 7)),
        (person(DOSE, observed=[(0, 1250)]), {}, (28, 8)),
        (person(DOSE, observed=[(0, 1240), (1245, 2000)]), {}, (0, 0)),
        (person(DOSE), {"study_end": "1973-06-04"}, (28, 8)),
        (person(DOSE), {"time_at_risk": {"end": "cohort_start + 50"}}, (50, 20)),
        (person(DOSE), {"control_window": BEFORE}, (28, 29)),
        (person(DOSE, (1260, 1260)), {"control_window": BEFORE}, (56, 29 + 17)),
    ],
)
def test_control_days_are_observed_and_clear_of_every_dose(who, settings, days):
    assert sides(counts(prepare(data_of(who), INTERVAL, **settings)), "days") == days


def test_each_case_is_compared_with_their_own_days():
    """The many people without an event, whose time is split otherwise, have no say."""
    short = person(DOSE, observed=[(0, 1256)])
    study = prepare(data_of(*[short] * 9, *[person(DOSE)] * 50), INTERVAL)
    outcome = events(*[(n, 1201 + 5 * n) for n in range(6)], (6, 1243), (7, 1256), (8, 1235))
    effect = study.sample(outcome).estimate(detailed=True)
    assert math.exp(effect.estimate.log_rr) == pytest.approx((6 / 28) / (2 / 14))
    parts = effect.tables["window_part"]
    assert [row["events"] for row in parts] == [1, 0, 0, 1, 2, 1, 2, 1]
    assert sum(row["days"] for row in parts) == sum(sides(effect.counts, "days"))


@pytest.mark.parametrize("design", [HISTORICAL, INTERVAL])
def test_events_at_risk_move_nothing_that_is_shown_but_power(design):
    world = World(SOUND, np.random.default_rng(1), people=8000)
    study, outcome = prepare(world.data(world.end), design), world.outcome(rr=1)
    firsts = world.eras.drop_duplicates("subject_id").query("subject_id not in @outcome.person")
    more = outcome.plus(Events.of(firsts.subject_id.to_numpy(), firsts.start_day.to_numpy() + 1))
    before, after = (study.sample(each).diagnose(detailed=True) for each in (outcome, more))
    assert (before.counts, before.tables) == (after.counts, after.tables)
    assert before.diagnostics[:2] == after.diagnostics[:2]
    assert before.diagnostics[-1].value > after.diagnostics[-1].value


@pytest.mark.parametrize(
    ("design", "settings"),
    [
        (HISTORICAL, {"history": {"start": "2020-01-01", "end": "2019-01-01"}}),
        (
            HISTORICAL,
            {"history": {"start": "2018-01-01", "end": "2019-01-01"}, "study_end": "2018-06-01"},
        ),
        (INTERVAL, {"control_window": {"start": "cohort_start - 9", "end": "cohort_start + 60"}}),
        (INTERVAL, {"control_window": {"start": "cohort_start + 28", "end": "cohort_start + 60"}}),
    ],
)
def test_windows_that_cannot_work_are_refused(design, settings):
    with pytest.raises(ValidationError, match=r"history|control_window"):
        DESIGNS[design].settings(design=design, **settings)
