"""The ratio between two arms by a Cox, Poisson or logistic model.

Each may be conditional on strata or weighted, and may adjust for covariates under an L1 penalty.
"""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal, Self

import numpy as np
from scipy.sparse import csc_array, csr_array

from ohdsi_lite.core import Estimate, Flags, Floats, Integers
from ohdsi_lite.stats.logistic import ConditionalLogistic, Logistic
from ohdsi_lite.stats.penalised import choose_penalty, penalised_fit, penalised_likelihood
from ohdsi_lite.stats.profile import Likelihood, maximise
from ohdsi_lite.stats.regression import ConditionalPoisson, Cox, Model
from ohdsi_lite.stats.risk_sets import NO_EVENT, RiskSets, cox_sets, grouped_sets, sum_by

Family = Literal["cox", "poisson", "logistic"]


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

    def subset(self, rows: Integers) -> Self:
        columns = {name: v[rows] for name, v in vars(self).items() if isinstance(v, np.ndarray)}
        return replace(self, **columns)  # type: ignore[arg-type]

    def informative_rows(self) -> Integers:
        """A stratum without an event says nothing, and a rare outcome leaves most without."""
        if self.strata is None:
            return np.arange(self.events.size)
        return np.flatnonzero(sum_by(self.strata, self.events)[self.strata])

    def risk_sets(self) -> RiskSets:
        if self.family == "cox":
            return cox_sets(self.days, self.events > 0, self.treated, self.strata, self.weights)
        return grouped_sets(self._groups(), self.treated, *self._events_and_size())

    def informative_events(self) -> tuple[int, int]:
        """The target's and the comparator's events in the risk sets that hold both arms."""
        sets = replace(self.subset(self.informative_rows()), weights=None).risk_sets()
        telling = sets.informative
        if self.family == "logistic":  # where everyone is a case, there are no odds
            telling &= (sets.events < sets.size).any(axis=1)
        comparator, target = sets.events[telling].sum(axis=0)
        return int(target), int(comparator)

    def model(self) -> Model:
        if self.family == "logistic" and self.strata is not None:
            return ConditionalLogistic(self.strata, self.events > 0)
        return self.scored_model()

    def scored_model(self) -> Cox | ConditionalPoisson | Logistic:
        """The models that can take weights, and give each row's share of the score."""
        if self.family == "cox":
            return Cox(self.days, self.events > 0, self.strata, self.weights)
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
    outcomes: Outcomes, covariates: csr_array | None = None, seed: int = 0
) -> Estimate:
    """`covariates` has a row for each of `outcomes`; `seed` draws the folds for their penalty."""
    if not outcomes.events.any():
        return Estimate(reason=NO_EVENT)
    if outcomes.family == "logistic" and outcomes.events.all():
        return Estimate(reason="Everyone has the outcome, so there are no odds to compare.")
    rows = outcomes.informative_rows()
    outcomes = outcomes.subset(rows)
    if outcomes.weights is not None:
        outcomes = replace(outcomes, weights=outcomes.weights / outcomes.weights.mean())
    penalised = None if covariates is None else _penalise(outcomes, covariates[rows].tocsc(), seed)
    likelihood = cache(_likelihood(outcomes, penalised))
    estimate = maximise(likelihood)
    if outcomes.weights is None or estimate.profile is None:
        return estimate

    # Weights are not counts. Rescaled, the likelihood has the curvature of the robust variance,
    # and stays fit for an interval and for pooling (Rao and Scott).
    if estimate.reason is None:
        information, score_variance = sandwich(outcomes, estimate.log_rr, penalised)
        if score_variance < 1e-9 * information:
            return Estimate(reason="There are too few people for a robust variance.")
        scale = information / score_variance
    else:  # the bound rests on the arm that lacks events, and so on its effective size
        lacking = outcomes.weights[outcomes.treated == math.isfinite(estimate.log_ub)]
        scale = float(lacking.sum() / (lacking @ lacking))
    return maximise(lambda log_rr: (scale * likelihood(log_rr)[0], scale * likelihood(log_rr)[1]))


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
    sets = outcomes.risk_sets()
    if outcomes.family != "logistic":
        return sets.likelihood()
    if outcomes.strata is not None:
        return sets.exact_likelihood()
    two_arms = Logistic(sets.events[0], sets.size[0])

    def likelihood(log_rr: float) -> tuple[float, float]:
        value, residual = two_arms.evaluate(np.array([0.0, log_rr]))
        return value, float(residual[1])

    return likelihood
