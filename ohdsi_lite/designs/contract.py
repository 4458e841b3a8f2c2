"""What a design is. It computes on plain data, and never calibrates, blinds or publishes."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from ohdsi_lite.controls.positive import TimeAtRisk
from ohdsi_lite.core import POWER, Diagnostic, Estimate, Exposure
from ohdsi_lite.designs.inputs import Needs, StudyData
from ohdsi_lite.designs.settings import DiagnosticThresholds
from ohdsi_lite.stats.events import Events
from ohdsi_lite.store.tables import Rows

# Each band spans three to ten times as many events as the one above it.
POWER_BANDS = (1.25, 2.0, 4.0)
RARITY = "rare_outcome"


@dataclass(frozen=True)
class DiagnosticResults:
    """All that can be said without hinting at the effect."""

    diagnostics: list[Diagnostic] = field(default_factory=list)
    # Columns of the estimate table.
    counts: Mapping[str, int] = field(default_factory=dict)
    tables: Mapping[str, Rows] = field(default_factory=dict)
    # Why there can be no estimate, where that is plain before looking.
    not_estimable: str | None = None


@dataclass(frozen=True)
class Effect:
    """The estimate, and whatever else hints at it.

    Its counts, and its rows of a table that both give, take the place of the diagnosis's.
    """

    estimate: Estimate
    counts: Mapping[str, int] = field(default_factory=dict)
    tables: Mapping[str, Rows] = field(default_factory=dict)
    # Each arm's side of `absolute_effect`. It is worked out on request: no positive control's is.
    absolute: Callable[[], Rows] = list


class Sample(Protocol):
    """The people and time that one analysis uses for one outcome.

    `detailed` asks for the tables that a report shows for a question of interest.
    """

    def diagnose(self, *, detailed: bool) -> DiagnosticResults: ...

    def estimate(self, *, detailed: bool) -> Effect: ...


class Prepared(Protocol):
    """One analysis of one exposure. Several threads may take samples from it at once."""

    def __init__(self, data: StudyData, settings: Any, exposure: Exposure) -> None: ...

    @classmethod
    def needs(cls, data: StudyData, settings: Any, exposure: Exposure) -> Needs:
        """What must be extracted first. Here `data` holds only the cohorts."""

    def diagnose(self, *, detailed: bool) -> DiagnosticResults:
        """What holds whatever the outcome."""

    def sample(self, outcome: Events) -> Sample: ...

    def time_at_risk(self, outcome: Events) -> TimeAtRisk:
        """Where this analysis would see an effect of the target, for positive controls."""


def power_diagnostic(mdrr: float, events: int, limits: DiagnosticThresholds) -> Diagnostic:
    reach = f"a ratio of {mdrr:,.2f} or more" if mdrr < 1e6 else "no ratio"
    detail = f"With {events:,} informative events, {reach} would be detected 80% of the time."
    return Diagnostic.judged(POWER, mdrr, limits.max_mdrr, mdrr < limits.max_mdrr, detail)


def while_blinded(diagnostic: Diagnostic) -> Diagnostic:
    """Power, and the share of people with the outcome, only as the top of a band.

    Each gives back the number of events, and two analyses that weigh the arms differently would
    then give the effect.
    """
    if diagnostic.name == RARITY:
        doublings = math.ceil(math.log2(max(diagnostic.value / diagnostic.threshold, 0.5)))
        most = min(diagnostic.threshold * 2.0**doublings, 1.0)
        detail = f"At most {most:.1%}. The exact share is hidden while the question is blinded."
        return replace(diagnostic, value=most, detail=detail)
    if diagnostic.name != POWER:
        return diagnostic
    mdrr, limit = diagnostic.value, diagnostic.threshold
    edges = [1.0, *(edge for edge in POWER_BANDS if edge < limit), limit]
    top = next((edge for edge in edges if mdrr < edge), math.inf)
    bottom = max(edge for edge in edges if edge < top)
    band = f"from {bottom:g} to {top:g}" if math.isfinite(top) else f"{bottom:g} or more"
    detail = (
        f"The smallest ratio that would be detected 80% of the time is {band}. The exact figure "
        "and the number of events are hidden while the question is blinded."
    )
    return replace(diagnostic, value=top, detail=detail)


def band(count: int) -> tuple[int, int]:
    """All that may be said of a blinded question's events: 0 to 9, 10 to 99, and so on."""
    above = 10 ** len(str(count))
    return above // 10 if count >= 10 else 0, above - 1
