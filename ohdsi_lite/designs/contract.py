"""What a design is. It never calibrates, blinds or publishes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from ohdsi_lite.controls.positive import TimeAtRisk
from ohdsi_lite.core import POWER, Diagnostic, Estimate, Exposure
from ohdsi_lite.designs.data import StudyData
from ohdsi_lite.designs.settings import AnalysisSettings, Limits
from ohdsi_lite.stats.events import Events
from ohdsi_lite.store.tables import Rows


@dataclass(frozen=True)
class Diagnosis:
    """All that can be said without hinting at the effect."""

    diagnostics: list[Diagnostic] = field(default_factory=list)
    # Columns of the estimate table.
    counts: Mapping[str, int] = field(default_factory=dict)
    tables: Mapping[str, Rows] = field(default_factory=dict)
    # Why there can be no estimate, where that is plain before looking.
    obstacle: str | None = None


@dataclass(frozen=True)
class Effect:
    """The estimate, and whatever else hints at it."""

    estimate: Estimate
    counts: Mapping[str, int] = field(default_factory=dict)
    tables: Mapping[str, Rows] = field(default_factory=dict)


class Sample(Protocol):
    """The people and time that one analysis uses for one outcome.

    `detailed` asks for the tables that a report shows for a question of interest.
    """

    def diagnose(self, *, detailed: bool) -> Diagnosis: ...

    def estimate(self, *, detailed: bool) -> Effect: ...


class Prepared(Protocol):
    """One analysis of one exposure. Several threads may take samples from it at once."""

    def diagnose(self, *, detailed: bool) -> Diagnosis:
        """What holds whatever the outcome."""

    def sample(self, outcome: Events) -> Sample: ...

    def time_at_risk(self, outcome: Events) -> TimeAtRisk:
        """Where this analysis would see an effect of the target, for positive controls."""


@dataclass(frozen=True)
class Design:
    settings: type[AnalysisSettings]
    prepare: Callable[[StudyData, Any, Exposure], Prepared]
    needs_comparator: bool


def power_diagnostic(mdrr: float, events: int, limits: Limits) -> Diagnostic:
    reach = f"a ratio of {mdrr:,.2f} or more" if mdrr < 1e6 else "no ratio"
    detail = f"With {events:,} events in all, {reach} would be detected 80% of the time."
    return Diagnostic.judged(POWER, mdrr, limits.max_mdrr, mdrr < limits.max_mdrr, detail)
