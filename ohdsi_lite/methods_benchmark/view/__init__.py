"""The report of a methods benchmark."""
