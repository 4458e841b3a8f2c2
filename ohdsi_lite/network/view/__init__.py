"""The pages of a network."""
