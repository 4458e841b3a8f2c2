"""Validating predicted risks."""
