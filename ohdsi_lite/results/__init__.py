"""The results store: aggregates, each column declaring what it discloses."""
