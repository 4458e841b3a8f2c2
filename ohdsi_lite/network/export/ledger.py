"""Which counts of events may leave exactly, so that no sum or difference gives a small count."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

from ohdsi_lite.core import for_everyone, subgroup_of
from ohdsi_lite.network.export.noise import Cell, Noise


class Count(NamedTuple):
    """The events of one arm of one estimate."""

    cell: Cell
    events: int | None  # None if they have not been counted
    # Of its export. A later turn's events may be unknown, and so must never be read.
    turn: int
    row: Any  # with the analysis, the question, and the `kind` of people and time that it counts


class Ledger:
    """The exact counts so far. What it admits depends on no count of a later turn."""

    def __init__(self, counts: Sequence[Count], noise: Noise, minimum: int) -> None:
        """`counts` has those of every estimate, blinded ones too."""
        self._noise, self._minimum = noise, minimum
        self._family = noise.families({each.cell.cohort for each in counts})
        self._exact: dict[str, list[Count]] = defaultdict(list)
        self._by_outcome: dict[str, list[Count]] = defaultdict(list)
        self._in_subgroups: dict[tuple[str, str, Cell], list[Count]] = defaultdict(list)
        for each in counts:
            self._by_outcome[each.cell.outcome].append(each)
            if subgroup_of(each.row.question_id):
                self._in_subgroups[_whole(each)].append(each)
        self._masked_parts = cache(self._count_masked_parts)

    def admits(self, arms: Sequence[Count]) -> bool:
        """Whether an estimate's counts may be exact. If so, they are entered."""
        # Subgroups cross each other in any way, so none is exact.
        if subgroup_of(arms[0].row.question_id) or any(self._tells(each, arms) for each in arms):
            return False
        self._exact[arms[0].cell.outcome] += arms
        return True

    def _tells(self, count: Count, arms: Sequence[Count]) -> bool:
        outcome, events, small = count.cell.outcome, count.events or 0, self._minimum - 1
        # So do outcomes that share events, such as a composite and its parts.
        others = self._noise.sharing_events(count.cell) - {outcome}
        if any(self._related(count, self._exact[other]) for other in others):
            return True
        subgroups = self._in_subgroups[_whole(count)]
        known = (each.events for each in subgroups if each.turn <= count.turn)
        if any(n is not None and (n <= small or 0 < abs(events - n) <= small) for n in known):
            return True
        # Eight events in two masked parts are four in each. Subgroups leave a rest as well.
        parts = self._masked_parts(count.cell, count.row.kind[0], count.turn)
        reach = small * max(parts, 2 if subgroups else 1)
        related = self._related(count, [*self._exact[outcome], *arms])
        earlier = [each.events or 0 for each in related if each.row is not count.row]
        beside = [e.events or 0 for e in related if e.row is count.row and e is not count]
        own = [events, *(abs(events + sign * n) for n in beside for sign in (1, -1))]
        return events <= reach or comes_within(reach, own, earlier)

    def _related(self, count: Count, others: Sequence[Count]) -> Sequence[Count]:
        """Those that may hold the same people. Unexposed time holds those of every cohort."""
        if not all(each.cell.exposed for each in (count, *others)):
            return others
        family = self._family[count.cell.cohort]
        return [each for each in others if self._family[each.cell.cohort] == family]

    def _count_masked_parts(self, cell: Cell, design: str, turn: int) -> int:
        """How many counts that are small, or may prove so, could make up one of this cell."""
        return len(
            {
                (each.cell, subgroup_of(each.row.question_id), each.row.kind)
                for outcome in self._noise.sharing_events(cell)
                for each in self._by_outcome[outcome]
                if (each.row.kind[0], each.cell.exposed) == (design, cell.exposed)
                and self._family[each.cell.cohort] == self._family[cell.cohort]
                and (each.turn > turn or (each.events is not None and each.events < self._minimum))
            }
        )


def _whole(count: Count) -> tuple[str, str, Cell]:
    return count.row.analysis, for_everyone(count.row.question_id), count.cell


def comes_within(reach: int, values: Iterable[int], terms: Sequence[int]) -> bool:
    """Whether adding or taking away some of the terms leaves any value at 1 to `reach` from 0."""
    # Bit `zero + n` is set if some of the terms, each with either sign, add up to n.
    zero, sums = sum(terms) + reach, 0
    for term in terms:
        so_far = sums | (1 << zero)
        sums |= (so_far << term) | (so_far >> term)
    near = ((1 << (2 * reach + 1)) - 1) ^ (1 << reach)
    return any((sums >> (zero + value - reach)) & near for value in values)
