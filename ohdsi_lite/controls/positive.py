"""Positive controls: a negative control's events, plus synthetic ones while on the target."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from typing import Literal

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from ohdsi_lite.controls.settings import ControlSettings
from ohdsi_lite.core import Flags, Floats, Integers, remembered
from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.io.digest import seed_from
from ohdsi_lite.stats import lasso
from ohdsi_lite.stats.events import Events, Held, Windows, moments, numbered
from ohdsi_lite.stats.injection import inject_cases, inject_counts, inject_first_events, is_close
from ohdsi_lite.store.tables import Tables

_CORRECTIONS = 8
_FEWEST_SAMPLED, _SAMPLED_A_CASE = 4_000, 3

Form = Literal["survival", "count", "odds"]


@dataclass(frozen=True)
class TimeAtRisk:
    """An analysis's own risk windows for one outcome, a row for each row of its covariates."""

    person: Integers
    start_day: Integers
    end_day: Integers
    # Rows in the analysis for this outcome: the rate model learns from these.
    included: Flags
    # Rows on the target: only these get events.
    exposed: Flags
    # Survival where the analysis stops at the first event, count where it counts them all, and
    # odds where it asks only whether there was one.
    form: Form
    # The same windows, if they are at hand.
    listed: Windows | None = None

    @remembered
    def windows(self) -> Windows:
        return self.listed or Windows(self.person, self.start_day, self.end_day)

    def observed(self, events: Events) -> tuple[Integers, Integers]:
        """Each row's events and days, as the analysis counts them."""
        held = self._counted(self.windows.holding(events))
        found = held._replace(events=held.events * self.included[held.window]).among(
            self.windows.days
        )
        return found.count, found.survival_days

    def _counted(self, held: Held) -> Held:
        count = held.events if self.form == "count" else np.minimum(held.events, 1)
        days = held.survival_days if self.form == "survival" else self.windows.days[held.window]
        return held._replace(events=count, survival_days=days)

    @remembered
    def injectable(self) -> Integers:
        return np.flatnonzero(self.included & self.exposed)

    @remembered
    def _injectable_days(self) -> int:
        return int(self.windows.days[self.injectable].sum())

    def target_rate(self, events: Events) -> float:
        """Events a day, or in the odds form cases for each row that has no event."""
        rows, _, count, days = self._counted(self.windows.holding(events))
        on_target = self.included[rows] & self.exposed[rows]
        if self.form == "odds":
            against = self.injectable.size - int(on_target.sum())
        else:
            against = self._injectable_days - int((self.windows.days[rows] - days) @ on_target)
        return float(count @ on_target / max(against, 1))

    def off_target(self, events: Events) -> Held:
        held = self.windows.holding(events)
        kept = self.included[held.window] & ~self.exposed[held.window]
        return Held(*(column[kept] for column in held))


@dataclass(frozen=True, eq=False)
class RiskWindows:
    """The times at risk of cohort entries, before any outcome is looked at."""

    person: Integers
    index_day: Integers
    start_day: Integers
    end_day: Integers
    # An outcome from this day until the window starts takes the entry out.
    prior_from: Integers
    form: Form

    @classmethod
    def joined(cls, parts: Iterable["RiskWindows"]) -> "RiskWindows":
        """Each entry once, with its longest window, whatever the order of the parts."""
        whole, *_ = every = list(parts)
        names = [field.name for field in fields(cls) if field.name != "form"]
        person, day, start, end, prior = columns = [
            np.concatenate([getattr(part, name) for part in every]) for name in names
        ]
        entry = moments(person, day)
        order = np.lexsort((prior, start, start - end, entry))
        kept = order[np.diff(entry[order], prepend=-1) != 0]
        person, day, start, end, prior = (column[kept] for column in columns)
        return cls(person, day, start, end, prior, whole.form)

    @property
    def entries(self) -> Integers:
        return moments(self.person, self.index_day)

    @remembered
    def _listed(self) -> tuple[Windows, Windows]:
        """The time before each window, and the window."""
        before = Windows(self.person, self.prior_from, self.start_day - 1)
        return before, Windows(self.person, self.start_day, self.end_day)

    def rate_model(self, outcome: Events, seed: int) -> "RateModel":
        before, windows = self._listed
        included = windows.days > 0
        included[before.holding(outcome).window] = False
        at_risk = TimeAtRisk(
            self.person, self.start_day, self.end_day, included, included, self.form, windows
        )
        return RateModel(*at_risk.observed(outcome), included, seed)


@dataclass(frozen=True)
class PositiveControl:
    injected: Events
    achieved_rr: float
    model_covariates: int


# Each row's events a day, and the number of covariates that predict them.
Rates = tuple[Floats, int]


@dataclass(frozen=True)
class RateModel:
    """The exposure has no effect on a negative control, so all arms inform its rate."""

    count: Integers
    days: Integers | Floats
    included: Flags
    seed: int

    @property
    def cache_key(self) -> list[object]:
        """All of it, in a quarter of the bytes."""
        cases = np.flatnonzero(self.count > 0)
        days = self.days.astype(np.int32) if self.days.dtype.kind == "i" else self.days
        return [cases, self.count[cases], days, np.packbits(self.included), self.seed]

    def fit(self, design: lasso.DesignMatrix) -> Tables:
        fit = lasso.cross_validate(
            design,
            self.count.astype(np.float64),
            family="poisson",
            offset=np.log(np.maximum(self.days, 1)),
            included=self.included,
            seed=self.seed,
        )
        used = np.flatnonzero(fit.coefficients)
        return {
            "terms": pd.DataFrame({"column": used, "coefficient": fit.coefficients[used]}),
            "model": pd.DataFrame({"intercept": [fit.intercept]}),
        }

    def fit_to_sample(self, by_row: csr_array) -> Tables:
        """To every case and a sample of the others, whose days stand for those of them all."""
        cases, others = (
            np.flatnonzero(self.included & x) for x in (self.count > 0, self.count == 0)
        )
        size = min(max(_FEWEST_SAMPLED, _SAMPLED_A_CASE * cases.size), others.size)
        drawn = np.random.default_rng(self.seed).choice(others, size, replace=False)
        rows = np.sort(np.append(cases, drawn))
        weight = self.days[others].sum() / max(self.days[drawn].sum(), 1)
        days = self.days[rows] * np.where(self.count[rows] > 0, 1, weight)
        sample = RateModel(self.count[rows], days, self.included[rows], self.seed)
        return sample.fit(lasso.DesignMatrix(by_row[rows].tocsc()))

    def rates(self, design: lasso.DesignMatrix, fitted: Tables | None = None) -> Rates:
        fitted = fitted or self.fit(design)
        coefficients = np.zeros(design.n_columns)
        coefficients[fitted["terms"].column] = fitted["terms"].coefficient
        predictor = fitted["model"].intercept.item() + design.times(coefficients)
        return np.exp(predictor), len(fitted["terms"])


class Synthesizer:
    """Makes the positive controls of one negative control in one analysis."""

    def __init__(
        self,
        time_at_risk: Callable[[Events], TimeAtRisk],
        parent: Events,
        settings: ControlSettings,
        predict: Callable[[RateModel], Rates],
        seed: int,
    ) -> None:
        self._time_at_risk, self._parent = time_at_risk, parent
        self._settings, self._predict, self._seed = settings, predict, seed
        self.windows = time_at_risk(parent)
        self._count, self._days = self.windows.observed(parent)
        rows = self.windows.injectable
        self._target_count, self._target_days = self._count[rows], self._days[rows]
        self.observed_events = int(self._target_count.sum())

    def synthesize(self, rr: float) -> PositiveControl:
        """Raise the target's rate by `rr`, as measured by the analysis itself.

        Where a person has several windows, an event in one can change another. Then the first aim
        misses, and it is corrected.
        """
        (rates, non_zero), aim = self._target_rates, rr
        for _ in range(_CORRECTIONS):
            injected = self._draw(rates, aim, np.random.default_rng(seed_from(self._seed, rr)))
            events = self._parent.plus(injected)
            achieved = self._time_at_risk(events).target_rate(events) / self._rate_before
            if is_close(achieved, rr, self.observed_events):
                return PositiveControl(injected, achieved, non_zero)
            aim = 1 + (aim - 1) * min((rr - 1) / max(achieved - 1, 1e-9), 1.5)
        raise NotEstimableError(
            f"The time at risk has no room for a ratio of {rr:g}; it reached {achieved:.2f}."
        )

    @remembered
    def _rate_before(self) -> float:
        return self.windows.target_rate(self._parent)

    @remembered
    def _target_rates(self) -> Rates:
        rates, non_zero = self._predict(self._rate_model())
        return rates[self.windows.injectable], non_zero

    def _rate_model(self) -> RateModel:
        to_model, to_inject = (
            self._settings.min_events_to_model,
            self._settings.min_events_to_inject,
        )
        if self._count.sum() < to_model:
            raise NotEstimableError(f"Too rare: modelling its rate takes {to_model} events.")
        if self.observed_events < to_inject:
            raise NotEstimableError(f"Too rare: injection takes {to_inject} events on the target.")
        return RateModel(self._count, self._days, self.windows.included, self._seed)

    def _draw(self, rates: Floats, rr: float, rng: np.random.Generator) -> Events:
        at_risk, rows, days = self.windows, self.windows.injectable, self._target_days
        if at_risk.form == "survival":
            new = inject_first_events(rates, days, self._target_count > 0, rr, rng)
        elif at_risk.form == "odds":
            new = inject_cases(rates, days, self._target_count > 0, rr, rng)
        else:
            places = numbered(rows, at_risk.person.size)
            held = at_risk.windows.holding(self._parent).renumbered(places)
            real = self._parent.in_windows(held, at_risk.start_day[rows])
            new = inject_counts(rates, days, real, rr, rng)
        rows = rows[new.person]
        injected = Events.of(at_risk.person[rows], at_risk.start_day[rows] + new.day)
        return injected.without(at_risk.off_target(injected))
