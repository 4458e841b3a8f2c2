"""The report of a threshold analysis."""
