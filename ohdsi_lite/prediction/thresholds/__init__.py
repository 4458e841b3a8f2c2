"""From people to the tables of a threshold analysis."""
