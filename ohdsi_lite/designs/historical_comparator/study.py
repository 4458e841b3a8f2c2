"""Users' events against those that earlier rates by age and sex would give."""

import math

import numpy as np

from ohdsi_lite.controls.positive import TimeAtRisk
from ohdsi_lite.core import Diagnostic, Estimate, Exposure, Floats, Integers
from ohdsi_lite.designs.common.checks import (
    count_people,
    describe_restrictions,
    exact_ends,
    power_check,
    ratio_check,
)
from ohdsi_lite.designs.common.observed_time import Eras, ExposedTime, needs_of_eras, studied_spans
from ohdsi_lite.designs.common.pool import shared_pool
from ohdsi_lite.designs.common.windows import NonUsers, StudiedEras
from ohdsi_lite.designs.contract import DiagnosticResults, Effect
from ohdsi_lite.designs.historical_comparator.settings import HistoricalComparatorSettings
from ohdsi_lite.designs.historical_comparator.strata import AgeSexStrata, StratifiedTime, Tally
from ohdsi_lite.designs.inputs import Needs, StudyData
from ohdsi_lite.io.digest import seed_from
from ohdsi_lite.stats.events import FOREVER, NONE, Events, Spans
from ohdsi_lite.stats.ratios import Informative
from ohdsi_lite.stats.risk_sets import RiskSets
from ohdsi_lite.store.tables import Record


class HistoricalComparator:
    def __init__(
        self, data: StudyData, settings: HistoricalComparatorSettings, exposure: Exposure
    ) -> None:
        self.limits, self.settings = data.limits, settings
        eras = Eras(data, settings.time_at_risk, exposure)
        pool = shared_pool(settings, exposure, by_sex=True).value(data)
        restrictions = describe_restrictions(settings, exposure)
        self.studied = studied = StudiedEras(eras, pool, settings, restrictions)
        self.strata = strata = AgeSexStrata(data, settings, eras.start[studied.used])
        period = np.full(eras.start.size, NONE)
        period[studied.used] = strata.period_of
        if settings.history:
            studied.keep(f"Started after {settings.history.end}", period != NONE)

        *history, of_all_users = _unexposed_spans(data, settings, exposure, eras)
        self.users_history, self.others_history = (StratifiedTime(strata, s) for s in history)
        self.all_users_history = StratifiedTime(strata, of_all_users) if data.sample else None
        known = self.users_history.days + self.others_history.days > 0
        row, stratum, _ = strata.pieces(eras.person, *studied.at_risk(), period)
        served = np.bincount(row[known[stratum]], minlength=period.size) > 0
        studied.keep("With time at risk, and a history for that age and sex", served)

        window = studied.at_risk()
        spans = eras.spans(*window)
        self.at_risk = StratifiedTime(strata, spans, period[spans.source])
        non_users = NonUsers(studied, pool, seed_from(data.seed, exposure.target.identity))
        laid = non_users.laid(window)
        self.non_users = StratifiedTime(strata, laid, period[non_users.era[laid.source]])
        self._exposed_time = ExposedTime(eras.person, *window)
        periods = strata.periods[np.unique(period[studied.used])]
        self.people = {
            "target_subjects": count_people(spans.person),
            "comparator_subjects": sum(_people_in(each, periods) for each in history),
        }

    @classmethod
    def needs(
        cls, data: StudyData, settings: HistoricalComparatorSettings, exposure: Exposure
    ) -> Needs:
        return needs_of_eras(data, exposure, pool=shared_pool(settings, exposure, by_sex=True))

    def diagnose(self, *, detailed: bool) -> DiagnosticResults:
        return DiagnosticResults()

    def sample(self, outcome: Events) -> "HistoricalSample":
        first_only = self.settings.first_outcome_only
        return HistoricalSample(self, outcome.firsts() if first_only else outcome)

    def time_at_risk(self, outcome: Events) -> TimeAtRisk:
        first_only = self.settings.first_outcome_only
        return self._exposed_time.time_at_risk(outcome, first_outcome_only=first_only)


def _unexposed_spans(
    data: StudyData, settings: HistoricalComparatorSettings, exposure: Exposure, eras: Eras
) -> list[Spans]:
    """Users' time before their first era, and everybody else's. No effect can reach either.

    Of a sample, only the users who were drawn are part of the history. The last is that of all.
    """
    undated = settings.model_copy(update={"study_start": None, "study_end": None})
    spans = studied_spans(data, undated, exposure)
    person, start, end = spans[["person", "start_day", "end_day"]].to_numpy(np.int64).T
    began = np.full(data.person_ids.size, FOREVER)
    began[eras.person[eras.is_first]] = eras.start[eras.is_first]
    end, user = np.minimum(end, began[person] - 1), began[person] < FOREVER
    groups = user & data.drawn[person], ~user, user
    return [Spans(person[rows], start[rows], end[rows], began.size) for rows in groups]


def _people_in(spans: Spans, periods: Integers) -> int:
    inside = np.zeros(spans.person.size, bool)
    for first, last in periods:
        inside |= (spans.start <= last) & (spans.end >= first)
    return count_people(spans.person[inside])


def _compared(later: Tally, earlier: Tally) -> RiskSets:
    """Given a stratum's events, their split is binomial whatever its rate. So the error in the
    earlier rates is in the likelihood, and a rate of zero is no special case."""
    both = (later.days > 0) & (earlier.days > 0)
    return RiskSets(
        *(np.column_stack(pair) * both[:, None] for pair in zip(earlier, later, strict=True))
    )


class HistoricalSample:
    def __init__(self, study: HistoricalComparator, events: Events) -> None:
        self._study, self._events = study, events
        self._users, self._others = map(self._tally, (study.users_history, study.others_history))
        self._sets = _compared(self._tally(study.at_risk), self._users.plus(self._others))
        events_in, size = self._sets.events.sum(axis=1), self._sets.size
        chance = _ratio(size[:, 1], size.sum(axis=1))
        self._informative = Informative.among(np.repeat(chance, events_in.astype(np.int64)))

    def _tally(self, time: StratifiedTime) -> Tally:
        return time.tally(self._events, first_only=self._study.settings.first_outcome_only)

    def diagnose(self, *, detailed: bool) -> DiagnosticResults:
        study = self._study
        power = power_check(self._informative, study.limits, exact_test=True)
        return DiagnosticResults(
            diagnostics=[self._time_trend(), self._earlier_rate(), power],
            counts=study.people,
            tables={"attrition": study.studied.attrition} if detailed else {},
            not_estimable=study.studied.not_estimable,
        )

    def estimate(self, *, detailed: bool) -> Effect:
        events, days = self._sets.events.sum(axis=0), self._sets.size.sum(axis=0)
        counts = {
            f"{arm}_{name}": int(totals[column])
            for column, arm in enumerate(("comparator", "target"))
            for name, totals in (("outcomes", events), ("informative", events), ("days", days))
        }
        estimate = self._informative.widened_for_a_thin_side(self._sets.estimate(), int(events[1]))
        return Effect(estimate, counts, {"expected_events": self._by_age()} if detailed else {})

    def _by_age(self) -> list[Record]:
        strata, (earlier, observed), (history, days) = (
            self._study.strata,
            self._sets.events.T,
            self._sets.size.T,
        )
        columns = np.stack([observed, days, earlier, history, _ratio(earlier, history) * days])
        summed = columns.reshape(5, *strata.shape).sum(axis=(1, 2)).T
        names = ("events", "days", "history_events", "history_days")
        return [
            {"from_months": round(12 * age), "expected": float(row[-1])}
            | dict(zip(names, map(int, row), strict=False))
            for age, row in zip(strata.ages, summed, strict=True)
            if row[1]
        ]

    def _time_trend(self) -> Diagnostic:
        """The design's own ratio in non-users: what season, trend and coding alone give."""
        study, limit = self._study, self._study.settings.max_time_trend_ratio
        if study.studied.used.any() and not study.non_users.spans.person.size:
            return Diagnostic.not_evaluated("time_trend", limit, "No non-user matches a user.")
        # A non-user may match several eras; their events then count for fewer.
        times = study.non_users.spans.times_covered(self._events.person, self._events.day)
        repeats = max(float(times @ times) / max(times.sum(), 1), 1.0)
        events, days = self._tally(study.non_users)
        return ratio_check(
            "time_trend",
            _compared(Tally(events / repeats, days / repeats), self._others).estimate(),
            limit,
            "In non-users of the same age and sex, the rate on users' days at risk over that in "
            "the history",
        )

    def _earlier_rate(self) -> Diagnostic:
        """Users who were already at higher or lower risk than the history that they are part of."""
        every = self._study.all_users_history
        sets = _compared(self._tally(every) if every else self._users, self._others)
        ratio = sets.estimate()
        if ratio.profile is not None:
            weight = self._study.at_risk.days * sets.size.all(axis=1)
            share = _ratio(self._users.days, self._users.days + self._others.days)
            own = weight @ share / max(weight.sum(), 1)
            ends = exact_ends(ratio)
            peak = math.copysign(math.inf, sum(ends)) if ratio.reason else ratio.log_rr
            # From users over the others, to users over both together.
            with np.errstate(divide="ignore"):
                shrunk = -np.log(own + (1 - own) * np.exp(-np.array([peak, *ends])))
            ratio = Estimate(*shrunk.tolist())
        return ratio_check(
            "earlier_rate",
            ratio,
            self._study.settings.max_earlier_rate_ratio,
            "In the history, the rate of those who later used the target over everybody's of the "
            "same age and sex",
        )


def _ratio(top: Floats, bottom: Floats) -> Floats:
    """Of events or days. A stratum without days has neither."""
    return top / np.maximum(bottom, 1)
