"""Plain tables of people, events and codes, in place of a CDM."""
