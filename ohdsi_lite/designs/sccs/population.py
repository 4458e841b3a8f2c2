"""The time under study, and the cases that an outcome picks from it."""

import math
from dataclasses import replace
from datetime import timedelta
from functools import cached_property

import numpy as np
import pandas as pd

from ohdsi_lite.core import Exposure, Flags, Floats, Integers
from ohdsi_lite.designs.common.observed_time import studied_spans
from ohdsi_lite.designs.inputs import StudyData, span_covering
from ohdsi_lite.designs.sccs.intervals import Cases
from ohdsi_lite.designs.sccs.settings import SccsSettings
from ohdsi_lite.designs.settings import EPOCH, SEX_CONCEPTS
from ohdsi_lite.io.digest import seed_from
from ohdsi_lite.stats.events import Events, Spans, count_people
from ohdsi_lite.stats.observation_end import Ends, leaving_hazard, planned
from ohdsi_lite.store.tables import Record


class SeriesPopulation:
    def __init__(self, data: StudyData, settings: SccsSettings, exposure: Exposure) -> None:
        if settings.exposure_period:
            settings = _while_in_use(settings, data.entries(exposure.target))
        self._settings, self._periods = settings, data.periods
        self.seed = seed_from(data.seed, exposure.target.identity)
        if settings.known_sex:
            known = data.periods.gender_concept_id.isin(SEX_CONCEPTS.values())
            data = replace(data, periods=data.periods[known])
        whole_days = round if settings.rounded_ages else math.ceil
        self.spans, self._eligible = (
            studied_spans(data, each, exposure, whole_days)
            for each in (settings, settings.model_copy(update={"washout_days": 0}))
        )
        self._studied, self._in_ages, self._observed = (
            _searchable(each, data.person_ids.size)
            for each in (self.spans, self._eligible, self._periods)
        )
        self._drawn, self._among = data.drawn, data.among
        eligible = self._eligible.person.to_numpy()
        self.people = count_people(eligible[self._drawn[eligible]])
        self._last_day = min(self._periods.end_day.to_numpy().max(initial=0), settings.last_day)

    def cases(self, outcome: Events, exposed: Flags) -> Cases:
        """`exposed` says which spans have time in a window around exposure."""
        events = self._counted(outcome)
        row = self._studied.covering(events.person, events.day)
        if self._settings.max_cases or self._settings.spline_cases:
            row[~np.isin(row, self._sampled(np.unique(row[row >= 0]), exposed))] = -1
        opens = np.diff(row[row >= 0], prepend=-1) != 0
        span, event_case = row[row >= 0][opens], np.cumsum(opens) - 1
        start, end, birth_day = (self.of(k, span) for k in ("start_day", "end_day", "birth_day"))
        return Cases(span, start, end, birth_day, event_case, events.day[row >= 0])

    def _sampled(self, spans: Integers, exposed: Flags) -> Integers:
        """The model compares days within a case, so no choice of whole cases biases it."""
        settings = self._settings
        spans = spans[np.argsort(self._lots[spans])][: settings.max_cases]
        if settings.splines and settings.spline_cases:
            return spans[exposed[spans] | (np.arange(spans.size) < settings.spline_cases)]
        return spans

    @cached_property
    def _lots(self) -> Floats:
        """Drawn for spans and not for cases, so that a positive control keeps its parent's."""
        return np.random.default_rng(self.seed).random(len(self.spans))

    def of(self, column: str, span: Integers) -> Integers:
        return self.spans[column].to_numpy()[span].astype(np.int64)

    def ends(self, cases: Cases) -> Ends:
        """A case is censored if its observation stops early: before the data, the study or its
        ages do, and not with many others' as if by plan."""
        since, until = self.of("observed_from", cases.span), self.of("observed_to", cases.span)
        early, hazard = self._leaving
        period = span_covering(self._periods, self.of("person", cases.span), cases.end)
        censored = (cases.end == until) & early[period]
        return Ends(censored, cases.end - since, since - cases.birth_day, hazard)

    @cached_property
    def _leaving(self) -> tuple[Flags, Floats]:
        """Which observation periods end early, and the hazard of that."""
        start, end = self._periods[["start_day", "end_day"]].to_numpy(np.int64).T
        early = (end < self._last_day) & ~planned(start, end)
        return early, leaving_hazard(np.maximum(np.minimum(end, self._last_day) - start, 0), early)

    def people_with(self, outcome: Events) -> int:
        """During the washout too."""
        seen = self._in_ages.covers(outcome.person, outcome.day)
        return count_people(outcome.person[seen & self._drawn[outcome.person]])

    def attrition(self, outcome: Events, cases: Cases) -> list[Record]:
        settings, counted = self._settings, self._counted(outcome)
        steps = [(f"All events{self._among}", outcome, self._periods)]
        if settings.first_outcome_only:
            steps.append(("First event only", counted, self._periods))
        if not self._eligible[self._periods.columns].equals(self._periods):
            steps.append(("Within the ages, sex, dates and nesting", counted, self._eligible))
        steps.append((f"After {settings.washout_days:,} days observed", counted, self.spans))
        counts = [_head_count(*step) for step in steps]
        if cases.span.size < counts[-1]["cases"]:
            counts.append(_head_count("A random sample", counted, self.spans.iloc[cases.span]))
        return counts

    def _counted(self, outcome: Events) -> Events:
        """A first event is the first ever observed, even if it falls outside the time studied."""
        if not self._settings.first_outcome_only:
            return outcome
        seen = Events(outcome.moments[self._observed.covers(outcome.person, outcome.day)])
        return Events(seen.moments[np.diff(seen.person, prepend=-1) != 0])


def _searchable(spans: pd.DataFrame, people: int) -> Spans:
    person, start, end = (spans[key].to_numpy() for key in ("person", "start_day", "end_day"))
    return Spans(person, start, end, people)


def _while_in_use(settings: SccsSettings, entries: pd.DataFrame) -> SccsSettings:
    if entries.empty:
        return settings
    days = {
        "study_start": max(int(entries.start_day.min()), settings.first_day),
        "study_end": min(int(entries.end_day.max()), settings.last_day),
    }
    return settings.model_copy(update={key: EPOCH + timedelta(day) for key, day in days.items()})


def _head_count(description: str, events: Events, spans: pd.DataFrame) -> Record:
    row = span_covering(spans, events.person, events.day)
    cases = spans.iloc[np.unique(row[row >= 0])]
    return {
        "description": description,
        "subjects": cases.person.nunique(),
        "cases": len(cases),
        "events": np.count_nonzero(row >= 0),
        "days": int((cases.end_day - cases.start_day + 1).sum()),
    }
