"""Which rates would count a blinded question's events by arm, whatever their cohorts are called."""

from collections.abc import Iterable, Mapping
from functools import cache

import numpy as np

from ohdsi_lite.core import Cohort, Question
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
        self._people = cache(lambda cohort: np.unique(self._events(cohort).person))
        self._arms: dict[Cohort, set[Cohort]] = {}
        for question in blinded:
            self._arms.setdefault(question.outcome, set()).update(question.exposure.arms)
        self._outcomes_like = cache(self._find_outcomes_like)
        self._is_like_arm = cache(self._compare_with_arm)

    def hides(self, cohorts: list[Cohort]) -> bool:
        return any(
            self._is_like_arm(other, arm)
            for place, cohort in enumerate(cohorts)
            for outcome in self._outcomes_like(cohort)
            for other in cohorts[:place] + cohorts[place + 1 :]
            for arm in self._arms[outcome]
        )

    def _find_outcomes_like(self, cohort: Cohort) -> list[Cohort]:
        return [outcome for outcome in self._arms if self._records_the_same(cohort, outcome)]

    def _compare_with_arm(self, cohort: Cohort, arm: Cohort) -> bool:
        if self._records_the_same(cohort, arm):
            return True
        few, many = sorted(map(self._people, (cohort, arm)), key=len)
        return few.size > 0 and np.isin(few, many).mean() >= SAME_PEOPLE

    def _records_the_same(self, one: Cohort, other: Cohort) -> bool:
        if self._roots[one.id] == self._roots[other.id]:
            return True
        first, second = self._events(one), self._events(other)
        return max(_share_near(first, second), _share_near(second, first)) >= SAME_ENTRIES


def _share_near(entries: Events, others: Events) -> float:
    day = entries.day
    near = others.within(entries.person, day - NEAR_DAYS, day + NEAR_DAYS).count
    return float(np.count_nonzero(near) / max(near.size, 1))
