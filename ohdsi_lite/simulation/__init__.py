"""CDMs with a known truth."""
