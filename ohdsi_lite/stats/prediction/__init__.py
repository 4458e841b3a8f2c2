"""How well predicted risks match what happened, and the Cox models that predict them."""
