"""Measuring an analysis's bias on one set of controls, and allowing for it."""

from dataclasses import asdict

import numpy as np
import pandas as pd

from ohdsi_lite.core import Diagnostic
from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.release.verdict import ease_diagnostic, unsound
from ohdsi_lite.stats.calibration import Calibration, fit_calibration, leave_family_out
from ohdsi_lite.stats.calibration.controls import is_usable
from ohdsi_lite.store.cache import StepCache
from ohdsi_lite.store.tables import Record, Rows
from ohdsi_lite.study.model import CalibrationSettings
from ohdsi_lite.workflows.scoring import metric_rows

PLOTTED_ERRORS = np.linspace(0, 1.5, 61)


class ControlSet:
    """The controls of one analysis and comparison. They share a null with no others."""

    def __init__(
        self,
        estimates: pd.DataFrame,
        diagnostics: pd.DataFrame,
        settings: CalibrationSettings,
        cache: StepCache,
    ) -> None:
        """`estimates` has the set's questions of interest too, still blinded."""
        self._settings = settings
        rows = estimates[estimates.true_rr.notna()]
        controls = pd.DataFrame(
            {
                "log_rr": rows.log_rr,
                "se_log_rr": rows.se_log_rr,
                "true_log_rr": np.log(rows.true_rr),
                "family": rows.parent_id.where(rows.parent_id.notna(), rows.question_id),
            }
        )
        usable = is_usable(controls.log_rr.to_numpy(), controls.se_log_rr.to_numpy())
        used = usable & _fit_to_use(estimates, diagnostics)[rows.index].to_numpy()
        options = {"method": settings.method, "form": settings.error_model}
        self.calibration: Calibration | None = None
        self._reason: str | None = None
        try:
            self.calibration = fit_calibration(controls[used], **options)  # type: ignore[arg-type]
        except NotEstimableError as reason:
            self._reason = str(reason)
        left_out = cache.step(
            "calibrations",
            (controls.to_dict("list"), used, settings),
            lambda: {"rows": leave_family_out(controls, fit_on=used, **options)},  # type: ignore[arg-type]
        )["rows"].set_axis(rows.index)
        self.controls = rows.assign(used_for_calibration=used, **_as_ratios(left_out))

    def diagnostic(self, limit: float) -> Diagnostic:
        if self.calibration is None:
            return Diagnostic.not_evaluated("ease", limit, str(self._reason))
        return ease_diagnostic(self.calibration.ease, self.calibration.n_negative, limit)

    def calibrated(self, estimates: pd.DataFrame) -> pd.DataFrame:
        if self.calibration is None:
            return estimates
        rows = self.calibration.apply(estimates.log_rr, estimates.se_log_rr)
        return estimates.assign(**_as_ratios(rows))

    def tables(self) -> dict[str, Rows]:
        fitted = self.calibration
        row: Record = {"method": self._settings.method, "form": self._settings.error_model}
        if fitted is None:
            return {
                "calibration": [row | {"reason": self._reason}],
                "metric": metric_rows(self.controls),
            }
        row |= {
            "n_negative": fitted.n_negative,
            "n_positive": fitted.n_positive if fitted.slopes_fitted else 0,
            "null_mean": fitted.null.mean,
            "null_sd": fitted.null.sd,
            "ease": fitted.ease,
        }
        lower, upper = fitted.significance_bounds(PLOTTED_ERRORS)
        return {
            "calibration": [row | asdict(fitted.error_model)],
            "calibration_bound": pd.DataFrame(
                {"se_log_rr": PLOTTED_ERRORS, "lower": lower, "upper": upper}
            ),
            "metric": metric_rows(self.controls),
        }


def _fit_to_use(estimates: pd.DataFrame, diagnostics: pd.DataFrame) -> pd.Series:
    """In a sound analysis, a control whose own people fail a diagnostic says nothing about it.

    An analysis that fails as a whole keeps all its controls, since they are how its bias shows.
    """
    failed = diagnostics[unsound(diagnostics)]
    failed_exposures = failed.exposure_id[failed.question_id.isna()]
    of_interest = estimates.exposure_id[estimates.true_rr.isna() & ~estimates.believed_effect]
    if of_interest.isin(failed_exposures).all():
        return pd.Series(True, estimates.index)
    return ~estimates.question_id.isin(failed.question_id) & ~estimates.exposure_id.isin(
        failed_exposures
    )


def _as_ratios(calibrated: pd.DataFrame) -> dict[str, pd.Series]:
    with np.errstate(over="ignore"):
        return {
            "cal_log_rr": calibrated.cal_log_rr,
            "cal_se_log_rr": calibrated.cal_se_log_rr,
            "cal_rr": np.exp(calibrated.cal_log_rr),
            "cal_ci_95_lb": np.exp(calibrated.cal_log_lb),
            "cal_ci_95_ub": np.exp(calibrated.cal_log_ub),
            "cal_p": calibrated.cal_p,
        }
