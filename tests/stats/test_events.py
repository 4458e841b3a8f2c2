import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ohdsi_lite.stats.events import Events, Windows

people, days = st.integers(0, 3), st.integers(-10, 10)


@given(st.sets(st.tuples(people, days)), st.lists(st.tuples(people, days, days)))
def test_searches_agree_with_plain_loops(happened, windows):
    events = Events.of(*np.array(list(happened), np.int64).reshape(-1, 2).T)
    person, first, last = np.array(windows, np.int64).reshape(-1, 3).T
    inside = [sorted(d for p, d in happened if p == who and a <= d <= b) for who, a, b in windows]

    found = events.within(person, first, last)
    assert found.count.tolist() == [len(each) for each in inside]
    ends = [each[0] if each else b for each, (_, _, b) in zip(inside, windows, strict=True)]
    assert found.survival_days.tolist() == np.maximum(np.array(ends) - first + 1, 0).tolist()

    held = Windows(person, first, last).holding(events)
    relative = events.in_windows(held, first)
    expected = [(i, d - windows[i][1]) for i, each in enumerate(inside) for d in each]
    assert list(zip(relative.person, relative.day, strict=True)) == expected

    rest = events.without(held)
    covered = {(windows[i][0], d) for i, each in enumerate(inside) for d in each}
    assert set(zip(rest.person, rest.day, strict=True)) == happened - covered
