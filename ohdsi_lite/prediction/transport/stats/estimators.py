"""The Brier score and AUC in the target: by weighting, by outcome model and doubly robust.

Weighting follows Steingrimsson et al. (2023, Am J Epidemiol 192:296).
"""

import math
from dataclasses import dataclass

import numpy as np

from ohdsi_lite.core import Floats

MEASURES = (
    "brier_source",
    "brier_iow",
    "brier_iow_normalised",
    "brier_outcome_model",
    "brier_doubly_robust",
    "auc_source",
    "auc_iow",
    "auc_outcome_model",
    "auc_doubly_robust",
)


class Risks:
    """A model's predictions, ranked once, so that each AUC after that takes linear time."""

    def __init__(self, values: Floats) -> None:
        self.values = values
        self._rank = np.unique(values, return_inverse=True)[1]

    def pairs(self, weight: Floats, chance: Floats) -> Floats:
        """The weight of case-control pairs in the right order, and of all. Ties count half."""
        case, control = weight * chance, weight * (1 - chance)
        cases, controls = np.bincount(self._rank, case), np.bincount(self._rank, control)
        with_self = case @ control
        ordered = cases @ (controls.cumsum() - controls / 2) - with_self / 2
        return np.array([ordered, case.sum() * control.sum() - with_self])

    def loss(self, chance: Floats) -> Floats:
        """The expected squared error at this chance of the outcome; at 0 or 1, the error itself."""
        return chance * (1 - 2 * self.values) + self.values**2


@dataclass(frozen=True)
class Weighting:
    """All that the estimators need besides the risks. `chance` is the outcome model's."""

    outcome: Floats
    source_weight: Floats
    odds_weight: Floats  # the source's weight times its inverse odds
    source_chance: Floats
    target_weight: Floats
    target_chance: Floats

    def estimates(self, source: Risks, target: Risks) -> dict[str, float]:
        odds, size = self.odds_weight, self.target_weight.sum()
        loss = source.loss(self.outcome)
        modelled = self.target_weight @ target.loss(self.target_chance)
        correction = odds @ (loss - source.loss(self.source_chance))
        weighted_pairs = source.pairs(odds, self.outcome)
        modelled_pairs = target.pairs(self.target_weight, self.target_chance)
        robust_pairs = weighted_pairs + modelled_pairs - source.pairs(odds, self.source_chance)
        return {
            "brier_source": _share(self.source_weight @ loss, self.source_weight.sum()),
            "brier_iow": float(odds @ loss / size),
            "brier_iow_normalised": _share(odds @ loss, odds.sum()),
            "brier_outcome_model": _share(modelled, size),
            "brier_doubly_robust": _share(modelled + correction, size),
            "auc_source": _share(*source.pairs(self.source_weight, self.outcome)),
            "auc_iow": _share(*weighted_pairs),
            "auc_outcome_model": _share(*modelled_pairs),
            "auc_doubly_robust": _share(*robust_pairs),
        }


def _share(part: float | Floats, whole: float) -> float:
    """A doubly robust correction can overshoot what is possible."""
    return float(min(max(part / whole, 0), 1)) if whole > 0 else math.nan
