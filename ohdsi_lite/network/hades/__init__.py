"""CohortMethod's results tables."""
