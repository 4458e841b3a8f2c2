"""HADES's default baseline covariates, as a sparse matrix."""
