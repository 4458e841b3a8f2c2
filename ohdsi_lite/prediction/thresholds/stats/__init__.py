"""The arithmetic of thresholds."""
