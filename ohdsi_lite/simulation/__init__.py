"""CDMs with a known truth. Shares no code with the statistics that it puts to the test."""

from ohdsi_lite.simulation.demo import (
    DEFAULT_EFFECT,
    DEFAULT_PERSONS,
    DEFAULT_UNMEASURED,
    Simulation,
    simulate,
)

__all__ = ["DEFAULT_EFFECT", "DEFAULT_PERSONS", "DEFAULT_UNMEASURED", "Simulation", "simulate"]
