"""Making the arms comparable."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ohdsi_lite.core import Flags, Floats, Integers
from ohdsi_lite.designs.cohort_method.settings import CohortMethodSettings, Weighting
from ohdsi_lite.stats.power import effective_size
from ohdsi_lite.stats.propensity import (
    UNMATCHED,
    match,
    preference_score,
    score_weights,
    stratify,
    stratum_weights,
    trim_tails,
)


@dataclass(frozen=True)
class Adjusted:
    """The rows of the population that are compared, and how."""

    rows: Integers
    treated: Flags
    sets: Integers | None = None
    # Whether the outcome model compares people only within their set.
    conditional: bool = False
    # The outcome model's weights.
    weights: Floats | None = None

    @property
    def strata(self) -> Integers | None:
        return self.sets if self.conditional else None

    def balancing_weights(self, *, to_target: bool = False) -> Floats:
        if self.sets is not None:
            return stratum_weights(self.sets, self.treated, to_target=to_target)
        return np.ones(self.rows.size) if self.weights is None else self.weights

    def effective_sizes(self) -> tuple[float, float]:
        """Of the target and of the comparator. Only weights make them less than a head count."""
        if self.weights is None:
            return float(self.treated.sum()), float((~self.treated).sum())
        target, comparator = self.weights[self.treated], self.weights[~self.treated]
        return effective_size(target), effective_size(comparator)


@dataclass(frozen=True)
class Adjuster:
    """`treated` and `score` are those of the whole population."""

    settings: CohortMethodSettings
    treated: Flags
    score: Floats
    # Of the rows that the propensity model was fitted to.
    treated_share: float

    def trim(self, rows: Integers) -> Integers:
        trimming, adjustment = self.settings.trimming, self.settings.adjustment
        score = self.score[rows]
        if trimming is None:
            return rows
        if trimming.method == "preference":
            preference = preference_score(score, self.treated_share)
            return rows[(preference >= trimming.lower) & (preference <= trimming.upper)]
        if trimming.method == "weight":
            assert adjustment.method == "weight"
            return rows[self._weights(rows, adjustment) <= trimming.max_weight]
        if trimming.method == "symmetric":
            return rows[(score > trimming.fraction) & (score < 1 - trimming.fraction)]
        reverse = trimming.method == "reverse_asymmetric"
        return rows[trim_tails(score, self.treated[rows], trimming.fraction, reverse=reverse)]

    def adjust(self, rows: Integers) -> Adjusted:
        adjustment, treated = self.settings.adjustment, self.treated[rows]
        if adjustment.method == "match":
            sets = self._match(rows, adjustment.max_ratio, adjustment.caliper)
            kept = sets != UNMATCHED
            matched = Adjusted(rows[kept], treated[kept], sets[kept], adjustment.conditions_on_sets)
            if adjustment.weighs_sets:
                return replace(matched, weights=matched.balancing_weights(to_target=True))
            return matched
        if adjustment.method == "stratify":
            strata = stratify(self.score[rows], adjustment.strata)
            return Adjusted(rows, treated, strata, conditional=True)
        if adjustment.method == "weight":
            weights = np.minimum(self._weights(rows, adjustment), adjustment.max_weight or np.inf)
            return Adjusted(rows, treated, weights=weights)
        return Adjusted(rows, treated)

    def _match(self, rows: Integers, max_ratio: int, caliper: float) -> Integers:
        """Each outcome is matched anew, but the people need sorting only once."""
        chosen = np.zeros(self.score.size, bool)
        chosen[rows] = True
        ordered = self._by_score[chosen[self._by_score]]
        sets = np.empty(self.score.size, np.int64)
        score, treated = self.score[ordered], self.treated[ordered]
        sets[ordered] = match(score, treated, max_ratio=max_ratio, caliper=caliper)
        return sets[rows]

    @cached_property
    def _by_score(self) -> Integers:
        return np.argsort(self.score, kind="stable")

    def _weights(self, rows: Integers, weighting: Weighting) -> Floats:
        score, treated = self.score[rows], self.treated[rows]
        return score_weights(score, treated, weighting.estimand, self.treated_share)
