"""Drawing controls for a case from the people who are under study on the case's day."""

import numpy as np

from ohdsi_lite.core import Integers
from ohdsi_lite.stats.compiled import kernel
from ohdsi_lite.stats.events import FOREVER, NONE, Spans, latest_row, length, moments

# Spans are listed in each block of the calendar that they touch, so few candidates miss the day.
_BLOCKS_A_SPAN = 8
_SHORTEST_BLOCK = 64


class RiskSetSampler:
    """`stratum` (numbered from 0) and `birth_day` have a value for each span."""

    def __init__(self, spans: Spans, stratum: Integers, birth_day: Integers) -> None:
        self._spans, self._stratum, self._birth_day = spans, stratum, birth_day.astype(np.int64)
        mean_days = int(length(spans.start, spans.end).sum()) // max(spans.start.size, 1)
        self._block_days = max(mean_days // _BLOCKS_A_SPAN, _SHORTEST_BLOCK)
        self._origin = int(spans.start.min(initial=0))
        self._strata = int(stratum.max(initial=0)) + 1
        first, last = self._block(spans.start), self._block(spans.end)
        self._offsets, self._births, self._candidates = _list(
            np.argsort(moments(stratum, birth_day), kind="stable"),
            (first * self._strata + stratum, last * self._strata + stratum, self._strata),
            (spans.start, spans.end, spans.person, self._birth_day),
        )

    def draw(
        self,
        row: Integers,
        day: Integers,
        seeds: Integers,
        *,
        controls: int,
        caliper_days: int,
        barred: Spans,
    ) -> tuple[Integers, Integers]:
        """For each control, the number of its case and the row of its span.

        A case is a day in the span `row`. Its controls are other people of its stratum, born within
        the caliper and not barred on that day, drawn evenly, without replacement, by its seed.
        A person's bars end in the order in which they start.
        """
        group = self._block(day) * self._strata + self._stratum[row]
        birth, person = self._birth_day[row], self._spans.person[row]
        deck = np.arange(np.diff(self._offsets).max(initial=0), dtype=np.int32)
        first_bars = _first_bars(barred.offsets.size - 1, barred.person, barred.start, barred.end)
        drawn, counts = _draw(
            # In this order a case's candidates are still in the processor's cache from the last.
            np.argsort(moments(group, birth)),
            (person, day.astype(np.int64), seeds.astype(np.uint64), group, birth),
            (self._offsets, self._births, self._candidates, deck),
            (barred.offsets, barred.start, barred.end, first_bars),
            controls,
            caliper_days,
        )
        return np.repeat(np.arange(counts.size), counts), drawn

    def _block(self, day: Integers) -> Integers:
        return (day - self._origin) // self._block_days


def seeds_for(seed: int, identifier: Integers, day: Integers) -> Integers:
    """A seed for each case that does not depend on which other cases there are."""
    of_person = _scramble(identifier.astype(np.int64).view(np.uint64) ^ np.uint64(seed))
    return _scramble(of_person + day.astype(np.int64).view(np.uint64))


@kernel(inline="always")
def _scramble(state: Integers) -> Integers:
    """The output function of the SplitMix64 generator."""
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


@kernel()
def _list(
    order: Integers, groups: tuple[Integers, Integers, int], spans: tuple[Integers, ...]
) -> tuple[Integers, Integers, Integers]:
    """For each block and stratum, its spans by birth: their start, end, person and row."""
    (first, last, step), (start, end, person, birth) = groups, spans
    offsets = np.zeros(last.max() + 2 if last.size else 1, np.int64)
    for row in range(first.size):
        for group in range(first[row], last[row] + 1, step):
            offsets[group + 1] += 1
    for group in range(1, offsets.size):
        offsets[group] += offsets[group - 1]
    births, listed = np.empty(offsets[-1], np.int32), np.empty((offsets[-1], 4), np.int32)
    filled = offsets.copy()
    for row in order:
        for group in range(first[row], last[row] + 1, step):
            place = filled[group]
            births[place], listed[place, 0], listed[place, 1] = birth[row], start[row], end[row]
            listed[place, 2], listed[place, 3] = person[row], row
            filled[group] += 1
    return offsets, births, listed


@kernel(inline="always")
def _born_from(births: Integers, low: int, high: int, day: int) -> int:
    size = high - low
    while size > 0:
        half = size >> 1
        low += (size - half) * (births[low + half] < day)
        size = half
    return low


@kernel()
def _first_bars(people: int, person: Integers, start: Integers, end: Integers) -> Integers:
    """Most people are barred once or never, and then one look at this decides."""
    bars = np.empty((people, 2), np.int32)
    for each in range(people):
        bars[each, 0] = bars[each, 1] = FOREVER
    for bar in range(person.size - 1, -1, -1):
        bars[person[bar], 0], bars[person[bar], 1] = start[bar], end[bar]
    return bars


@kernel()
def _draw(
    order: Integers,
    cases: tuple[Integers, ...],
    candidates: tuple[Integers, ...],
    barred: tuple[Integers, ...],
    controls: int,
    caliper: int,
) -> tuple[Integers, Integers]:
    """Shuffles each case's candidates only as far as it needs, then undoes the shuffle.

    All that are still wanted are dealt before any is judged, so that their reads overlap.
    """
    case_person, case_day, seeds, case_group, case_birth = cases
    offsets, births, listed, deck = candidates
    barred_offsets, barred_start, barred_end, first_bar = barred
    drawn, counts = np.empty(order.size * controls, np.int64), np.zeros(order.size, np.int64)
    moved, hand = np.empty_like(deck), np.empty(controls, np.int64)
    for case in order:
        group, born, own = case_group[case], case_birth[case], case_person[case]
        low = _born_from(births, offsets[group], offsets[group + 1], born - caliper)
        size = _born_from(births, low, offsets[group + 1], born + caliper + 1) - low
        day, state = case_day[case], seeds[case]
        tried = found = 0
        while found < controls and tried < size:
            cards = min(controls - found, size - tried)
            for card in range(tried, tried + cards):
                state += np.uint64(0x9E3779B97F4A7C15)
                uniform = np.int64(_scramble(state) >> np.uint64(11)) * 2.0**-53
                moved[card] = card + int(uniform * (size - card))
            for card in range(cards):
                place = moved[tried + card]
                hand[card], deck[place] = low + deck[place], deck[tried + card]
            tried += cards
            for card in range(cards):
                at = hand[card]
                person = listed[at, 2]
                is_free = day < first_bar[person, 0]
                if day > first_bar[person, 1]:
                    bar = latest_row(barred_offsets, barred_start, person, day)
                    is_free = barred_end[bar] < day
                fits = is_free & (listed[at, 0] <= day) & (day <= listed[at, 1]) & (person != own)
                hand[card] = listed[at, 3] if fits else NONE
            for card in range(cards):
                drawn[case * controls + found] = hand[card]
                found += hand[card] != NONE
        counts[case] = found
        for undone in range(tried):
            deck[moved[undone]] = moved[undone]
    kept = 0
    for case in range(order.size):
        for found in range(counts[case]):
            drawn[kept] = drawn[case * controls + found]
            kept += 1
    return drawn[:kept], counts
