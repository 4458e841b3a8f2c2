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

    @property
    def one_sided(self) -> bool:
        """Whether one limit is all that there is, as with an arm without events."""
        return self.known and math.isnan(self.ratio) and (self.lower > 0) != (self.upper < math.inf)

    @property
    def figure(self) -> str:
        """The ratio, which never reads 1.00 in an interval that leaves out 1, or its one limit."""
        if self.one_sided and self.lower > 0:
            return f"at least {formats.bound(self.lower)}"
        if self.one_sided:
            return f"at most {formats.bound(self.upper)}"
        return formats.bound(self.ratio) if self.side else formats.ratio(self.ratio)

    @property
    def text(self) -> str:
        """As every page, notebook and terminal prints it."""
        if not self.known:
            return formats.MISSING
        return self.figure if self.one_sided else f"{self.figure} ({self.span})"


def ratio_cells(uncalibrated: Interval, calibrated: Interval) -> dict[str, str]:
    return {
        "Ratio (95% CI)": uncalibrated.text,
        "p": formats.p_value(uncalibrated.p),
        "Calibrated (95% CI)": calibrated.text,
        "Calibrated p": formats.p_value(calibrated.p),
    }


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
    primary: bool = False
    protected: bool = False  # its figures follow from counts that were blurred for release
    q: float = math.nan
    # Opened when it met its diagnostics, by an earlier version, and not by an override.
    lapsed: bool = False
    # What it was first unblinded as, before and after calibration, if that has changed.
    earlier: tuple[Interval, Interval] | None = None

    @property
    def cleared(self) -> bool:
        """No diagnostic stands in its way, though some may be inconclusive."""
        return self.verdict is Verdict.OPEN

    @property
    def inconclusive(self) -> list[str]:
        return self._labels(Check.INCONCLUSIVE)

    def _labels(self, status: Check) -> list[str]:
        names = (each.name for each in self.diagnostics if each.status == status)
        return [DIAGNOSTIC_LABELS[name] for name in dict.fromkeys(names)]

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
            if names := self._labels(status):
                parts.append(f"{words} {formats.listing(names)}")
        return ", and ".join(parts) or "has no diagnostics"

    @property
    def state(self) -> str:
        if self.status is Status.NOT_ESTIMABLE:
            return "not estimable"
        met = "inconclusive" if self.inconclusive else "passes"
        if self.estimated:
            return self.forced if self.overridden else met
        return {
            Verdict.OPEN: f"blinded, {met}",
            Verdict.POOL_ONLY: "blinded, pool only",
            Verdict.SEALED: "blinded, does not pass",
        }[self.verdict]

    @property
    def forced(self) -> str:
        """Why it is open against its verdict."""
        return "no longer passes" if self.lapsed else "opened by override"
