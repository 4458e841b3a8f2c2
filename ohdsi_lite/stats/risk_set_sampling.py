"""Drawing controls for a case from the people who are under study on the case's day."""

import numpy as np

from ohdsi_lite.core import Integers
from ohdsi_lite.stats.compiled import kernel
from ohdsi_lite.stats.events import NONE, Spans, latest_row, length, moments, runs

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
        order = np.argsort(moments(stratum, birth_day), kind="stable")
        first, last = self._block(spans.start[order]), self._block(spans.end[order])
        listed, block = runs(first, last - first + 1)
        by_block = np.argsort(block.astype(np.min_scalar_type(block.max(initial=0))), kind="stable")
        self._rows = order[listed[by_block]]
        self._keys = self._key(block[by_block], self._rows, 0)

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
        """
        block, spans = self._block(day), self._spans
        low = np.searchsorted(self._keys, self._key(block, row, -caliper_days))
        high = np.searchsorted(self._keys, self._key(block, row, caliper_days), side="right")
        drawn = _draw(
            (spans.person[row], day.astype(np.int64), seeds.astype(np.uint64), low, high),
            (self._rows, spans.person, spans.start, spans.end),
            (barred.offsets, barred.start, barred.end),
            controls,
        )
        found = np.flatnonzero(drawn != NONE)
        return found // controls, drawn[found]

    def _block(self, day: Integers) -> Integers:
        return (day - self._origin) // self._block_days

    def _key(self, block: Integers, row: Integers, days_younger: int) -> Integers:
        group = block * self._strata + self._stratum[row]
        return moments(group, self._birth_day[row] + days_younger)


def seeds_for(seed: int, identifier: Integers, day: Integers) -> Integers:
    """A seed for each case that does not depend on which other cases there are."""
    of_person = _scramble(identifier.astype(np.int64).view(np.uint64) ^ np.uint64(seed))
    return _scramble(of_person + day.astype(np.int64).view(np.uint64))


@kernel()
def _scramble(state: Integers) -> Integers:
    """The output function of the SplitMix64 generator."""
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


@kernel()
def _draw(
    cases: tuple[Integers, ...],
    candidates: tuple[Integers, ...],
    barred: tuple[Integers, ...],
    controls: int,
) -> Integers:
    """Shuffles each case's candidates only as far as it needs, then undoes the shuffle."""
    case_person, case_day, seeds, low, high = cases
    rows, person, start, end = candidates
    barred_offsets, barred_start, barred_end = barred
    drawn = np.full(low.size * controls, NONE)
    deck = np.arange((high - low).max() if low.size else 0)
    moved = np.empty_like(deck)
    for case in range(low.size):
        size, day, state = high[case] - low[case], case_day[case], seeds[case]
        tried = found = 0
        while found < controls and tried < size:
            state += np.uint64(0x9E3779B97F4A7C15)
            uniform = (_scramble(state) >> np.uint64(11)) * 2.0**-53
            place = moved[tried] = tried + int(uniform * (size - tried))
            row = rows[low[case] + deck[place]]
            deck[place] = deck[tried]
            tried += 1
            if start[row] <= day <= end[row] and person[row] != case_person[case]:
                bar = latest_row(barred_offsets, barred_start, person[row], day)
                if bar == NONE or barred_end[bar] < day:
                    drawn[case * controls + found] = row
                    found += 1
        for place in moved[:tried]:
            deck[place] = place
    return drawn
