"""Which eras are studied, the same days in people who never use the target, and checks on both."""

import math
from typing import Protocol

import numpy as np

from ohdsi_lite.core import Diagnostic, Estimate, Flags, Integers
from ohdsi_lite.designs.common.checks import attrition_step, numbered, rarity_check, ratio_check
from ohdsi_lite.designs.common.observed_time import Eras
from ohdsi_lite.designs.common.pool import PersonDays, Pool
from ohdsi_lite.designs.common.settings import ExposureSettings
from ohdsi_lite.stats.events import FOREVER, Events, Spans, length
from ohdsi_lite.stats.ratios import Rate, rate_ratio
from ohdsi_lite.store.tables import Record

# The first and the last day for each era.
Bounds = tuple[Integers, Integers]

NEAR_DAYS = 30
LOOK_BACK_DAYS = 365
# Non-users drawn for each era: up to ten, while that gives no more than this many in all.
NON_USERS = 100_000
NON_USER_CALIPER_YEARS = 2


class StudiedEras:
    """The eras that meet the restrictions, with their attrition."""

    def __init__(
        self, eras: Eras, pool: Pool, settings: ExposureSettings, restrictions: str
    ) -> None:
        self.eras = eras
        self.first_seen = np.maximum(eras.observed_from, settings.first_day)
        self.last_seen = np.minimum(eras.observed_to, settings.last_day)
        self.clear_from = np.maximum(eras.unexposed_from(), self.first_seen)
        self.used = np.ones_like(eras.is_first)
        self._steps = [attrition_step("In the cohort", eras.person)]
        if settings.first_exposure_only:
            self.keep("First exposure only", eras.is_first)
        self.keep(restrictions, pool.spans.covers(eras.person, eras.start))

    def keep(self, description: str, rows: Flags) -> None:
        self.used &= rows
        self._steps.append(attrition_step(description, self.eras.person[self.used]))

    @property
    def attrition(self) -> list[Record]:
        return numbered(self._steps)

    @property
    def not_estimable(self) -> str | None:
        return None if self.used.any() else "Nobody is left in the target; see the attrition."

    def suit(self, era: Integers, matches: PersonDays) -> Flags:
        """Which non-users can stand for the era that they match."""
        return np.ones(era.size, bool)

    def of_used(self, first: Integers, last: Integers) -> Bounds:
        return first, np.where(self.used, last, first - 1)

    def at_risk(self) -> Bounds:
        """Of the eras that are left. No day counts twice."""
        last = np.minimum(self.eras.risk_end_before_next(self.used), self.last_seen)
        return self.of_used(self.eras.risk_start, last)


class TwoWindows(StudiedEras):
    exposed: Bounds
    unexposed: Bounds


class NonUsers:
    """For each studied era, people of its sex and age who never use the target."""

    def __init__(self, studied: StudiedEras, pool: Pool, seed: int) -> None:
        eras, used = studied.eras, np.flatnonzero(studied.used)
        users = eras.spans(eras.start, eras.start)
        match_of, matches = pool.match(
            pool.days_under_study(eras.person[used], eras.start[used]),
            seed,
            controls=min(max(NON_USERS // max(used.size, 1), 1), 10),
            caliper_years=NON_USER_CALIPER_YEARS,
            # Users are dropped afterwards: to search past them would be slow where most are users.
            barred=eras.spans(eras.start, eras.start - 1),
        )
        rows = np.flatnonzero(
            ~users.has_any(matches.person) & studied.suit(used[match_of], matches)
        )
        rows = rows[np.argsort(matches.person[rows])]
        self.era, self._matches = used[match_of[rows]], matches.where(rows)
        self._people = users.offsets.size - 1

    def laid(self, bounds: Bounds) -> Spans:
        """Each era's window, given to its matches. A person's windows may overlap."""
        first = np.maximum(bounds[0][self.era], self._matches.observed_from)
        last = np.minimum(bounds[1][self.era], self._matches.observed_to)
        return Spans(self._matches.person, first, last, self._people)


class CheckLimits(Protocol):
    @property
    def max_pre_exposure_ratio(self) -> float: ...
    @property
    def max_time_trend_ratio(self) -> float: ...
    @property
    def max_end_of_observation_ratio(self) -> float: ...
    @property
    def max_outcome_prevalence(self) -> float: ...


class Checks:
    """Of two windows of the same people. `gap_days` before each era are in neither."""

    def __init__(
        self, windows: TwoWindows, pool: Pool, settings: CheckLimits, seed: int, gap_days: int
    ) -> None:
        self._pool, self._settings = pool, settings
        eras = windows.eras
        self._users = eras.spans(eras.start, eras.start)
        last = eras.start - 1 - gap_days
        first = np.maximum(last - LOOK_BACK_DAYS + 1, windows.clear_from)
        self._look_back = eras.spans(*windows.of_used(first, last))
        first, last = windows.unexposed
        self._before_unexposed = eras.spans(np.where(first <= last, -FOREVER, first), first - 1)
        non_users = NonUsers(windows, pool, seed)
        self._non_user_windows = [
            non_users.laid(windows.exposed),
            non_users.laid(windows.unexposed),
        ]

    def pre_exposure(self, events: Events) -> Diagnostic:
        """An outcome that prompts or prevents exposure distorts the days just before it."""
        spans, day = self._look_back, events.day
        row = spans.covering(events.person, day)
        day, row = day[row >= 0], row[row >= 0]
        return ratio_check(
            "pre_exposure",
            _last_days_ratio(day, spans.start[row], spans.end[row], spans.end[row]),
            self._settings.max_pre_exposure_ratio,
            f"The ratio of users' rate in the last {NEAR_DAYS} unexposed days to their rate in the "
            "rest of that year",
        )

    def end_of_observation(self, events: Events) -> Diagnostic:
        """Users lived to be exposed, so an outcome that ends observation is missing before that."""
        never = ~self._users.has_any(events.person)
        found = self._pool.days_under_study(events.person[never], events.day[never])
        start, end = self._pool.spans.start[found.span], self._pool.spans.end[found.span]
        return ratio_check(
            "end_of_observation",
            _last_days_ratio(found.day, start, end, found.observed_to),
            self._settings.max_end_of_observation_ratio,
            f"The ratio of non-users' rate in their last {NEAR_DAYS} observed days to their rate "
            "before",
        )

    def time_trend(self, events: Events) -> Diagnostic:
        """The design's own ratio in non-users: what age, calendar time and season alone give."""
        limit, person, day = self._settings.max_time_trend_ratio, events.person, events.day
        if not self._non_user_windows[0].person.size and self._users.person.size:
            return Diagnostic.not_evaluated("time_trend", limit, "No non-user matches a user.")
        later, earlier = (
            np.bincount(np.cumsum(np.diff(person, prepend=-1) != 0), s.times_covered(person, day))
            for s in self._non_user_windows
        )
        days = [int(length(s.start, s.end).sum()) for s in self._non_user_windows]
        # A non-user may match several eras; their events then count for fewer.
        scale = days[0] / max(days[1], 1)
        independent = later.sum() + scale**2 * earlier.sum()
        # Summed exactly, or the users' zeros would move the last digit.
        repeats = max(math.fsum(np.square(later - scale * earlier)) / max(independent, 1e-9), 1.0)
        return ratio_check(
            "time_trend",
            rate_ratio(
                Rate(later.sum() / repeats, days[0]), Rate(earlier.sum() / repeats, days[1])
            ),
            limit,
            "The rate ratio of the same windows in non-users of the same age and sex",
        )

    def rare_outcome(self, first_events: Events, in_unexposed_time: int) -> Diagnostic:
        """People with a first event stay in the denominator, so a common outcome seems to fall."""
        limit, before = self._settings.max_outcome_prevalence, self._before_unexposed
        had_it = before.times_covered(first_events.person, first_events.day).sum()
        what = "of those still without the outcome get it in the unexposed time"
        return rarity_check(in_unexposed_time, before.person.size - had_it, limit, what)


def _last_days_ratio(day: Integers, first: Integers, last: Integers, edge: Integers) -> Estimate:
    """Events in the days up to `edge` against the others, each within its own span of days."""
    near_from = edge - NEAR_DAYS + 1
    chance = length(np.maximum(first, near_from), last) / length(first, last)
    informative = (chance > 0) & (chance < 1)
    near, chance = (day >= near_from)[informative], chance[informative]
    return rate_ratio(Rate(near.sum(), chance.sum()), Rate((~near).sum(), (1 - chance).sum()))
