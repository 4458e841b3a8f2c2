"""The self-controlled case series' own tables."""
