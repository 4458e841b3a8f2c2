"""A CDM in files."""
