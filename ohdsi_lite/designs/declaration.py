"""All that the rest of the package knows of a design. It loads no analysis and no plots."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any

from ohdsi_lite.core import POWER, Diagnostic
from ohdsi_lite.designs.settings import AnalysisSettings
from ohdsi_lite.designs.timeline import Timeline
from ohdsi_lite.designs.words import Estimand, Sentences, StoredSettings
from ohdsi_lite.report import formats
from ohdsi_lite.store.columns import ColumnKind, TablePolicy


@dataclass(frozen=True)
class Gauge:
    """How to show and read a diagnostic."""

    label: str
    quantity: str
    reading: str
    passes: str = "below"
    is_share: bool = False
    # Whether its value may leave a site, rounded, where both arms are large.
    exported: bool = False

    def value(self, diagnostic: Diagnostic) -> str:
        show = formats.percent if self.is_share else formats.number
        return show(diagnostic.value, apart_from=diagnostic.threshold)

    def limit(self, diagnostic: Diagnostic) -> str:
        limit = diagnostic.threshold
        if limit == math.inf:
            return "any finite value"
        return f"{self.passes} {100 * limit:g}%" if self.is_share else f"{self.passes} {limit:g}"


@dataclass(frozen=True)
class RangeGauge(Gauge):
    """A ratio that is 1 in a sound study. Its interval must reach the limit's range."""

    passes: str = "may be"

    def limit(self, diagnostic: Diagnostic) -> str:
        return f"{self.passes} {1 / diagnostic.threshold:.2g} to {diagnostic.threshold:g}"


COMMON_GAUGES = {
    POWER: Gauge(
        "power",
        "minimum detectable ratio",
        "The smallest true ratio that these data would usually detect, before allowing for bias. "
        "A smaller effect could easily be missed.",
    ),
    "ease": Gauge(
        "systematic error",
        "expected absolute systematic error",
        "How far bias moves a log ratio, going by the negative controls: 0 is none, and 0.25 is a "
        "factor of about 1.3. Calibration allows for bias, but a large one puts the design in "
        "doubt.",
    ),
}


@dataclass(frozen=True)
class OutcomeLoad:
    """What decides the memory that one outcome takes, where everybody's events are studied."""

    events: int
    # Of the target's people, with those that a positive control may add.
    users_events: int
    # The people with an event, and the observation periods of the target's people.
    cases: int
    users_periods: int
    mean_days_observed: float


@dataclass(frozen=True, kw_only=True)
class Design:
    settings: type[AnalysisSettings]
    # Classes, by their dotted names: one that meets `contract`, and an `AnalysisView`.
    analysis: str
    view: str
    # Takes the place of `analysis` in a subgroup. Without it, the settings are narrowed instead.
    of_subgroup: str | None = None
    # It has the macros shared(view) and outcome(view, question_id, answer).
    template: str
    # With a comparator, the people counted are two cohorts. Without, they are masked as cases.
    needs_comparator: bool
    # The bytes that a thread holds for one outcome, beyond what the arms' entries take.
    outcome_bytes: Callable[[Any, OutcomeLoad], float] = lambda settings, load: 100 * load.events

    # Its own result tables, each keyed by analysis, exposure and question.
    tables: Mapping[str, Mapping[str, ColumnKind]]
    # Those whose rows are written again on unblinding, with the column that tells rows apart.
    stand_ins: Mapping[str, str] = field(default_factory=dict)
    # Where its steps go. A table of its own counts the target's people in `subjects`.
    attrition: str = "attrition"
    gauges: Mapping[str, Gauge]
    # By table, the columns of an opened question that tell its arms' deaths.
    deaths: Mapping[str, Sequence[str]] = field(default_factory=dict)

    # None of its tables leaves a site unless it is named here.
    exports: Mapping[str, TablePolicy] = field(default_factory=dict)
    # The most comparators for each target, whose number would undo the target's rounding.
    most_matches: Callable[[StoredSettings], int]
    # Whether a comparator may have that many targets instead.
    matches_both_ways: Callable[[StoredSettings], bool] = lambda _: False
    # Whether the estimate and its events give back the ratio of the arms' sizes.
    is_crude: Callable[[StoredSettings], bool] = lambda _: False

    estimand: Callable[[StoredSettings], Estimand]
    measure: Callable[[StoredSettings], str]  # the name of the ratio
    # What the two counts of people, and of events, in `estimate` are.
    people: str
    events: str
    # The analysis as a paper tells it, always on the same topics, and what it needs to pass under
    # the study's thresholds.
    methods: Callable[[StoredSettings], Sentences]
    checks: Callable[[StoredSettings, StoredSettings], list[str]]
    # For the protocol's diagram.
    timeline: Callable[[StoredSettings], Timeline]

    @property
    def prepare(self) -> Any:
        return resolve_name(self.analysis)

    @property
    def prepare_subgroup(self) -> Any:
        return resolve_name(self.of_subgroup or self.analysis)

    def view_of(self, rows: object, analysis: str, exposure_id: str) -> object:
        return resolve_name(self.view)(rows, analysis, exposure_id, self.attrition)
