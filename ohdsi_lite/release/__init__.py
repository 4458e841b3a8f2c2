"""The one door by which results leave the private store."""
