"""Fit a calibration to controls, apply it, and test it on controls that it has not seen."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import ndtri, stdtr, stdtrit

from ohdsi_lite.core import Z_95, Flags, Floats, LikelihoodProfile
from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.stats.calibration import integrated, maximum_likelihood
from ohdsi_lite.stats.calibration.checks import NullChecks
from ohdsi_lite.stats.calibration.controls import Controls, is_usable
from ohdsi_lite.stats.calibration.empty_arm import EmptyArm
from ohdsi_lite.stats.calibration.integrated import needs_profile, with_stand_ins
from ohdsi_lite.stats.calibration.model import (
    SMALLEST_SD,
    ErrorModel,
    Form,
    Null,
    Predictive,
    calibrate,
    components,
    significance_bound,
    tails,
)
from ohdsi_lite.stats.calibration.posterior import (
    FINE_NODES,
    NODES,
    NullPosterior,
    credible_bounds,
    credible_ease,
    credible_mean,
    credible_p_values,
    credible_sd,
)
from ohdsi_lite.stats.metrics import ALPHA

Method = Literal["integrated", "ml"]

MIN_CONTROLS = 5
MAX_FOLDS = 500  # with more clusters than this, several are left out at a time
TAIL_DEGREES = 6  # real controls stray far out more often than a normal bias allows
COLUMNS = pd.Index(["cal_log_rr", "cal_se_log_rr", "cal_log_lb", "cal_log_ub", "cal_p"])
ONE_SIDED = pd.Index(["cal_p_upper", "cal_p_lower"])
CREDIBLE_P = pd.Index(
    [f"{p}_{point}" for p in ("cal_p", "cal_p_upper") for point in ("lb", "median", "ub")]
)


@dataclass(frozen=True)
class Calibration:
    """Methods that take estimates give a row for each, NaN if it is unusable. The rows keep the
    index of `log_rr` if that is a Series."""

    method: Method
    form: Form
    null: Null
    error_model: ErrorModel
    n_negative: int
    n_positive: int
    dropped: tuple[int, ...]  # positions of the unusable rows
    slopes_fitted: bool  # False: too few positive controls, so the null is shifted with slope 1
    largest_true_log_rr: float  # beyond this the error model is an extrapolation
    _negatives: Controls = field(repr=False, compare=False)
    _for_p: Predictive = field(repr=False, compare=False)
    _for_interval: Predictive = field(repr=False, compare=False)

    @property
    def ease(self) -> float:
        """Expected absolute systematic error."""
        return self.null.ease

    @property
    def largest_ease(self) -> float:
        """Its upper 95% credible limit, whatever the method: R's prior favours small errors."""
        fine = self.method != "ml"
        return float(
            credible_ease(self._fine_posterior if fine else NullPosterior.of(self._negatives))[2]
        )

    @property
    def n_unrelated(self) -> int:
        """The negative controls, with each cluster counted once."""
        return len(np.unique(self._negatives.cluster))

    @property
    def n_by_profile(self) -> int:
        return int(self._negatives.by_profile.sum())

    @cached_property
    def checks(self) -> NullChecks:
        return NullChecks.of(self._negatives)

    def apply(self, log_rr: ArrayLike, se_log_rr: ArrayLike) -> pd.DataFrame:
        """The calibrated estimate, interval and p. An unbounded side is infinite."""
        rows = self._rows(_vector(log_rr), errors := _vector(se_log_rr))
        rows[:, -1] = 2 * _heavy(rows[:, -1] / 2, errors / self._bias_sd, self.method)
        return _frame(rows, log_rr, COLUMNS)

    def one_sided(self, log_rr: ArrayLike, se_log_rr: ArrayLike) -> pd.DataFrame:
        """The calibrated p against a raised risk (upper), and against a lowered one."""
        rows = _tails(self._for_p, _vector(log_rr), errors := _vector(se_log_rr), 0.0)
        rows = _heavy(rows, errors[:, None] / self._bias_sd, self.method)
        return _frame(np.where(rows > 0.5, 1 - rows[:, ::-1], rows), log_rr, ONE_SIDED)

    def with_empty_arm(self, arm: EmptyArm) -> dict[str, float]:
        """As `apply` and `one_sided`, where there is one bound and no estimate."""
        tail = float(_heavy(np.array(arm.calibrated_tail(self._for_p)), 0.0, self.method))
        ends = arm.calibrated_bound(self._for_interval), arm.side * np.inf
        names = ["cal_log_lb", "cal_log_ub"][:: arm.side] + [*ONE_SIDED][:: arm.side]
        return dict(zip(names, (*ends, tail, 1.0), strict=True)) | {"cal_p": min(2 * tail, 1.0)}

    def bias(self, without: Flags | None = None) -> tuple[Floats, Floats, Floats]:
        """A new outcome's bias, as the weights, means and SDs of a mixture of normals.

        `without` has a flag for each negative control that was used, in the order of their rows.
        """
        model, negatives = self._for_p, self._negatives
        if without is not None and without.any():
            others = negatives.where(~without[negatives.row.argsort().argsort()])
            model = _fit(others, self.method, self.form, None)._for_p
        return model.weights, *components(model, 0.0)

    def significance_bounds(self, se: ArrayLike) -> tuple[Floats, Floats]:
        """The lower and upper log ratios at which the calibrated p is 0.05."""
        errors = _vector(se)
        return (
            significance_bound(self._for_p, errors, -1.0),
            significance_bound(self._for_p, errors, 1.0),
        )

    def credible_null(self) -> dict[str, Floats]:
        """The 2.5%, 50% and 97.5% points of the null's mean, SD and EASE."""
        parts = {"mean": credible_mean, "sd": credible_sd, "ease": credible_ease}
        return {name: points(self._fine_posterior) for name, points in parts.items()}

    def credible_p(self, log_rr: ArrayLike, se_log_rr: ArrayLike) -> pd.DataFrame:
        """What p might be if the null were known exactly."""
        estimates, errors = _vector(log_rr), _vector(se_log_rr)
        rows = np.full((len(estimates), len(CREDIBLE_P)), np.nan)
        for i in np.flatnonzero(is_usable(estimates, errors)):
            rows[i] = np.ravel(credible_p_values(self._fine_posterior, estimates[i], errors[i]))
        sides = np.repeat([2, 1], 3)
        rows = sides * _heavy(rows / sides, errors[:, None] / self._bias_sd, self.method)
        return _frame(rows, log_rr, CREDIBLE_P)

    def credible_bounds(self, se: ArrayLike) -> Floats:
        """Where p = 0.05 might lie: by side, standard error, and the 2.5%, 50% and 97.5% points."""
        return credible_bounds(self._posterior(NODES), _vector(se))

    @property
    def _bias_sd(self) -> float:
        """Of a new outcome, with all that the controls leave unknown."""
        weights, means, sds = self.bias()
        return max(math.sqrt(weights @ (sds**2 + (means - self.null.mean) ** 2)), SMALLEST_SD)

    @cached_property
    def _fine_posterior(self) -> NullPosterior:
        return self._posterior(FINE_NODES)

    def _posterior(self, nodes: int) -> NullPosterior:
        if self.method != "ml":
            return NullPosterior.of(self._negatives, nodes)
        # `ml` stands for what R gives: it takes R's prior, and each control as independent.
        unrelated = replace(self._negatives, cluster=np.arange(self.n_negative))
        return NullPosterior.of(unrelated, nodes, gamma_prior=True)

    def _rows(self, log_rr: Floats, se: Floats) -> Floats:
        usable = is_usable(log_rr, se)
        effect, lb, ub, p = calibrate(self._for_p, self._for_interval, log_rr[usable], se[usable]).T
        rows = np.full((len(log_rr), len(COLUMNS)), np.nan)
        rows[usable] = np.column_stack([effect, (ub - lb) / (2 * Z_95), lb, ub, p])
        return rows

    def _tested_on(self, controls: Controls) -> Floats:
        log_rr, se = controls.log_rr, controls.se
        at_truth = 2 * _tails(self._for_interval, log_rr, se, controls.effect).min(axis=1)
        one_sided = _tails(self._for_p, log_rr, se, 0.0)
        return np.column_stack([self._rows(log_rr, se), one_sided, at_truth])


def fit_calibration(
    controls: pd.DataFrame,
    *,
    method: Method = "integrated",
    form: Form = "sd",
    profiles: LikelihoodProfile | None = None,
) -> Calibration:
    """Fit to the controls of one analysis.

    The columns are log_rr, se_log_rr, true_log_rr (0 for a negative control) and family (any
    label; a positive control has its parent's). Negative controls with one family, or with one
    label in the optional column cluster, may share their bias. `profiles` has a row for each
    control, of NaN where there is none. `ml` uses neither.
    """
    return _fit(_controls(controls, profiles), method, form, profiles)


def leave_family_out(
    controls: pd.DataFrame,
    *,
    method: Method = "integrated",
    form: Form = "sd",
    fit_on: Flags | None = None,
) -> pd.DataFrame:
    """Calibrate each row by a fit without its relatives; NaN where too few controls remain.

    Rows whose `fit_on` is False are calibrated but never fitted on.
    """
    return cross_validate(controls, method=method, form=form, fit_on=fit_on)[COLUMNS].copy()


def cross_validate(
    controls: pd.DataFrame,
    *,
    method: Method = "integrated",
    form: Form = "sd",
    fit_on: Flags | None = None,
    profiles: LikelihoodProfile | None = None,
) -> pd.DataFrame:
    """`leave_family_out`, with one-sided p-values and `cal_p_at_truth`, which tests the true
    effect: an interval covers the truth at any level above 1 minus that."""
    everyone = _controls(controls, profiles)
    fitted = everyone if fit_on is None else everyone.where(np.asarray(fit_on, bool)[everyone.row])
    columns = [*COLUMNS, *ONE_SIDED, "cal_p_at_truth"]
    rows, noise = np.full((len(controls), len(columns)), np.nan), np.zeros((len(controls), 1))
    folds, fitted_folds = everyone.cluster % MAX_FOLDS, fitted.cluster % MAX_FOLDS
    for fold in np.unique(folds[is_usable(everyone.log_rr, everyone.se)]):
        try:
            calibration = _fit(fitted.where(fitted_folds != fold), method, form, profiles)
        except NotEstimableError:
            continue
        members = everyone.where(folds == fold)
        rows[members.row] = calibration._tested_on(members)
        noise[members.row, 0] = members.se / calibration._bias_sd
    sides = np.array([2, 1, 1, 2])  # of the last four columns, which are p-values
    rows[:, -4:] = sides * _heavy(rows[:, -4:] / sides, noise, method)
    return pd.DataFrame(rows, index=controls.index, columns=columns)


def _controls(frame: pd.DataFrame, profiles: LikelihoodProfile | None) -> Controls:
    controls = Controls.from_frame(frame)
    if profiles is None:
        return controls
    log_rr, se = (column[np.argsort(controls.row)] for column in (controls.log_rr, controls.se))
    needed = needs_profile(log_rr, se, profiles)[controls.row]
    return replace(controls, by_profile=needed & (controls.effect == 0))


def _fit(
    given: Controls, method: Method, form: Form, profiles: LikelihoodProfile | None
) -> Calibration:
    used = given.usable
    controls = given.where(used)
    negatives, n_positive = controls.negatives, int(np.count_nonzero(controls.effect))
    if len(negatives) < MIN_CONTROLS:
        raise NotEstimableError(
            f"Calibration needs at least {MIN_CONTROLS} negative controls with an estimate and a "
            f"standard error, and has {len(negatives)}."
        )
    slopes_fitted = n_positive >= MIN_CONTROLS
    if method == "ml":
        negatives = replace(negatives, by_profile=np.zeros(len(negatives), bool))
        null = maximum_likelihood.fit_null(negatives)
        shifted = integrated.error_model(null, integrated.Trend(), form)
        model = maximum_likelihood.fit_error_model(controls, form) if slopes_fitted else shifted
        for_p = maximum_likelihood.plug_in(shifted, form)
        for_interval = maximum_likelihood.plug_in(model, form)
    else:
        if profiles and given.by_profile.any():
            negatives = with_stand_ins(given.negatives, profiles)
            used |= given.by_profile
        posterior = NullPosterior.of(negatives)
        null = posterior.summary
        fitted = integrated.Trend.of(controls, null, form) if slopes_fitted else None
        slopes_fitted, trend = fitted is not None, fitted or integrated.Trend()
        model = integrated.error_model(null, trend, form)
        for_p = for_interval = integrated.predictive(posterior, trend, form)
    return Calibration(
        method=method,
        form=form,
        null=null,
        error_model=model,
        n_negative=len(negatives),
        n_positive=n_positive,
        dropped=tuple(sorted(given.row[~used].tolist())),
        slopes_fitted=slopes_fitted,
        largest_true_log_rr=float(controls.effect.max()) if slopes_fitted else 0.0,
        _negatives=negatives,
        _for_p=for_p,
        _for_interval=for_interval,
    )


def _tails(model: Predictive, log_rr: Floats, se: Floats, effect: Floats | float) -> Floats:
    rows = tails(model, log_rr, se, np.full(len(log_rr), effect))
    rows[~is_usable(log_rr, se)] = np.nan
    return rows


def _heavy(tail: Floats, noise: Floats | float, method: Method) -> Floats:
    """Beyond the 95% limits, one-sided p-values fall as those of Student's t do.

    `noise` is the standard error over the bias's SD. It is the bias that strays far, and not
    chance, so the degrees of freedom grow with the ratio of the whole error's SD to the bias's.
    """
    if method == "ml":
        return tail
    far, heavy = np.abs(tail - 0.5) > (1 - ALPHA) / 2, np.array(tail)
    degrees = TAIL_DEGREES * np.hypot(1, np.broadcast_to(noise, tail.shape)[far])
    stretch = stdtrit(degrees, 1 - ALPHA / 2) / Z_95
    heavy[far] = stdtr(degrees, stretch * ndtri(np.maximum(tail[far], 1e-300)))
    return heavy


def _vector(values: ArrayLike) -> Floats:
    return np.array(values, dtype=np.float64, ndmin=1)


def _frame(rows: Floats, log_rr: ArrayLike, columns: pd.Index) -> pd.DataFrame:
    index = log_rr.index if isinstance(log_rr, pd.Series) else None
    return pd.DataFrame(rows, index=index, columns=columns.copy())
