"""How well predicted risks match what happened."""
