"""The ratio between two arms by a Cox, Fine-Gray, Poisson or logistic model.

Each may be conditional on strata or weighted, and may adjust for covariates under an L1 penalty.
A hazard ratio is also tested for drift during follow-up.
"""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal, Self

import numpy as np
from scipy.sparse import csc_array, csr_array

from ohdsi_lite.core import Estimate, Flags, Floats, Integers, remembered
from ohdsi_lite.stats.penalised import choose_penalty, penalised_fit, penalised_likelihood
from ohdsi_lite.stats.power import ArmWeights, Power
from ohdsi_lite.stats.profile import NO_COMPARISON, Likelihood, find_peak, maximise
from ohdsi_lite.stats.regression import (
    ConditionalLogistic,
    ConditionalPoisson,
    Cox,
    Logistic,
    Model,
)
from ohdsi_lite.stats.risk_sets import (
    NO_EVENT,
    EventTimes,
    RiskSets,
    SubdistributionTimes,
    counted_cox_sets,
    cox_sets,
    grouped_sets,
    sum_by,
)
from ohdsi_lite.stats.survival import staying

Family = Literal["cox", "poisson", "logistic"]

_NUDGE = 0.01
# The test of drift rests on a normal approximation, which takes some events in each arm.
MIN_EVENTS = 5


@dataclass(frozen=True)
class Outcomes:
    """A row for each entry that is compared. It may have strata or weights, but not both."""

    family: Family
    treated: Flags
    # At most 1, unless the family is Poisson.
    events: Integers
    # Up to the first event for Cox, and all of the time at risk for Poisson.
    days: Integers | Floats
    # Rows that are not independent, such as those of one person, share a number.
    cluster: Integers
    strata: Integers | None = None
    weights: Floats | None = None
    # These make a Cox model Fine and Gray's: see `with_deaths`.
    died: Flags | None = None
    followed: Floats | None = None

    def with_deaths(self, died: Flags) -> Self:
        """Those who `died` without the event stay at risk. Censoring is that of all, unweighted."""
        ended = died | (self.events > 0)
        return replace(self, died=died, followed=staying(self.days, ~ended, first=ended))

    def event_times(self) -> EventTimes:
        people = self.days, self.events > 0, self.strata
        if self.died is None or self.followed is None:
            return EventTimes.of(*people)
        return SubdistributionTimes.with_deaths(*people, self.died, self.followed)

    def subset(self, rows: Integers) -> Self:
        columns = {name: v[rows] for name, v in vars(self).items() if isinstance(v, np.ndarray)}
        return replace(self, **columns)  # type: ignore[arg-type]

    def informative_rows(self) -> Integers:
        """A stratum without an event says nothing, and a rare outcome leaves most without."""
        if self.strata is None:
            return np.arange(self.events.size)
        return np.flatnonzero(sum_by(self.strata, self.events)[self.strata])

    @property
    def _is_plain_cox(self) -> bool:
        return self.family == "cox" and self.died is None and self.days.dtype.kind == "i"

    def risk_sets(self) -> RiskSets:
        if self.weights is None and self._is_plain_cox:
            days = self.days.astype(np.int64, copy=False)
            return counted_cox_sets(days, self.events, self.treated, self.strata)
        if self.family == "cox":
            return cox_sets(self.event_times(), self.events > 0, self.treated, self.weights)
        return grouped_sets(self._groups(), self.treated, *self._events_and_size())

    @remembered
    def counted_sets(self) -> RiskSets:
        """The risk sets that hold both arms and an event, without weights."""
        spares_work = self.strata is not None and not self._is_plain_cox
        rows = self.subset(self.informative_rows()) if spares_work else self
        sets = (rows if self.weights is None else replace(rows, weights=None)).risk_sets()
        telling = sets.informative
        if self.family == "logistic":  # where everyone is a case, there are no odds
            telling &= (sets.events < sets.size).any(axis=1)
        return RiskSets(sets.events.compress(telling, 0), sets.size.compress(telling, 0))

    def informative_events(self) -> tuple[int, int]:
        """The target's and the comparator's."""
        comparator, target = (arm.sum() for arm in self.counted_sets.events.T)
        return int(target), int(comparator)

    def power(self) -> Power:
        """From each risk set's events in both arms together, so it does not look at the effect."""
        sets = self.counted_sets
        events, size = (each[:, 0] + each[:, 1] for each in (sets.events, sets.size))
        if not events.size:
            return Power(0.0, 0.5)
        if self.family == "logistic":  # a common outcome runs short of people without it
            events = events * (size - events) / (size - 1)
        return Power.of_sets(events, sets.size[:, 1] / size, *self.arm_weights[::-1])

    @remembered
    def arm_weights(self) -> list[ArmWeights]:
        """The comparator's and the target's, as in the columns of a risk set."""
        if self.weights is None:
            return [ArmWeights(), ArmWeights()]
        time = np.ones(self.days.size) if self.family == "logistic" else self.days
        return [ArmWeights.of(self.weights, 1.0 * time * (self.treated == arm)) for arm in (0, 1)]

    def model(self) -> Model:
        if self.family == "logistic" and self.strata is not None:
            return ConditionalLogistic(self.strata, self.events > 0)
        return self.scored_model()

    def scored_model(self) -> Cox | ConditionalPoisson | Logistic:
        """The models that can take weights, and give each row's share of the score."""
        if self.family == "cox":
            return Cox(self.event_times(), self.events > 0, self.weights)
        if self.family == "poisson":
            return ConditionalPoisson(self._groups(), *self._events_and_size())
        return Logistic(*self._events_and_size())

    def _groups(self) -> Integers:
        return np.zeros(self.events.size, np.int64) if self.strata is None else self.strata

    def _events_and_size(self) -> tuple[Floats, Floats]:
        weights = np.ones(self.events.size) if self.weights is None else self.weights
        return weights * self.events, weights * self.days if self.family == "poisson" else weights


@dataclass(frozen=True)
class Penalised:
    covariates: csc_array
    penalty: float


def estimate_ratio(
    outcomes: Outcomes, covariates: csr_array | None = None, seed: int = 0, *, robust: bool = True
) -> Estimate:
    """`covariates` has a row for each of `outcomes`; `seed` draws the folds for their penalty.

    Unless the interval is `robust`, it takes the weights for counts.
    """
    if not outcomes.events.any():
        return Estimate(reason=NO_EVENT)
    if outcomes.family == "logistic" and outcomes.events.all():
        return Estimate(reason="Everyone has the outcome, so there are no odds to compare.")
    if not outcomes.counted_sets.events.size:
        return Estimate(reason=NO_COMPARISON)
    if outcomes.weights is not None and robust:
        outcomes = replace(outcomes, weights=outcomes.weights / outcomes.weights.mean())
    penalised = None
    if covariates is not None:
        rows = outcomes.informative_rows()
        outcomes = outcomes.subset(rows)
        penalised = _penalise(outcomes, covariates[rows].tocsc(), seed)
    if outcomes.weights is None and penalised is None and outcomes.family != "logistic":
        return outcomes.counted_sets.estimate()
    if outcomes.weights is None or not robust:
        return maximise(_likelihood(outcomes, penalised))
    return maximise(_effective_likelihood(outcomes, outcomes.weights, penalised))


def _effective_likelihood(
    outcomes: Outcomes, weights: Floats, penalised: Penalised | None
) -> Likelihood:
    """Weights are not counts, so each arm's are rescaled until they sum to its effective events.

    An arm that rests on a few heavy people then skews the likelihood as an arm of a few events
    would. The peak stays at the weighted estimate, and the curvature follows the robust variance.
    """
    cases, arm = np.flatnonzero(outcomes.events), outcomes.treated.astype(np.int64)
    weighted = weights[cases] * outcomes.events[cases]
    totals, squares = (sum_by(arm[cases], w, 2) for w in (weighted, weighted * weights[cases]))
    # Events that come together, as in one person, count for less than their number.
    together = sum_by(2 * outcomes.cluster[cases] + arm[cases], weighted)
    clustering = together @ together / squares.sum()
    units = map(ArmWeights.unit, outcomes.arm_weights, totals / clustering, squares / clustering)
    unit = clustering * np.array(list(units))
    rescaled = weights / unit[arm]
    scale, shift = float(rescaled.mean()), 0.0
    at = cache(_likelihood(replace(outcomes, weights=rescaled / scale), penalised))

    log_rr = find_peak(cache(_likelihood(outcomes, penalised)))
    if math.isfinite(log_rr) and math.isfinite(peak := find_peak(at)):
        shift = peak - log_rr
        modelled = 2 * _NUDGE / (scale * (at(peak - _NUDGE)[1] - at(peak + _NUDGE)[1]))
        information, score_variance = sandwich(outcomes, log_rr, penalised)
        allowance = (unit / totals).sum() / (clustering * squares / totals**2).sum()
        robust = allowance * score_variance / information**2
        # Few residuals are too small, so they can narrow the interval only by degrees.
        fewest = (totals / unit).min()
        scale *= modelled / max(robust, (fewest * robust + modelled) / (fewest + 1))
    return lambda x: (scale * at(x + shift)[0], scale * at(x + shift)[1])


def sandwich(
    outcomes: Outcomes, log_rr: float, penalised: Penalised | None = None
) -> tuple[float, float]:
    """The information on the log ratio and its score's variance: robust variance = 2nd / 1st^2."""
    model, term = outcomes.scored_model(), outcomes.treated.astype(np.float64)
    predictor: Floats = log_rr * term
    if penalised:
        covariates, penalty = penalised.covariates, penalised.penalty
        predictor, used = penalised_fit(model, predictor, covariates, penalty)
        terms = np.column_stack([term, covariates[:, used].toarray()])
        joint = model.information(predictor, terms)
        # Only the part of the treatment that the covariates do not explain informs its ratio.
        term = term - terms[:, 1:] @ np.linalg.lstsq(joint[1:, 1:], joint[1:, 0], rcond=1e-10)[0]
    scores = sum_by(outcomes.cluster, model.scores(predictor, term))
    return model.information(predictor, term[:, None]).item(), float(scores @ scores)


def _penalise(outcomes: Outcomes, covariates: csc_array, seed: int) -> Penalised | None:
    """None where no covariate helps to predict the outcome."""
    covariates = covariates[:, np.flatnonzero(np.diff(covariates.indptr))].astype(np.float64)
    penalty = choose_penalty(
        lambda rows: outcomes.subset(rows).model(),
        outcomes.treated.astype(np.float64),
        covariates,
        groups=outcomes.cluster,
        events=outcomes.events,
        seed=seed,
    )
    return Penalised(covariates, penalty) if math.isfinite(penalty) else None


def _likelihood(outcomes: Outcomes, penalised: Penalised | None) -> Likelihood:
    if penalised:
        exposure = outcomes.treated.astype(np.float64)
        return penalised_likelihood(
            outcomes.model(), exposure, penalised.covariates, penalised.penalty
        )
    sets = outcomes.counted_sets if outcomes.weights is None else outcomes.risk_sets()
    if outcomes.family != "logistic":
        return sets.likelihood()
    if outcomes.strata is not None:
        return sets.exact_likelihood()
    two_arms = Logistic(sets.events[0], sets.size[0])

    def likelihood(log_rr: float) -> tuple[float, float]:
        value, residual = two_arms.evaluate(np.array([0.0, log_rr]))
        return value, float(residual[1])

    return likelihood


@dataclass(frozen=True)
class Drift:
    # Roughly how much the log hazard ratio changes from the first event to the last.
    change: float
    p: float


def hazard_ratio_drift(outcomes: Outcomes) -> Drift | None:
    """Grambsch and Therneau's score test on the rank of event times; None with too few events.

    lifelines' form of it takes weights for counts, and is slow on matched sets.
    """
    treated, event = outcomes.treated, outcomes.events > 0
    if np.bincount(treated[event], minlength=2).min() < MIN_EVENTS:
        return None
    sets = outcomes.risk_sets()
    estimate = sets.estimate()
    if estimate.reason:
        return None
    # The cases alone make the same sets, in the same order.
    cases = outcomes.subset(np.flatnonzero(event))
    set_day, set_events = np.empty(len(sets.events)), sets.events[:, 0] + sets.events[:, 1]
    set_day[EventTimes.of(cases.days, cases.events > 0, cases.strata).last_set] = cases.days
    if np.ptp(set_day[sets.informative]) == 0:
        return None

    raised = math.exp(estimate.log_rr) * sets.size[:, 1]
    share = raised / (raised + sets.size[:, 0])
    variance = set_events * share * (1 - share)
    ordered = np.sort(cases.days)
    earlier, so_far = np.searchsorted(ordered, set_day), np.searchsorted(ordered, set_day, "right")
    rank = (earlier + so_far) / (2 * ordered.size)
    rank -= np.average(rank, weights=variance)
    score = rank @ (sets.events[:, 1] - set_events * share)
    information = score_variance = rank**2 @ variance
    if outcomes.weights is not None:
        exposure = treated.astype(np.float64)
        model = Cox(outcomes.event_times(), event, outcomes.weights)
        scores = sum_by(outcomes.cluster, model.scores(estimate.log_rr * exposure, exposure, rank))
        score_variance = scores @ scores
    return Drift(float(score / information), math.erfc(abs(score) / math.sqrt(2 * score_variance)))
