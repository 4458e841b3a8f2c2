"""Positive controls: a negative control's events, plus synthetic ones while on the target."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from ohdsi_lite.controls.settings import ControlSettings
from ohdsi_lite.core import Flags, Floats, Integers, remembered
from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.io.digest import seed_from
from ohdsi_lite.stats import lasso
from ohdsi_lite.stats.events import Events, moments
from ohdsi_lite.stats.injection import inject_cases, inject_counts, inject_first_events, is_close
from ohdsi_lite.store.tables import Tables

_CORRECTIONS = 8
_FEWEST_SAMPLED, _SAMPLED_A_CASE = 4_000, 3
_ALL = slice(None)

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

    def observed(self, events: Events, rows: Integers | slice = _ALL) -> tuple[Integers, Integers]:
        """Each row's events and days, as the analysis counts them."""
        person, start, end = self.of(rows)
        found = events.within(person, start, end)
        count = found.count if self.form == "count" else np.minimum(found.count, 1)
        days = found.survival_days if self.form == "survival" else end - start + 1
        return count * self.included[rows], days

    def of(self, rows: Integers | slice) -> tuple[Integers, Integers, Integers]:
        return self.person[rows], self.start_day[rows], self.end_day[rows]

    @remembered
    def injectable(self) -> Integers:
        return np.flatnonzero(self.included & self.exposed)

    def target_rate(self, events: Events) -> float:
        """Events a day, or in the odds form cases for each row that has no event."""
        count, days = self.observed(events, self.injectable)
        against = np.count_nonzero(count == 0) if self.form == "odds" else days.sum()
        return float(count.sum() / max(against, 1))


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
        names = [name for name in vars(whole) if name != "form"]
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

    def rate_model(self, outcome: Events, seed: int) -> "RateModel":
        prior = outcome.within(self.person, self.prior_from, self.start_day - 1).count
        included = (prior == 0) & (self.end_day >= self.start_day)
        at_risk = TimeAtRisk(
            self.person, self.start_day, self.end_day, included, included, self.form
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
        self.observed_events = int(self._count[self.windows.injectable].sum())
        self._rate_before = self.windows.target_rate(parent)
        self._on_target = self.windows.of(self.windows.injectable)
        self._off_target = self.windows.of(
            np.flatnonzero(self.windows.included & ~self.windows.exposed)
        )
        # Not a cached_property: before Python 3.12, that lets one thread at a time fit a model.
        self._rates: Rates | None = None

    def synthesize(self, rr: float) -> PositiveControl:
        """Raise the target's rate by `rr`, as measured by the analysis itself.

        Where a person has several windows, an event in one can change another. Then the first aim
        misses, and it is corrected.
        """
        self._rates = rates, non_zero = self._rates or self._predict(self._rate_model())
        aim = rr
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
        windows, rows = self.windows, self.windows.injectable
        person, start, end = self._on_target
        if windows.form == "survival":
            had_event = self._count[rows] > 0
            new = inject_first_events(rates[rows], self._days[rows], had_event, rr, rng)
        elif windows.form == "odds":
            new = inject_cases(rates[rows], self._days[rows], self._count[rows] > 0, rr, rng)
        else:
            real = self._parent.by_window(person, start, end)
            new = inject_counts(rates[rows], self._days[rows], real, rr, rng)
        injected = Events.of(person[new.person], start[new.person] + new.day)
        return injected.outside(*self._off_target)
