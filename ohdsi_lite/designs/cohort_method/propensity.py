"""The propensity model, what it says about overlap, and trimming and adjusting by its score."""

import math
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import scipy
from scipy.special import expit, logit

from ohdsi_lite.cdm.covariates.catalogue import NUMBER
from ohdsi_lite.core import ARM_NAMES, Diagnostic, Flags, Floats, Integers, remembered
from ohdsi_lite.designs.cohort_method.settings import (
    CohortMethodSettings,
    Matching,
    PropensitySettings,
    Stratification,
    Weighting,
)
from ohdsi_lite.designs.inputs import Baseline
from ohdsi_lite.designs.settings import DiagnosticThresholds
from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.stats import lasso
from ohdsi_lite.stats.intervals import wilson_limits
from ohdsi_lite.stats.metrics import rank_auc
from ohdsi_lite.stats.power import effective_size
from ohdsi_lite.stats.propensity import (
    UNMATCHED,
    StratumArms,
    evenly_spaced,
    match,
    preference_score,
    score_logit,
    score_weights,
    stratify,
    trim_tails,
)
from ohdsi_lite.store.tables import Record, Tables

MAX_CORRELATION = 0.5
MIN_ARM = 10  # one person for each fold
# With fewer people the penalty drops real predictors, and everyone seems to be in equipoise.
TELLING_ARM = 200
EQUIPOISE = (0.3, 0.7)
_NAMED = 5
_FREED = 1e-3  # of the others' penalty; it keeps a coefficient finite where an arm lacks a level
_FAR_OFF, _LEAST_OFF = 3.5, 0.03  # in standard errors, and as a share
_USUAL_MODEL = PropensitySettings()


def fit_propensity(
    baseline: Baseline,
    treated: Flags,
    seed: int,
    settings: PropensitySettings = _USUAL_MODEL,
) -> Tables:
    """`treated` has the modelled rows. If there can be no model, the table `refused` says why."""
    if min(treated.sum(), (~treated).sum()) < MIN_ARM and not settings.variance:
        return _refused(f"A propensity model takes at least {MIN_ARM} people in each arm.")
    if settings.exclude_ids or settings.only_ids:
        kept = baseline.covariates.narrowed(settings.exclude_ids, settings.only_ids)
        baseline = Baseline(kept, baseline.modelled)
    tidied, reference = baseline.tidied, baseline.terms.reference
    in_model = reference.iloc[tidied.columns]
    y = treated.astype(np.float64)
    sampled = evenly_spaced(treated, settings.max_rows or treated.size)
    try:
        if settings.check_correlation:
            correlation = lasso.correlations(tidied.design, y)
            _refuse_high_correlation(in_model.assign(correlation=correlation))
        fit = _fit_freeing(baseline, y, sampled, settings, seed)
    except NotEstimableError as reason:
        return _refused(str(reason))
    # Sampling the arms at different rates moves only the intercept.
    predictor = fit.linear_predictor + (logit(y.mean()) - logit(y[sampled].mean()))
    model = in_model[["covariate_id", "covariate_name"]].assign(coefficient=fit.coefficients)
    model = model[model.coefficient != 0].sort_values(
        "coefficient", key=np.abs, ascending=False, kind="stable"
    )
    summary = {
        "covariates": len(reference),
        "covariates_in_model": len(in_model),
        "non_zero": len(model),
        "penalty": fit.penalty,
    }
    return {
        # Rounding makes people with the same covariates tie exactly.
        "rows": pd.DataFrame({"score": expit(predictor).round(10)}),
        "model": model.reset_index(drop=True),
        "summary": pd.DataFrame([summary]),
    }


def supplied_propensity(score: Floats, treated: Flags) -> Tables:
    """In the form of a fit. A score that favours the comparator would turn every weight round."""
    if rank_auc(score, treated) < 0.5 - 3 * math.sqrt(
        treated.size / (12 * np.bincount(treated).prod())
    ):
        return _refused(
            "Your scores are higher in the comparator than in the target. Give each person's "
            "chance of the target, or swap the target and the comparator."
        )
    model = {"covariate_id": "int64", "covariate_name": "object", "coefficient": "float64"}
    return {
        "rows": pd.DataFrame({"score": score}),
        "model": pd.DataFrame(columns=list(model)).astype(model),
        "summary": pd.DataFrame({"penalty": [np.nan]}),
    }


def miscalibration(score: Floats, treated: Flags) -> list[str]:
    """Sets each fifth of a user's scores against the share of it that got the target."""
    fifth = stratify(score, 5, None)
    sizes = np.maximum(np.bincount(fifth), 1)
    expected, seen, variance = (
        np.bincount(fifth, x) for x in (score, treated, score * (1 - score))
    )
    off = np.abs(seen - expected) * ((seen - expected) ** 2 > _FAR_OFF**2 * variance) / sizes
    if off[worst := off.argmax()] < _LEAST_OFF:
        return []
    return [
        f"Your scores are not the chance of the target: where they average "
        f"{expected[worst] / sizes[worst]:.2f}, {seen[worst] / sizes[worst]:.0%} got it. Weights "
        "and equipoise need that chance. Check how they were fitted."
    ]


def _fit_freeing(
    baseline: Baseline, y: Floats, rows: Flags, settings: PropensitySettings, seed: int
) -> lasso.LassoFit:
    """The forced covariates bear no penalty, nor do the terms of numbers once they are chosen.

    A number's terms are all shrunk the same way, which would leave a tenth of its confounding.
    """
    tidied, terms = baseline.tidied, baseline.terms
    known = terms.reference.iloc[tidied.columns]
    forced = terms.sources.iloc[tidied.columns].isin(settings.force).to_numpy()
    is_number = (known.analysis_id == NUMBER).to_numpy()
    if not (forced | is_number).any():
        return _fit(tidied.design, y, rows, settings, seed)
    # A number's ramps add up to its line, which comes first, so the line is left to them.
    ids = known.covariate_id
    free = forced & (ids.duplicated() | ~ids.duplicated(keep=False)).to_numpy()
    matrix, offset = terms.matrix, None
    matrix = matrix[baseline.modelled] if baseline.modelled.size < matrix.shape[0] else matrix
    if free.any():
        alone = lasso.DesignMatrix(matrix, tidied.columns[free], tidied.scale[free] * _FREED)
        offset = lasso.fit(alone, y, family="logistic", penalty=1, included=rows).linear_predictor
    fit = _fit(tidied.design, y, rows, settings, seed, offset)
    free |= is_number & ~forced & (fit.coefficients != 0)
    if not free.any():
        return fit
    share = np.where(free, _FREED, 1)
    design = lasso.DesignMatrix(matrix, tidied.columns, tidied.scale * share)
    # With nothing left to explain, the path may start and end at a penalty near 0.
    fit = lasso.fit(design, y, family="logistic", penalty=max(fit.penalty, 0.1), included=rows)
    return replace(fit, coefficients=fit.coefficients / share)


def _fit(
    design: lasso.DesignMatrix,
    y: Floats,
    rows: Flags,
    settings: PropensitySettings,
    seed: int,
    offset: Floats | None = None,
) -> lasso.LassoFit:
    if settings.variance:
        penalty = math.sqrt(2 / settings.variance)
        return lasso.fit(
            design, y, family="logistic", penalty=penalty, offset=offset, included=rows
        )
    return lasso.cross_validate(
        design,
        y,
        family="logistic",
        seed=seed,
        offset=offset,
        included=rows,
        folds=settings.folds,
        repeats=settings.repeats,
    )


def _refused(reason: str) -> Tables:
    return {"refused": pd.DataFrame({"reason": [reason]})}


def _refuse_high_correlation(covariates: pd.DataFrame) -> None:
    """A covariate that all but names the treatment leaves nobody to compare."""
    suspects = covariates[covariates.correlation.abs() >= MAX_CORRELATION]
    if suspects.empty:
        return
    suspects = suspects.sort_values("correlation", key=np.abs, ascending=False, kind="stable")
    suspects = suspects.drop_duplicates("covariate_id")
    named = "; ".join(
        f"{row.covariate_name} (covariate {row.covariate_id}, correlation {row.correlation:.2f})"
        for row in suspects.head(_NAMED).itertuples()
    )
    more = f"; and {len(suspects) - _NAMED} more" if len(suspects) > _NAMED else ""
    concepts = [int(c) for c in suspects.concept_id.head(_NAMED).unique() if c > 0]
    advice = f"exclude = {concepts}" if concepts else "exclude_ids = [...]"
    raise NotEstimableError(
        f"Covariates are highly correlated with the treatment: {named}{more}. If they are part of "
        "the treatment, add "
        f"covariates = {{ {advice} }} to the analysis. If not, choose a closer comparator."
    )


class Overlap:
    """How far the arms' preference scores coincide."""

    def __init__(self, score: Floats, treated: Flags) -> None:
        self._score, self._treated = score, treated
        self._preference = preference_score(score, float(treated.mean()))
        inside = (self._preference >= EQUIPOISE[0]) & (self._preference <= EQUIPOISE[1])
        self._pooled = float(inside.mean())
        self._target, self._comparator = (
            float(inside[treated].mean()),
            float(inside[~treated].mean()),
        )

    def diagnostic(self, limits: DiagnosticThresholds) -> Diagnostic:
        """By default the worse arm: a large arm in equipoise must not hide a small one outside."""
        pooled = limits.equipoise_rule == "pooled"
        shares = np.array([self._pooled] if pooled else [self._comparator, self._target])
        value = float(shares.min())
        detail = (
            f"{self._target:.0%} of the target and {self._comparator:.0%} of the comparator "
            f"({self._pooled:.0%} of all) have a preference score from 0.3 to 0.7."
        )
        limit, sizes = limits.min_equipoise, np.bincount(self._treated)
        lower = wilson_limits(shares, 1.0 * (sizes.sum(keepdims=True) if pooled else sizes))[
            0
        ].min()
        conclusive = not limit or (sizes.min() >= TELLING_ARM and lower >= limit)
        if value >= limit and not conclusive:
            detail += " With arms of this size, too little overlap is not ruled out."
        return Diagnostic.judged(
            "equipoise", value, limit, value >= limit, detail, conclusive=conclusive
        )

    def summary(self) -> Record:
        return {
            "auc": rank_auc(self._score, self._treated),
            "equipoise": self._pooled,
            "target_equipoise": self._target,
            "comparator_equipoise": self._comparator,
        }

    def densities(self) -> pd.DataFrame:
        edges = np.linspace(0, 1, 101)
        table = pd.DataFrame({"preference": (edges[:-1] + edges[1:]) / 2})
        for arm, rows in (("target", self._treated), ("comparator", ~self._treated)):
            density = np.histogram(self._preference[rows], edges, density=True)[0]
            table[f"{arm}_density"] = scipy.ndimage.gaussian_filter1d(density, sigma=2)
        return table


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

    @remembered
    def cells(self) -> StratumArms | None:
        return None if self.sets is None else StratumArms(self.sets, self.treated)

    def balancing_weights(self, *, to_target: bool = False) -> Floats:
        if self.cells:
            return self.cells.weights(to_target=to_target)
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
    # People who are equal on the covariates of `exact` share a number.
    groups: Integers | None = None
    own_weights: Floats | None = None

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
        reverse, in_range = trimming.method == "reverse_asymmetric", trimming.method != "tails"
        treated, fraction = self.treated[rows], trimming.fraction
        return rows[trim_tails(score, treated, fraction, reverse=reverse, in_range=in_range)]

    def adjust(self, rows: Integers, *, ranked: bool = True) -> Adjusted:
        """Matched sets need be `ranked` only where their numbers are shown, or draw folds."""
        adjustment, treated = self.settings.adjustment, self.treated[rows]
        if adjustment.method == "match":
            sets = self._match(rows, adjustment, ranked)
            left = np.flatnonzero(sets != UNMATCHED)
            if adjustment.ignores_sets:  # so balance is judged without them too
                return Adjusted(rows[left], treated[left])
            matched = Adjusted(rows[left], treated[left], sets[left], adjustment.conditions_on_sets)
            if adjustment.weighs_sets:
                return replace(matched, weights=matched.balancing_weights(to_target=True))
            return matched
        if adjustment.method == "stratify":
            return Adjusted(rows, treated, self._strata(rows, adjustment), conditional=True)
        if adjustment.method == "weight":
            weights = np.minimum(self._weights(rows, adjustment), adjustment.max_weight or np.inf)
            if self.own_weights is not None:  # a matching gives the unmatched a weight of 0
                kept = weights > 0
                rows, treated, weights = rows[kept], treated[kept], weights[kept]
            return Adjusted(rows, treated, weights=weights)
        return Adjusted(rows, treated)

    def _strata(self, rows: Integers, rule: Stratification) -> Integers:
        base = rows
        if rule.quantiles_of in ARM_NAMES:
            base = rows[self.treated[rows] == (rule.quantiles_of == "target")]
        strata = stratify(self.score[rows], rule.strata, ordered=self.score[self._ordered(base)])
        if self.groups is None:
            return strata
        return np.unique(self.groups[rows] * rule.strata + strata, return_inverse=True)[1]

    def _match(self, rows: Integers, rule: Matching, ranked: bool) -> Integers:
        ordered = self._ordered(rows)
        sets = np.empty(self.score.size, np.int64)
        score, treated = self.score[ordered], self.treated[ordered]
        if rule.reverse and 2 * np.count_nonzero(treated) > treated.size:
            treated = ~treated
        sets[ordered] = match(
            score,
            treated,
            max_ratio=rule.max_ratio,
            caliper=rule.caliper,
            scale=rule.caliper_scale,
            groups=None if self.groups is None else self.groups[ordered],
            logits=self._logits[ordered],
            ranked=ranked,
        )
        return sets[rows]

    def _ordered(self, rows: Integers) -> Integers:
        """By score. Each outcome is adjusted anew, but the people need sorting only once."""
        chosen = np.zeros(self.score.size, bool)
        chosen[rows] = True
        return self._by_score[chosen[self._by_score]]

    @remembered
    def _logits(self) -> Floats:
        return score_logit(self.score)

    @remembered
    def _by_score(self) -> Integers:
        return np.argsort(self.score, kind="stable")

    def _weights(self, rows: Integers, weighting: Weighting) -> Floats:
        if self.own_weights is not None:
            return self.own_weights[rows]
        score, treated = self.score[rows], self.treated[rows]
        return score_weights(score, treated, weighting.estimand, self.treated_share)
