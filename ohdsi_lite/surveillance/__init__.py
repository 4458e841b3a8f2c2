"""Repeated looks at growing data, with the chance of a false signal under control."""
