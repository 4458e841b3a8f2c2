"""The methods section of a paper, written from a study's stored settings."""
