"""Fit a calibration to controls, apply it, and test it on controls that it has not seen."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ohdsi_lite.core import Z_95, Flags, Floats
from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.stats.calibration import integrated, maximum_likelihood
from ohdsi_lite.stats.calibration.controls import Controls, is_usable
from ohdsi_lite.stats.calibration.model import ErrorModel, Form, Null
from ohdsi_lite.stats.calibration.predictive import Predictive, calibrate, significance_bound

Method = Literal["integrated", "ml"]

MIN_CONTROLS = 5
COLUMNS = pd.Index(["cal_log_rr", "cal_se_log_rr", "cal_log_lb", "cal_log_ub", "cal_p"])


@dataclass(frozen=True)
class Calibration:
    method: Method
    form: Form
    null: Null
    error_model: ErrorModel
    n_negative: int
    n_positive: int
    dropped: tuple[int, ...]  # positions of the unusable rows
    slopes_fitted: bool  # False: too few positive controls, so the null is shifted with slope 1
    largest_true_log_rr: float  # beyond this the error model is an extrapolation
    _for_p: Predictive = field(repr=False, compare=False)
    _for_interval: Predictive = field(repr=False, compare=False)

    @property
    def ease(self) -> float:
        """Expected absolute systematic error."""
        return self.null.ease

    def apply(self, log_rr: ArrayLike, se_log_rr: ArrayLike) -> pd.DataFrame:
        """A row for each estimate: NaN if it is unusable, infinite where a side is unbounded.

        The rows keep the index of `log_rr` if that is a Series.
        """
        rows = self._rows(_vector(log_rr), _vector(se_log_rr))
        index = log_rr.index if isinstance(log_rr, pd.Series) else None
        return pd.DataFrame(rows, index=index, columns=COLUMNS.copy())

    def significance_bounds(self, se: ArrayLike) -> tuple[Floats, Floats]:
        """The lower and upper log ratios at which the calibrated p is 0.05."""
        errors = _vector(se)
        return (
            significance_bound(self._for_p, errors, -1.0),
            significance_bound(self._for_p, errors, 1.0),
        )

    def _rows(self, log_rr: Floats, se: Floats) -> Floats:
        usable = is_usable(log_rr, se)
        effect, lb, ub, p = calibrate(self._for_p, self._for_interval, log_rr[usable], se[usable]).T
        rows = np.full((len(log_rr), len(COLUMNS)), np.nan)
        rows[usable] = np.column_stack([effect, (ub - lb) / (2 * Z_95), lb, ub, p])
        return rows


def fit_calibration(
    controls: pd.DataFrame, *, method: Method = "integrated", form: Form = "sd"
) -> Calibration:
    """Fit to the controls of one analysis.

    The columns are log_rr, se_log_rr, true_log_rr (0 for a negative control) and family (any
    label; a positive control has its parent's).
    """
    return _fit(Controls.from_frame(controls), method, form)


def leave_family_out(
    controls: pd.DataFrame,
    *,
    method: Method = "integrated",
    form: Form = "sd",
    fit_on: Flags | None = None,
) -> pd.DataFrame:
    """Calibrate each row by a fit without its family; NaN where too few controls remain.

    Rows whose `fit_on` is False are calibrated but never fitted on.
    """
    everyone = Controls.from_frame(controls)
    fitted = everyone if fit_on is None else everyone.where(np.asarray(fit_on, bool)[everyone.row])
    rows = np.full((len(controls), len(COLUMNS)), np.nan)
    for family in np.unique(everyone.family):
        try:
            calibration = _fit(fitted.where(fitted.family != family), method, form)
        except NotEstimableError:
            continue
        members = everyone.where(everyone.family == family)
        rows[members.row] = calibration._rows(members.log_rr, members.se)
    return pd.DataFrame(rows, index=controls.index, columns=COLUMNS.copy())


def _fit(given: Controls, method: Method, form: Form) -> Calibration:
    controls = given.where(given.usable)
    negatives, positives = controls.negatives, controls.positives
    if len(negatives) < MIN_CONTROLS:
        raise NotEstimableError(
            f"Calibration needs at least {MIN_CONTROLS} negative controls with an estimate and a "
            f"standard error, and has {len(negatives)}."
        )
    slopes_fitted = len(positives) >= MIN_CONTROLS
    if method == "ml":
        null = maximum_likelihood.fit_null(negatives)
        shifted = maximum_likelihood.shifted_null(null, form)
        model = maximum_likelihood.fit_error_model(controls, form) if slopes_fitted else shifted
        for_p = maximum_likelihood.plug_in(shifted, form)
        for_interval = maximum_likelihood.plug_in(model, form)
    else:
        posterior = integrated.NullPosterior.of(negatives)
        null = posterior.summary
        # One family cannot show how much families differ.
        slopes_fitted = slopes_fitted and bool(np.ptp(positives.family))
        trend = integrated.Trend.of(controls, null, form) if slopes_fitted else integrated.Trend()
        model = integrated.error_model(null, trend, form)
        for_p = for_interval = integrated.predictive(posterior, trend, form)
    return Calibration(
        method=method,
        form=form,
        null=null,
        error_model=model,
        n_negative=len(negatives),
        n_positive=len(positives),
        dropped=tuple(sorted(given.row[~given.usable].tolist())),
        slopes_fitted=slopes_fitted,
        largest_true_log_rr=float(controls.effect.max()) if slopes_fitted else 0.0,
        _for_p=for_p,
        _for_interval=for_interval,
    )


def _vector(values: ArrayLike) -> Floats:
    return np.array(values, dtype=np.float64, ndmin=1)
