"""Empirical calibration: measure systematic error on controls, then allow for it."""

from ohdsi_lite.stats.calibration.fit import (
    Calibration,
    Method,
    cross_validate,
    fit_calibration,
    leave_family_out,
)
from ohdsi_lite.stats.calibration.model import ErrorModel, Form, Null

__all__ = [
    "Calibration",
    "ErrorModel",
    "Form",
    "Method",
    "Null",
    "cross_validate",
    "fit_calibration",
    "leave_family_out",
]
