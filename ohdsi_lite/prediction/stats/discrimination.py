"""How well a score ranks people: Harrell's and Uno's C and the time-dependent AUC."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from ohdsi_lite.core import Floats, Integers
from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.prediction.stats.follow_up import AtHorizon, FollowUp
from ohdsi_lite.stats.compiled import kernel
from ohdsi_lite.stats.intervals import Measure
from ohdsi_lite.stats.metrics import weight_below


class Ranking:
    """A higher score stands for a higher risk, and equal scores count a half.

    Pairs are counted once, in O(n log n). Each horizon then takes O(n).
    """

    def __init__(self, follow_up: FollowUp, score: Floats) -> None:
        self.follow_up, self.rank = follow_up, np.unique(score, return_inverse=True)[1]
        self._pairs: dict[bool, list[_Pairs]] = {}

    def harrell_c(self, horizon: float) -> Measure:
        return self._concordance(horizon, weighted=False)

    def uno_c(self, horizon: float) -> Measure:
        return self._concordance(horizon, weighted=True)

    def auc(self, outcomes: AtHorizon) -> Measure:
        cases, controls = outcomes.case_weights, outcomes.weights * outcomes.control
        case_total, control_total = cases.sum(), controls.sum()
        if not (case_total and control_total):
            raise NotEstimableError("It takes people both with and without the event.")
        placed = weight_below(self.rank, controls)[self.rank] / control_total
        auc = float(cases @ placed / case_total)

        def influence() -> Floats:
            higher = _above(self.rank, cases, self.rank)
            of_controls = controls * (higher / case_total - auc) / control_total
            return outcomes.influence(
                cases.size * (cases * (placed - auc) / case_total + of_controls)
            )

        return Measure(auc, influence)

    def pairs(self, horizon: float, weighted: bool = False) -> tuple[float, float]:
        """The weight of the concordant pairs, and of all.

        A pair is an event by the horizon, and someone who outlasted it or died before it.
        """
        if weighted not in self._pairs:
            self._pairs[weighted] = list(self._kinds_of_pair(weighted))
        return tuple(np.sum([kind.totals(horizon) for kind in self._pairs[weighted]], axis=0))

    def _concordance(self, horizon: float, weighted: bool) -> Measure:
        concordant, total = self.pairs(horizon, weighted)
        if not total:
            raise NotEstimableError("Nobody outlasted an event, so there is no pair to compare.")
        c = float(concordant / total)

        def influence() -> Floats:
            values = np.zeros(self.rank.size)
            for kind in self._pairs[weighted]:
                values[kind.rows] += kind.excess(horizon, c)
            return values / total

        return Measure(c, influence)

    def _kinds_of_pair(self, weighted: bool) -> Iterator["_Pairs"]:
        """Uno weighs a pair by the inverse of its chance of being seen.

        Harrell does not, so someone dead counts by their chance of having been followed that long.
        """
        people = self.follow_up
        if weighted:
            cases, dead = people.event / people.followed, people.death / people.followed
            for rows, part in people.strata:
                members = np.zeros(len(people))
                members[rows] = 1
                chance = part.uncensored[np.searchsorted(part.times, people.time[people.event])]
                weights = cases.copy()
                weights[people.event] /= np.where(chance, chance, np.inf)
                yield _Pairs(people, self.rank, weights, members)
        else:
            followed = people.uncensored[people.position]
            cases, dead = people.event * followed, people.death / followed
            yield _Pairs(people, self.rank, 1.0 * people.event, np.ones(len(people)))
        if dead.any():
            yield _Pairs(people, self.rank, cases, dead, dead=True)


class _Pairs:
    """Each case with each partner who outlasted it, or who was `dead` by then; both weighted."""

    def __init__(
        self, people: FollowUp, rank: Integers, cases: Floats, partners: Floats, dead: bool = False
    ) -> None:
        # A death at an event's time does not outlast it.
        step = people.step - 2 * people.death if people.death.any() else people.step
        paired = np.flatnonzero(cases + partners)
        paired = paired[np.argsort(step[paired], kind="stable")]
        everyone = np.array_equal(paired, np.arange(step.size))
        self.rows = rows = slice(None) if everyone else paired  # a slice spares copies
        self._time, self._step, self._rank = people.time[rows], step[rows], rank[rows]
        self._cases, self._partners, self._dead = cases[rows], partners[rows], dead
        higher, self._met = self._meet(self._partners, forwards=dead)
        self._lower = self._met - higher

    def totals(self, horizon: float) -> tuple[float, float]:
        """The weight of the concordant pairs, and of all."""
        cases = self._cases[: np.searchsorted(self._time, horizon, side="right")]
        return float(cases @ self._lower[: cases.size]), float(cases @ self._met[: cases.size])

    def excess(self, horizon: float, c: float) -> Floats:
        """For each person, the weight of their concordant pairs less `c` times that of all."""
        early = int(np.searchsorted(self._time, horizon, side="right"))
        higher, met = (each[:early] for each in self._as_partner)
        values = np.zeros(self._time.size)
        values[:early] = higher - c * met
        # Whoever outlasts the horizon is paired with every case; the dead with no later event.
        before, after = slice(early), slice(early, None)
        cases, partners, sign = (after, before, -1) if self._dead else (before, after, 1)
        weights = self._cases[cases]
        above = _above(self._rank[cases], weights, self._rank[partners])
        values[partners] += sign * (above - c * weights.sum())
        values *= self._partners
        values[:early] += self._cases[:early] * (self._lower[:early] - c * self._met[:early])
        return values

    @cached_property
    def _as_partner(self) -> tuple[Floats, Floats]:
        return self._meet(self._cases, forwards=not self._dead)

    def _meet(self, weights: Floats, forwards: bool) -> tuple[Floats, Floats]:
        order = np.arange(weights.size) if forwards else np.arange(weights.size - 1, -1, -1)
        return _met_before(order, self._step, self._rank, weights)


def _above(rank: Integers, weights: Floats, of: Integers) -> Floats:
    """For each of the ranks `of`, the weight of those who score higher."""
    return weights.sum() - weight_below(rank, weights, of.max(initial=0) + 1)[of]


@kernel()
def _met_before(
    order: Integers, step: Integers, rank: Integers, weights: Floats
) -> tuple[Floats, Floats]:
    """For each person, the weight in earlier steps of `order` with a higher rank, and in all."""
    size = rank.max() + 1
    tree, equal = np.zeros(size + 1), np.zeros(size)  # a Fenwick tree of weights by rank
    higher, met = np.empty(order.size), np.empty(order.size)
    total, added = 0.0, 0
    for person in order:
        while step[order[added]] != step[person]:
            earlier = order[added]
            added += 1
            if weights[earlier]:
                total += weights[earlier]
                equal[rank[earlier]] += weights[earlier]
                node = rank[earlier] + 1
                while node <= size:
                    tree[node] += weights[earlier]
                    node += node & -node
        lower, node = 0.0, rank[person]
        while node:
            lower += tree[node]
            node -= node & -node
        higher[person], met[person] = total - lower - equal[rank[person]] / 2, total
    return higher, met
