"""Reading an OMOP CDM: sources, checks, cohorts and covariates."""
