"""Risk models as files, and the tables of people that they are scored on."""
