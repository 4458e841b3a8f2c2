"""Which rates would count a blinded question's events by arm, whatever their cohorts are called."""

import math
from collections.abc import Iterable, Mapping
from functools import cache, lru_cache

import numpy as np

from ohdsi_lite.core import Cohort, Integers, Question
from ohdsi_lite.designs.inputs import StudyData
from ohdsi_lite.stats.events import Events

# Two cohorts record the same thing if this share of either's entries is that near one of the other.
SAME_ENTRIES, NEAR_DAYS = 0.1, 7
# A cohort also stands for an arm if they have this share of the smaller one's people in common.
SAME_PEOPLE = 0.5


class Blindfold:
    """A rate is hidden if one of its cohorts is like a question's arm and another like its outcome.

    Any of them counts, since a subgroup or an exclusion splits people as a target does, and counts
    events as an outcome does.
    """

    def __init__(self, blinded: Iterable[Question], data: StudyData, roots: Mapping[int, str]):
        """`roots` is the same for cohorts that are subsets of one definition."""
        self._roots, self._events = roots, cache(data.events)
        self._people = cache(
            lambda cohort: np.unique(self._events(cohort).person, return_counts=True)
        )
        self._everyone = data.person_ids.size
        self._entries_by_person = lru_cache(4)(self._count_entries)
        self._arms: dict[Cohort, set[Cohort]] = {}
        for question in blinded:
            self._arms.setdefault(question.outcome, set()).update(question.exposure.arms)
        self._outcomes_like = cache(self._find_outcomes_like)
        self._is_like_arm = cache(self._are_alike)

    def hides(self, cohorts: list[Cohort]) -> bool:
        return any(
            self._is_like_arm(other, arm)
            for place, cohort in enumerate(cohorts)
            for outcome in self._outcomes_like(cohort)
            for other in cohorts[:place] + cohorts[place + 1 :]
            for arm in self._arms[outcome]
        )

    def _find_outcomes_like(self, cohort: Cohort) -> list[Cohort]:
        return [outcome for outcome in self._arms if self._are_alike(cohort, outcome, math.inf)]

    def _are_alike(self, cohort: Cohort, other: Cohort, same_people: float = SAME_PEOPLE) -> bool:
        if self._roots[cohort.id] == self._roots[other.id]:
            return True
        (own, entries), (people, its_entries) = self._people(cohort), self._people(other)
        found = self._entries_by_person(cohort)[people]
        if not (shared := np.flatnonzero(found)).size:
            return False
        if shared.size >= same_people * min(own.size, people.size):
            return True
        # Only the entries of people in both can be near, which rules most pairs out cheaply.
        most = max(
            found[shared].sum() / entries.sum(), its_entries[shared].sum() / its_entries.sum()
        )
        first, second = self._events(cohort), self._events(other)
        return bool(most >= SAME_ENTRIES) and any(
            _share_near(*pair) >= SAME_ENTRIES for pair in ((first, second), (second, first))
        )

    def _count_entries(self, cohort: Cohort) -> Integers:
        return np.bincount(self._events(cohort).person, minlength=self._everyone).astype(np.int32)


def _share_near(entries: Events, others: Events) -> float:
    day = entries.day
    near = others.within(entries.person, day - NEAR_DAYS, day + NEAR_DAYS).count
    return float(np.count_nonzero(near) / max(near.size, 1))
