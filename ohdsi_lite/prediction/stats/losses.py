"""Loss to follow-up that depends on who people are: finding it, and strata in which it does not."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc, ndtri

from ohdsi_lite.core import Floats, Integers
from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.prediction.stats.cox import CoxModel
from ohdsi_lite.prediction.stats.discrimination import Ranking
from ohdsi_lite.prediction.stats.follow_up import AtHorizon, FollowUp
from ohdsi_lite.prediction.stats.performance import brier
from ohdsi_lite.prediction.stats.predictions import linear
from ohdsi_lite.stats.intervals import Measure

# Of the score tests on the risks alone, and on covariates, which can be many.
RISK_P, COVARIATE_P = 0.01, 0.001
MOST_STRATA = 20
FEWEST_FOLLOWED = 10  # of a stratum, those whom loss alone would leave at the horizon
# A log hazard ratio for one SD. A column that foretells loss better was written after the start.
GIVEAWAY = 2


class Stratified(NamedTuple):
    outcomes: AtHorizon
    p: float  # of the score test that loss is the same for all
    unseen: float  # the share of people, those most often lost, too few of whom are followed


class Losses:
    """Cox's model of being lost before the horizon."""

    def __init__(self, outcomes: AtHorizon) -> None:
        self._outcomes, people = outcomes, outcomes.follow_up
        self.lost = ~outcomes.case & ~outcomes.control
        # Whoever has the event at a time cannot be seen to be lost at it, so they leave first.
        turn = np.minimum(people.step, people.step[self.lost].max(initial=0) + 1)
        self._turns = FollowUp(1.0 * turn, self.lost)

    def could_follow_from(self, column: Floats) -> bool:
        """Whether the column predicts loss, as something known at the start might."""
        try:
            cox = CoxModel(self._turns, _scores(column)[None, :])
            return _p(cox) < COVARIATE_P and abs(cox.fit().coefficients[0]) < GIVEAWAY
        except NotEstimableError:
            return False

    def within_strata(
        self, scores: Sequence[Floats], covariates: Sequence[Floats] = ()
    ) -> Stratified | None:
        """With censoring estimated among people alike in their hazard of loss, if that differs."""
        if not self.lost.any():
            return None
        own = np.array([_scores(score) for score in scores])
        own = np.vstack([own, own**2])  # those at both ends may leave sooner
        sets = [(np.vstack([own, *map(_scores, covariates)]), COVARIATE_P)] if covariates else []
        fits = [(self._cox(terms), level) for terms, level in [*sets, (own, RISK_P)]]
        passed = [p for (cox, _), level in fits if (p := _p(cox)) < level]
        if not passed:
            return None
        cox, terms = fits[0][0]
        try:
            coefficients = cox.fit().coefficients
        except NotEstimableError:  # some are never lost; the first step still ranks people
            coefficients = cox.derivatives(np.zeros(len(terms)))[1]
        people = self._outcomes.follow_up
        stratum, unseen = self._strata(linear(coefficients, terms))
        stratified = FollowUp(people.time, people.event, people.death, stratum)
        return Stratified(AtHorizon(stratified, self._outcomes.horizon), min(passed), unseen)

    def _cox(self, terms: Floats) -> tuple[CoxModel, Floats]:
        """On principal components, as the square of a yes or no is no new term."""
        spread, axes = np.linalg.eigh(np.cov(terms))
        axes = axes[:, spread > 1e-6] / np.sqrt(spread[spread > 1e-6])
        terms = np.array([linear(axis, terms) for axis in axes.T]).reshape(-1, terms.shape[1])
        return CoxModel(self._turns, terms), terms

    def _strata(self, hazard: Floats) -> tuple[Integers, float]:
        """Numbered from the most often lost. One with too few followed joins the next."""
        count = min(round(hazard.size ** (1 / 3)), MOST_STRATA)
        cuts = np.quantile(hazard, np.arange(1, count) / count)
        # People tied at a cut stand apart from both sides, as a rare class needs.
        tied = cuts[:-1][np.diff(cuts) == 0]
        band = np.searchsorted(cuts, hazard) + np.searchsorted(tied, hazard, side="right")
        stratum, number, unseen = np.zeros(hazard.size, np.int64), 0, 0.0
        waiting = np.zeros(hazard.size, bool)
        for each in np.unique(band)[::-1]:
            waiting |= band == each
            people = self._outcomes.follow_up.take(waiting)
            chance = people.uncensored[np.searchsorted(people.times, self._outcomes.horizon)]
            if chance * len(people) >= FEWEST_FOLLOWED:
                stratum[waiting], number, waiting[:] = number, number + 1, False
            elif not number:
                unseen = float(waiting.mean())
        stratum[waiting] = max(number - 1, 0)
        return stratum, unseen


def largest_shift(
    before: AtHorizon, after: AtHorizon, scores: Sequence[Floats], risks: Sequence[Floats]
) -> float:
    """Of the observed risk, and each AUC and Brier score, in standard errors."""
    people = before.follow_up
    observed = Measure(before.observed, lambda: people.risk_influence(before.horizon))
    pairs = [(observed, after.observed)]
    for score in scores:
        ranking = Ranking(people, score)
        pairs.append((ranking.auc(before), ranking.auc(after).estimate))
    pairs += [(brier(before, risk), brier(after, risk).estimate) for risk in risks]
    return max(abs(new - old.estimate) / (old.se() or math.inf) for old, new in pairs)


def _p(cox: CoxModel) -> float:
    try:
        return float(chdtrc(cox.means.size, cox.at_zero[1])) if cox.means.size else 1.0
    except NotEstimableError:
        return 1.0


def _scores(column: Floats) -> Floats:
    """Normal scores with an SD of 1, so that neither the unit nor an outlier matters."""
    _, place, counts = np.unique(column, return_inverse=True, return_counts=True)
    scores = ndtri((counts.cumsum() - counts / 2) / column.size)[place]
    return scores / (scores.std() or 1)
