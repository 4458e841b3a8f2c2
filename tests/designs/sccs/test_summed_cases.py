"""Summing the cases that have no exposure changes no number."""

import numpy as np
import pandas as pd
import pytest

from ohdsi_lite.designs.sccs import series
from ohdsi_lite.stats.events import Events
from tests.designs.sccs.series import from_spans, prepare

DEFAULTS = {
    "first_outcome_only": True,
    "pre_exposure_days": [30],
    "end_of_observation_days": 30,
    "splines": ["season", "calendar_time"],
}


def crowd(fatal):
    """One in ten is exposed. Some are seen twice, some for days, and nobody for a while."""
    rng, person = np.random.default_rng(3), np.arange(1500) // 3 * 2 + np.arange(1500) % 3 // 2
    start = rng.integers(0, 300, 1500) + 1500 * (np.arange(1500) % 3 == 1)
    days = np.where(rng.random(1500) < 0.1, rng.integers(1, 40, 1500), rng.integers(40, 900, 1500))
    end, used = start + days - 1, np.flatnonzero(rng.random(1500) < 0.1)
    first = start[used] + rng.integers(0, days[used])
    data = from_spans(
        np.column_stack([person, start, end]), np.column_stack([person[used], first, first + 90])
    )
    span = rng.integers(0, 1500, 1400)
    back = rng.integers(0, np.minimum(days[span], 20 if fatal else 10_000))
    return data, Events.of(person[span], end[span] - back)


def everything(data, events, settings):
    sample = prepare(data, **settings).sample(events)
    diagnosis, effect = sample.diagnose(detailed=True), sample.estimate(detailed=True)
    found = effect.estimate
    tables = {
        "checks": [{"value": d.value, "status": d.status.value} for d in diagnosis.diagnostics],
        "estimate": [{"at": [found.log_rr, found.log_lb, found.log_ub][n]} for n in range(3)],
        "counts": [dict(effect.counts)],
    }
    frames = {name: pd.DataFrame(rows) for name, rows in (tables | dict(effect.tables)).items()}
    return frames, sample._cases.summed is not None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "fatal"),
    [
        ({}, False),
        (DEFAULTS, False),
        (DEFAULTS | {"first_outcome_only": False, "end_of_observation_days": 0}, False),
        (DEFAULTS | {"spline_cases": 500, "washout_days": 20}, False),
        ({"end_of_observation_days": 60}, True),
    ],
)
def test_summed_cases_give_what_their_intervals_give(settings, fatal, monkeypatch):
    data, events = crowd(fatal)
    summed, was_summed = everything(data, events, settings)
    monkeypatch.setattr(series, "SUMMED_FROM", 10**9)
    cut, was_summed_again = everything(data, events, settings)
    assert (was_summed, was_summed_again) == (True, False)
    assert summed.keys() == cut.keys()
    for name, rows in cut.items():
        # An infinite ratio is wherever the search happens to stop.
        if not (fatal and name == "sccs_window"):
            pd.testing.assert_frame_equal(summed[name], rows, rtol=1e-6, obj=name)
