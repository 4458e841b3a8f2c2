"""Reading the source and the target of a transport analysis."""
