"""Reports on risk models, drawn from their tables of aggregates."""
