"""The propensity model of a comparison, and what it says about overlap."""

import numpy as np
import pandas as pd
from scipy.ndimage import gaussian_filter1d
from scipy.special import expit

from ohdsi_lite.core import Diagnostic, Flags, Floats
from ohdsi_lite.designs.inputs import Baseline
from ohdsi_lite.designs.settings import Limits
from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.stats import lasso
from ohdsi_lite.stats.intervals import wilson_limits
from ohdsi_lite.stats.metrics import rank_auc
from ohdsi_lite.stats.propensity import preference_score
from ohdsi_lite.store.tables import Record, Tables

MAX_CORRELATION = 0.5
MIN_ARM = 10  # one person for each fold
# With fewer people the penalty drops real predictors, and everyone seems to be in equipoise.
TELLING_ARM = 200
EQUIPOISE = (0.3, 0.7)
_NAMED = 5


def fit_propensity(baseline: Baseline, treated: Flags, seed: int) -> Tables:
    if min(treated.sum(), (~treated).sum()) < MIN_ARM:
        raise NotEstimableError(f"A propensity model takes at least {MIN_ARM} people in each arm.")
    tidied, reference = baseline.tidied(), baseline.covariates().reference
    in_model = reference.iloc[tidied.columns]
    y = treated.astype(np.float64)
    _refuse_betrayers(in_model.assign(correlation=lasso.correlations(tidied.design, y)))

    fit = lasso.cross_validate(tidied.design, y, family="logistic", seed=seed)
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
        "rows": pd.DataFrame({"score": expit(fit.linear_predictor).round(10)}),
        "model": model.reset_index(drop=True),
        "summary": pd.DataFrame([summary]),
    }


def _refuse_betrayers(covariates: pd.DataFrame) -> None:
    """A covariate that all but names the treatment leaves nobody to compare."""
    suspects = covariates[covariates.correlation.abs() >= MAX_CORRELATION]
    if suspects.empty:
        return
    suspects = suspects.sort_values("correlation", key=np.abs, ascending=False, kind="stable")
    named = "; ".join(
        f"{row.covariate_name} (covariate {row.covariate_id}, correlation {row.correlation:.2f})"
        for row in suspects.head(_NAMED).itertuples()
    )
    more = f"; and {len(suspects) - _NAMED} more" if len(suspects) > _NAMED else ""
    concepts = [int(c) for c in suspects.concept_id.head(_NAMED).unique() if c > 0]
    advice = f"exclude = {concepts}" if concepts else "exclude_ids = [...]"
    raise NotEstimableError(
        f"Covariates betray the treatment: {named}{more}. If they are part of the treatment, add "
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

    def diagnostic(self, limits: Limits) -> Diagnostic:
        """Judged on the worse arm: a large arm in equipoise must not hide a small one outside."""
        value = min(self._target, self._comparator)
        detail = (
            f"{self._target:.0%} of the target and {self._comparator:.0%} of the comparator "
            f"({self._pooled:.0%} of all) have a preference score from 0.3 to 0.7."
        )
        limit, sizes = limits.min_equipoise, np.bincount(self._treated)
        lower = wilson_limits(np.array([self._comparator, self._target]), 1.0 * sizes)[0].min()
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
            table[f"{arm}_density"] = gaussian_filter1d(density, sigma=2)
        return table
