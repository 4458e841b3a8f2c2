"""How a risk model will do in a population that has covariates but no outcomes."""
