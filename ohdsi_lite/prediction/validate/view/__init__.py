"""Reports on risk models."""
