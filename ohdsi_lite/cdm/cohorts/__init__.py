"""Cohort definitions, and how they are checked and built."""
