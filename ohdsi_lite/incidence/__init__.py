"""Incidence rates and proportions, as OHDSI's CohortIncidence defines them."""
