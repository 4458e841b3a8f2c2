"""Which eras are studied, their exposed and unexposed days, and the checks on those."""

import numpy as np

from ohdsi_lite.core import Diagnostic, Estimate, Flags, Integers
from ohdsi_lite.designs.common.checks import attrition_step, numbered, rarity_check, ratio_check
from ohdsi_lite.designs.common.observed_time import Eras
from ohdsi_lite.designs.common.pool import Pool
from ohdsi_lite.designs.self_controlled_cohort.settings import SelfControlledCohortSettings
from ohdsi_lite.stats.events import FOREVER, Events, Spans, length
from ohdsi_lite.stats.ratios import Rate, rate_ratio
from ohdsi_lite.store.tables import Record

# The first and the last day for each era.
Bounds = tuple[Integers, Integers]


class Windows:
    """No day is in two windows, and no unexposed day is in any era or its time at risk."""

    def __init__(
        self, eras: Eras, pool: Pool, settings: SelfControlledCohortSettings, restrictions: str
    ) -> None:
        self.eras = eras
        unexposed = settings.unexposed_time
        days = unexposed.days or length(eras.risk_start, eras.uncut_risk_end)
        days = days + (eras.end - eras.start) * unexposed.plus_exposure_length
        last_unexposed = eras.start - 1 - unexposed.gap_days
        first_unexposed = last_unexposed - days + 1
        first_seen = np.maximum(eras.observed_from, settings.first_day)
        last_seen = np.minimum(eras.observed_to, settings.last_day)

        self.used = np.ones_like(eras.is_first)
        self._steps = [attrition_step("In the cohort", eras.person)]
        if settings.first_exposure_only:
            self._keep("First exposure only", eras.is_first)
        self._keep(restrictions, pool.spans.covers(eras.person, eras.start))
        if follow_up := settings.min_follow_up_days:
            self._keep(
                f"Observed for {follow_up:,} days after", last_seen - eras.start >= follow_up
            )
        if settings.fully_observed:
            whole = (first_unexposed >= first_seen) & (eras.uncut_risk_end <= last_seen)
            self._keep("Both windows fully observed", whole)

        self.clear_from = np.maximum(eras.unexposed_from(), first_seen)
        risk_end = np.minimum(eras.risk_end_before_next(self.used), last_seen)
        self.exposed = self.of_used(eras.risk_start, risk_end)
        self.unexposed = self.of_used(np.maximum(first_unexposed, self.clear_from), last_unexposed)

    def _keep(self, description: str, rows: Flags) -> None:
        self.used &= rows
        self._steps.append(attrition_step(description, self.eras.person[self.used]))

    @property
    def attrition(self) -> list[Record]:
        return numbered(self._steps)

    def of_used(self, first: Integers, last: Integers) -> Bounds:
        return first, np.where(self.used, last, first - 1)


NEAR_DAYS = 30
LOOK_BACK_DAYS = 365
# Non-users drawn for each era: up to ten, while that gives no more than this many in all.
NON_USERS = 100_000
NON_USER_CALIPER_YEARS = 2


class Checks:
    def __init__(
        self, windows: Windows, pool: Pool, settings: SelfControlledCohortSettings, seed: int
    ) -> None:
        self._pool, self._settings = pool, settings
        eras = windows.eras
        self._users = eras.spans(eras.start, eras.start)
        last = eras.start - 1 - settings.unexposed_time.gap_days
        first = np.maximum(last - LOOK_BACK_DAYS + 1, windows.clear_from)
        self._look_back = eras.spans(*windows.of_used(first, last))
        first, last = windows.unexposed
        self._before_unexposed = eras.spans(np.where(first <= last, -FOREVER, first), first - 1)
        self._non_user_windows = self._lay_on_non_users(windows, seed)

    def _lay_on_non_users(self, windows: Windows, seed: int) -> list[Spans]:
        """Each era's two windows, given to people of its sex and age who never use the target."""
        eras, used = windows.eras, np.flatnonzero(windows.used)
        match_of, matches = self._pool.match(
            self._pool.days_under_study(eras.person[used], eras.start[used]),
            seed,
            controls=min(max(NON_USERS // max(used.size, 1), 1), 10),
            caliper_years=NON_USER_CALIPER_YEARS,
            # Users are dropped afterwards: to search past them would be slow where most are users.
            barred=eras.spans(eras.start, eras.start - 1),
        )
        rows = np.flatnonzero(~self._users.has_any(matches.person))
        rows = rows[np.argsort(matches.person[rows])]
        era = used[match_of[rows]]

        def laid(bounds: Bounds) -> Spans:
            first = np.maximum(bounds[0][era], matches.observed_from[rows])
            last = np.minimum(bounds[1][era], matches.observed_to[rows])
            return Spans(matches.person[rows], first, last, self._users.offsets.size - 1)

        return [laid(windows.exposed), laid(windows.unexposed)]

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
        repeats = max(np.square(later - scale * earlier).sum() / max(independent, 1e-9), 1.0)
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
