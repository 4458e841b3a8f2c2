"""A study's risk models, scored on its cohorts."""
