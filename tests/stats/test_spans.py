import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ohdsi_lite.stats.events import Spans

DAYS = range(-2, 14)
# Three people, each with the edges of spans that do not overlap.
edges = st.lists(st.lists(st.integers(0, 12), unique=True, max_size=6), min_size=3, max_size=3)


def spans_of(edges):
    rows = [
        (person, start, after - 1)
        for person, own in enumerate(map(sorted, edges))
        for start, after in zip(own[::2], own[1::2], strict=False)
    ]
    held = {(person, day) for person, start, end in rows for day in range(start, end + 1)}
    return Spans(*np.array(rows, int).reshape(-1, 3).T, people=3), held


@given(edges)
def test_a_day_is_covered_when_a_span_of_that_person_holds_it(edges):
    spans, held = spans_of(edges)
    asked = [(person, day) for person in range(3) for day in DAYS]
    assert spans.covers(*np.array(asked).T).tolist() == [pair in held for pair in asked]


@given(edges)
def test_a_window_is_trimmed_to_its_first_and_last_covered_day(edges):
    spans, held = spans_of(edges)
    asked = [(person, first, last) for person in range(3) for first in DAYS for last in DAYS]
    trimmed = zip(*spans.trim(*np.array(asked).T), strict=True)
    for (person, first, last), (start, end) in zip(asked, trimmed, strict=True):
        days = [day for day in range(first, last + 1) if (person, day) in held]
        assert (start, end) == (days[0], days[-1]) if days else start > end


def test_overlapping_spans_each_count():
    spans = Spans(np.array([0, 0, 0, 1]), np.array([5, 0, 9, 0]), np.array([9, 6, 8, 20]), 3)
    counts = spans.times_covered(np.array([0, 0, 0, 2]), np.array([5, 9, 10, 5]))
    assert counts.tolist() == [2, 1, 0, 0]
