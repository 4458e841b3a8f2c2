"""What one analysis says about one question."""

import math
from dataclasses import dataclass
from typing import Any, Self

from ohdsi_lite.core import DIAGNOSTIC_LABELS, Check, Diagnostic, Status, Verdict
from ohdsi_lite.report import formats


@dataclass(frozen=True)
class Interval:
    """A ratio with its 95% interval. An open end is 0 or infinite; a missing value is NaN."""

    ratio: float = math.nan
    lower: float = math.nan
    upper: float = math.nan
    p: float = math.nan

    @classmethod
    def of(cls, row: Any, prefix: str = "") -> Self:
        return cls(*(getattr(row, prefix + name) for name in ("rr", "ci_95_lb", "ci_95_ub", "p")))

    @property
    def known(self) -> bool:
        return not (math.isnan(self.lower) or math.isnan(self.upper))

    @property
    def unbounded(self) -> bool:
        return self.lower == 0 or self.upper == math.inf

    @property
    def side(self) -> int:
        """1 if all of it is above no effect, -1 if all is below, otherwise 0."""
        return 1 if self.lower > 1 else -1 if self.upper < 1 else 0

    @property
    def span(self) -> str:
        return f"{formats.bound(self.lower)} to {formats.bound(self.upper)}"


@dataclass(frozen=True)
class Answer:
    analysis: str
    measure: str  # the ratio's name, such as "hazard ratio"
    status: Status
    verdict: Verdict
    overridden: bool
    reason: str | None
    uncalibrated: Interval
    calibrated: Interval
    diagnostics: list[Diagnostic]
    # The largest true ratio that the error model was fitted on: 1 without positive controls.
    largest_control: float
    no_calibration: str | None

    @property
    def passes(self) -> bool:
        return self.verdict is Verdict.OPEN

    @property
    def estimated(self) -> bool:
        return self.status is Status.ESTIMATED

    @property
    def best(self) -> Interval:
        return self.calibrated if self.calibrated.known else self.uncalibrated

    @property
    def shortfall(self) -> str:
        """The diagnostics that it does not pass, to follow its name in a sentence."""
        parts = []
        for status, words in ((Check.FAIL, "fails on"), (Check.NOT_EVALUATED, "lacks a check of")):
            if names := [DIAGNOSTIC_LABELS[d.name] for d in self.diagnostics if d.status is status]:
                parts.append(f"{words} {formats.listing(names)}")
        return ", and ".join(parts) or "has no diagnostics"

    @property
    def state(self) -> str:
        if self.status is Status.NOT_ESTIMABLE:
            return "not estimable"
        if self.estimated:
            return "opened by override" if self.overridden else "passes"
        return {
            Verdict.OPEN: "blinded, passes",
            Verdict.POOL_ONLY: "blinded, pool only",
            Verdict.SEALED: "blinded, does not pass",
        }[self.verdict]
