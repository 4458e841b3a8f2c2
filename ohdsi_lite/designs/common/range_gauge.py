"""The gauge of a ratio that is 1 in a sound study, and may stray either way."""

from dataclasses import dataclass

from ohdsi_lite.core import Diagnostic
from ohdsi_lite.designs.view import Gauge


@dataclass(frozen=True)
class RangeGauge(Gauge):
    """The ratio's interval must reach the range from the limit's inverse to the limit."""

    passes: str = "may be"

    def limit(self, diagnostic: Diagnostic) -> str:
        return f"{self.passes} {1 / diagnostic.threshold:.2g} to {diagnostic.threshold:g}"
