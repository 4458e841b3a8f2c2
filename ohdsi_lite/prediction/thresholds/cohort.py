"""The people of a threshold analysis, and a model's view of them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ohdsi_lite.core import Floats
from ohdsi_lite.prediction.stats.follow_up import AtHorizon, FollowUp
from ohdsi_lite.prediction.thresholds.stats import ByHorizon, non_event_weight


@dataclass(frozen=True)
class Cohort:
    people: FollowUp
    horizon: float
    prevalence: float | None
    doubt: str | None = None

    @cached_property
    def outcomes(self) -> AtHorizon:
        return AtHorizon(self.people, self.horizon)

    @cached_property
    def exposed(self) -> FollowUp:
        """For comparing rates: those whose hazards add up to the cumulative incidence."""
        return self.people.subdistribution()

    @cached_property
    def non_event_weight(self) -> float:
        return non_event_weight(self.people.event, self.prevalence) if self.prevalence else 1.0

    @cached_property
    def weights(self) -> Floats:
        return np.where(self.people.event, 1.0, self.non_event_weight)

    @cached_property
    def observed_risk(self) -> float:
        return ByHorizon(self.outcomes, np.zeros(len(self.people)), self.weights).risk_between()

    def deaths(self, score: Floats) -> ByHorizon:
        """Its risks are those of dying without the event."""
        return ByHorizon(AtHorizon(self.people.of_death(), self.horizon), score, self.weights)


@dataclass(frozen=True)
class Scored:
    """`score` and `cuts` are the user's values times `sign`, so that higher is always worse."""

    name: str
    score: Floats
    cuts: Floats  # one or two, rising
    rates: tuple[float, ...]  # empty where the cuts were given
    marker: bool
    sign: int
