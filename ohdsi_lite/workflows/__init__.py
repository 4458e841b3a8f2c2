"""Whole jobs, as plain loops over the layers below."""
