from dataclasses import replace

import numpy as np
import pytest
from scipy.sparse import csc_array

from ohdsi_lite.controls.positive import Synthesizer, TimeAtRisk
from ohdsi_lite.controls.settings import ControlSettings
from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.stats import lasso
from ohdsi_lite.stats.events import Events

LENIENT = ControlSettings(min_events_to_model=10, min_events_to_inject=5)


def windows(people, days, form="survival"):
    """Even-numbered people are on the target."""
    person, start, everyone = np.arange(people), np.full(people, 100), np.ones(people, bool)
    return TimeAtRisk(person, start, start + days - 1, everyone, person % 2 == 0, form)


def synthesize(at_risk, parent, rr, settings=LENIENT, marked=None):
    """`marked` is the one covariate."""
    marked = np.arange(at_risk.person.size) % 3 == 0 if marked is None else marked
    design = lasso.DesignMatrix(csc_array(marked[:, None].astype(np.float32)))
    making = Synthesizer(lambda _: at_risk, parent, settings, lambda m: m.rates(design), seed=1)
    return making.synthesize(rr)


def events_of(people, day=100):
    return Events.of(np.asarray(people), np.full(len(people), day))


@pytest.mark.parametrize("form", ["survival", "count"])
def test_a_baseline_risk_factor_triples_the_injected_rate_too(form):
    rng, people = np.random.default_rng(0), 60_000
    marked = rng.random(people) < 0.3
    cases = np.flatnonzero(rng.random(people) < 0.01 * (1 + 2 * marked))
    parent = Events.of(cases, rng.integers(100, 200, cases.size))
    injected = synthesize(windows(people, 100, form), parent, 4, marked=marked).injected.person
    share = marked[injected].mean()
    assert share / (1 - share) / (0.3 / 0.7) == pytest.approx(3, rel=0.2)


@pytest.mark.parametrize(("rr", "added"), [(1.5, 20), (2, 40), (4, 120)])
def test_the_count_form_adds_the_missing_events(rr, added):
    parent = events_of(range(80), day=110)
    control = synthesize(windows(1000, 30, "count"), parent, rr)
    assert parent.plus(control.injected).moments.size == 80 + added
    assert control.achieved_rr == pytest.approx(rr)


@pytest.mark.parametrize("form", ["survival", "count"])
def test_one_day_windows_get_their_events_on_that_day_and_only_on_the_target(form):
    injected = synthesize(windows(1000, 1, form), events_of(range(100)), 2).injected
    assert set(injected.day) == {100}
    assert (injected.person % 2 == 0).all()
    assert injected.person.size == 50


@pytest.mark.parametrize("form", ["survival", "count"])
def test_a_size_that_cannot_be_reached_is_refused(form):
    with pytest.raises(NotEstimableError, match="no room for a ratio of 4"):
        synthesize(windows(200, 1, form), events_of(range(100)), 4)


def test_people_outside_the_analysis_get_no_event():
    at_risk = windows(2000, 50)
    at_risk = replace(at_risk, included=at_risk.person < 1000)
    assert synthesize(at_risk, events_of(range(100), 120), 4).injected.person.max() < 1000


def test_no_event_falls_in_a_comparator_window_of_the_same_person():
    at_risk = windows(2000, 100)
    at_risk = replace(
        at_risk, person=at_risk.person // 2, start_day=np.where(at_risk.exposed, 100, 170)
    )
    control = synthesize(at_risk, events_of(range(100), 150), 2)
    assert control.injected.day.max() < 170
    assert control.achieved_rr == pytest.approx(2, rel=0.01)


@pytest.mark.parametrize(
    ("cases", "reason"),
    [(range(4), "takes 100 events"), (range(1, 300, 2), "25 events on the target")],
)
def test_a_rare_control_is_refused_with_the_reason(cases, reason):
    with pytest.raises(NotEstimableError, match=reason):
        synthesize(windows(1000, 30), events_of(cases), 2, ControlSettings())
