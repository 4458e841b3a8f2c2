"""The methods benchmark's own tables."""
