"""Scoring methods on a reference set."""
