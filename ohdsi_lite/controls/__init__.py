"""Negative and positive controls."""
