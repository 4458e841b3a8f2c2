"""The report of a transport analysis."""
