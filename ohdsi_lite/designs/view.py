"""What the report needs to know about a design."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ohdsi_lite.core import POWER, Diagnostic
from ohdsi_lite.designs.common.phrases import Sentences, Settings
from ohdsi_lite.report import formats
from ohdsi_lite.report.lookup import Lookup


@dataclass(frozen=True)
class Gauge:
    """How to show and read a diagnostic."""

    quantity: str
    reading: str
    passes: str = "below"
    is_share: bool = False

    def value(self, diagnostic: Diagnostic) -> str:
        show = formats.percent if self.is_share else formats.number
        return show(diagnostic.value, apart_from=diagnostic.threshold)

    def limit(self, diagnostic: Diagnostic) -> str:
        limit = diagnostic.threshold
        return f"{self.passes} {100 * limit:g}%" if self.is_share else f"{self.passes} {limit:g}"


COMMON_GAUGES = {
    POWER: Gauge(
        "minimum detectable ratio",
        "The smallest true ratio that these data would usually detect, before allowing for bias. "
        "A smaller effect could easily be missed.",
    ),
    "ease": Gauge(
        "expected absolute systematic error",
        "How far bias moves a log ratio, going by the negative controls: 0 is none, and 0.25 is a "
        "factor of about 1.3. Calibration allows for bias, but a large one puts the design in "
        "doubt.",
    ),
}


@dataclass(frozen=True)
class DesignView:
    # A template with the macros shared(details) and outcome(details, question_id, answer).
    partial: str
    # Gathers what the partial shows, from the results, an analysis and an exposure's id.
    details: Callable[[Lookup, str, str], object]
    # The name of the ratio, from the analysis's settings.
    measure: Callable[[Settings], str]
    gauges: Mapping[str, Gauge]
    # What the two counts of people, and of events, in `estimate` are.
    people: str
    events: str
    # For the methods section: the analysis from its settings, always on the same topics, and what
    # it needs to pass, from those and the study's limits.
    methods: Callable[[Settings], Sentences]
    checks: Callable[[Settings, Settings], list[str]]
