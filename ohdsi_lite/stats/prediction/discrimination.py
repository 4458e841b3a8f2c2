"""How well a score ranks people: Harrell's and Uno's C and the time-dependent AUC."""

from functools import cached_property

import numpy as np

from ohdsi_lite.core import Floats, Integers
from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.stats.compiled import kernel
from ohdsi_lite.stats.prediction.censoring import AtHorizon
from ohdsi_lite.stats.prediction.follow_up import FollowUp
from ohdsi_lite.stats.prediction.interval import Measure


class Ranking:
    """A higher score stands for a higher risk, and equal scores count a half.

    Pairs are counted once, in O(n log n). Each horizon then takes O(n).
    """

    def __init__(self, follow_up: FollowUp, score: Floats) -> None:
        self.follow_up = follow_up
        distinct, self.rank = np.unique(score, return_inverse=True)
        self.ranks = distinct.size
        self._as_later: dict[bool, tuple[Floats, Floats]] = {}

    def harrell_c(self, horizon: float) -> Measure:
        return self._concordance(horizon, weighted=False)

    def uno_c(self, horizon: float) -> Measure:
        return self._concordance(horizon, weighted=True)

    def auc(self, outcomes: AtHorizon) -> Measure:
        cases, controls = outcomes.case_weights, outcomes.control * 1.0
        case_total, control_total = cases.sum(), controls.sum()
        if not (case_total and control_total):
            raise NotEstimableError("It takes people both with and without the event.")
        placed = 1 - self._above(controls) / control_total
        auc = float(cases @ placed / case_total)

        def influence() -> Floats:
            of_controls = controls * (self._above(cases) / case_total - auc) / control_total
            return outcomes.influence(
                cases.size * (cases * (placed - auc) / case_total + of_controls)
            )

        return Measure(auc, influence)

    def _concordance(self, horizon: float, weighted: bool) -> Measure:
        """Over pairs of an event by the horizon and someone who outlasted it."""
        people = self.follow_up
        every = people.event_weights**2 if weighted else people.event * 1.0
        in_time = people.time <= horizon
        weights = every * in_time
        concordant, pairs = self._as_earlier
        total = weights @ pairs
        if not total:
            raise NotEstimableError("Nobody outlasted an event, so there is no pair to compare.")
        c = float(weights @ concordant / total)

        def influence() -> Floats:
            if weighted not in self._as_later:
                self._as_later[weighted] = _met_before(people.order, people.step, self.rank, every)
            higher, earlier = self._as_later[weighted]
            # Whoever outlasts the horizon is paired with every case.
            as_later = np.where(
                in_time, higher - c * earlier, self._above(weights) - c * weights.sum()
            )
            return (weights * (concordant - c * pairs) + as_later) / total

        return Measure(c, influence)

    @cached_property
    def _as_earlier(self) -> tuple[Floats, Floats]:
        """For each person, how many who outlasted them score lower, and how many outlasted them."""
        people = self.follow_up
        backwards = people.order[::-1].copy()
        higher, later = _met_before(backwards, people.step, self.rank, np.ones(len(people)))
        return later - higher, later

    def _above(self, weights: Floats) -> Floats:
        """For each person, the weight of those who score higher."""
        by_rank = np.bincount(self.rank, weights, self.ranks)
        return (by_rank.sum() - by_rank.cumsum() + by_rank / 2)[self.rank]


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
