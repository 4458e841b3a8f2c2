"""HADES's default baseline covariates, as a sparse matrix."""

from ohdsi_lite.cdm.covariates.extract import extract_covariates
from ohdsi_lite.cdm.covariates.matrix import Covariates

__all__ = ["Covariates", "extract_covariates"]
