"""CDMs with a known truth. Shares no code with the statistics that it puts to the test."""

from ohdsi_lite.simulation.examples import (
    BENCHMARK_PERSONS,
    DEFAULT_EFFECT,
    DEFAULT_PERSONS,
    DEFAULT_UNMEASURED,
    TUTORIAL_PERSONS,
    simulate,
    simulate_benchmark,
    simulate_tutorial,
)
from ohdsi_lite.simulation.output import Simulation

__all__ = [
    "BENCHMARK_PERSONS",
    "DEFAULT_EFFECT",
    "DEFAULT_PERSONS",
    "DEFAULT_UNMEASURED",
    "TUTORIAL_PERSONS",
    "Simulation",
    "simulate",
    "simulate_benchmark",
    "simulate_tutorial",
]
