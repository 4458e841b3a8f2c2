"""The arithmetic of transport."""
