"""The Brier score and AUC in the target: by weighting, by outcome model and doubly robust.

Weighting follows Steingrimsson et al. (2023, Am J Epidemiol 192:296).
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit

from ohdsi_lite.core import Floats
from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.prediction.transport.stats.missing import LossWeights
from ohdsi_lite.prediction.transport.stats.sample import RISK, PersonRows, Term, design
from ohdsi_lite.stats.metrics import weight_below
from ohdsi_lite.stats.newton import Regression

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
GIVEN, PLAIN, TAILORED = "given", "plain", "tailored"
_LARGEST_LOG_ODDS = 200.0  # keeps the squares of weights finite


class Risks:
    """A model's predictions, ranked once, so that each AUC after that takes linear time."""

    def __init__(self, values: Floats) -> None:
        self.values = values
        self._rank = np.unique(values, return_inverse=True)[1]

    def pairs(self, weight: Floats, chance: Floats) -> Floats:
        """The weight of case and non-case pairs in order, and of all. Ties count half."""
        case, control = weight * chance, weight * (1 - chance)
        with_self = case @ control
        ordered = np.bincount(self._rank, case) @ weight_below(self._rank, control) - with_self / 2
        return np.array([ordered, case.sum() * control.sum() - with_self])

    def loss(self, chance: Floats) -> Floats:
        """The expected squared error at this chance of the outcome; at 0 or 1, the error itself."""
        return chance * (1 - 2 * self.values) + self.values**2


def _share(part: float | Floats, whole: float) -> float:
    """A doubly robust correction can overshoot what is possible."""
    return float(min(max(part / whole, 0), 1)) if whole > 0 else math.nan


@dataclass(frozen=True)
class Models:
    """`terms` serve the membership model and, with `tailor`, the risk models."""

    terms: tuple[Term, ...]
    outcome_terms: tuple[Term, ...]
    tailor: bool = False

    def followed(self, source: PersonRows) -> tuple[PersonRows, LossWeights]:
        """The people whose outcome is known, weighted to stand for all."""
        losses = LossWeights(list(dict.fromkeys(self.terms + self.outcome_terms)), source)
        return replace(source, weight=losses.weights()).rows(~source.lost), losses


class Membership:
    """The chance of being in the source, not the target."""

    def __init__(self, terms: tuple[Term, ...], source: PersonRows, target: PersonRows) -> None:
        names, columns = design(terms, source)
        self._model = Regression(np.vstack([columns, design(terms, target)[1]]))
        self._in_source = np.repeat([1.0, 0.0], [len(source), len(target)])
        self._size = len(source)
        self._fit = self._model.logistic(
            self._in_source, np.append(source.weight, mean_one(target.weight))
        )
        self.coefficients = self._model.named(self._fit, names)
        self.inverse_odds = self._odds(self._fit)

    def refitted_odds(self, source_weight: Floats, target_weight: Floats) -> Floats:
        weight = np.append(source_weight, target_weight)
        return self._odds(self._model.logistic(self._in_source, weight, self._fit))

    def _odds(self, fit: Floats) -> Floats:
        log_odds = self._model.rows[: self._size] @ fit
        return np.exp(-log_odds.clip(-_LARGEST_LOG_ODDS, _LARGEST_LOG_ODDS))


class Estimation:
    """`source` and `target` are the rows behind the estimates: the test rows, if tailoring."""

    def __init__(self, models: Models, source: PersonRows, target: PersonRows) -> None:
        self.coefficients: dict[str, dict[str, float]] = {}
        self.risks: dict[str, tuple[Risks, Risks]] = {}
        self.source, self.target = source, target
        if models.tailor:
            self._tailor(models)
        else:
            _require_people(source, target, "rows")
        self._known = ~self.source.lost
        self.source, self._losses = models.followed(self.source)
        source, target = self.source, self.target
        if RISK in source.columns:
            self.risks[GIVEN] = Risks(source.columns[RISK]), Risks(target.columns[RISK])
        self._membership = Membership(models.terms, source, target)
        self.inverse_odds = self._membership.inverse_odds
        self.odds_weight = source.weight * self.inverse_odds

        names, columns = design(models.outcome_terms, source)
        self._outcome = Regression(columns)
        self._target_rows = self._outcome.standardised(design(models.outcome_terms, target)[1])
        self._outcome_fit = self._outcome.logistic(source.outcome, source.weight)
        self.coefficients["membership"] = self._membership.coefficients
        self.coefficients["outcome"] = self._outcome.named(self._outcome_fit, names)
        # A row for each of `risks`, and a column for each of MEASURES.
        self.estimates = self._estimates(
            source.weight, mean_one(target.weight), self.inverse_odds, self._outcome_fit
        )

    def redraw(self, rng: np.random.Generator) -> tuple[Floats, Floats]:
        """The estimates and `odds_weight` in one bootstrap sample. The risk models stay fixed."""
        source_weight = self._losses.redraw(rng)[self._known]
        target_weight: Floats = self.target.weight * self.target.redraw(rng)
        if not (source_weight.any() and target_weight.any()):
            return self.estimates * math.nan, self.odds_weight * math.nan
        target_weight = mean_one(target_weight)
        odds = self._membership.refitted_odds(source_weight, target_weight)
        fit = self._outcome.logistic(self.source.outcome, source_weight, self._outcome_fit)
        return self._estimates(source_weight, target_weight, odds, fit), source_weight * odds

    def _estimates(
        self, source_weight: Floats, target_weight: Floats, odds: Floats, outcome_fit: Floats
    ) -> Floats:
        outcome, odds, size = self.source.outcome, source_weight * odds, target_weight.sum()
        source_chance = expit(self._outcome.rows @ outcome_fit)
        target_chance = expit(self._target_rows @ outcome_fit)
        rows = []
        for source, target in self.risks.values():
            loss = source.loss(outcome)
            modelled = target_weight @ target.loss(target_chance)
            correction = odds @ (loss - source.loss(source_chance))
            weighted_pairs = source.pairs(odds, outcome)
            modelled_pairs = target.pairs(target_weight, target_chance)
            robust_pairs = weighted_pairs + modelled_pairs - source.pairs(odds, source_chance)
            found = {
                "brier_source": _share(source_weight @ loss, source_weight.sum()),
                "brier_iow": float(odds @ loss / size),
                "brier_iow_normalised": _share(odds @ loss, odds.sum()),
                "brier_outcome_model": _share(modelled, size),
                "brier_doubly_robust": _share(modelled + correction, size),
                "auc_source": _share(*source.pairs(source_weight, outcome)),
                "auc_iow": _share(*weighted_pairs),
                "auc_outcome_model": _share(*modelled_pairs),
                "auc_doubly_robust": _share(*robust_pairs),
            }
            rows.append([found[measure] for measure in MEASURES])
        return np.array(rows)

    def _tailor(self, models: Models) -> None:
        (source, self.source), (target, self.target) = _parts(self.source), _parts(self.target)
        _require_people(source, target, "training rows")
        _require_people(self.source, self.target, "test rows")
        terms, source = models.terms, models.followed(source)[0]
        membership = Membership(terms, source, target)
        self.coefficients["membership_training"] = membership.coefficients
        names, columns = design(terms, source)
        model = Regression(columns)
        known = self.source.rows(~self.source.lost)
        tested = [model.standardised(design(terms, s)[1]) for s in (known, self.target)]
        for name, odds in ((TAILORED, membership.inverse_odds), (PLAIN, 1.0)):
            fit = model.logistic(source.outcome, source.weight * odds)
            self.coefficients[name] = model.named(fit, names)
            self.risks[name] = Risks(expit(tested[0] @ fit)), Risks(expit(tested[1] @ fit))


def mean_one(weight: Floats) -> Floats:
    return weight / weight.mean()


def _parts(sample: PersonRows) -> tuple[PersonRows, PersonRows]:
    assert sample.is_test is not None
    return sample.rows(~sample.is_test), sample.rows(sample.is_test)


def _require_people(source: PersonRows, target: PersonRows, rows: str) -> None:
    source = source.rows(~source.lost)
    if not len(source) or not len(target):
        raise NotEstimableError(f"the {'target' if len(source) else 'source'} has no {rows}")
    if np.ptp(source.outcome) == 0:
        which = "all" if source.outcome[0] else "none"
        raise NotEstimableError(f"{which} of the source's {len(source):,} {rows} had the outcome")
