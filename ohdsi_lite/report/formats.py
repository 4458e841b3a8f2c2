"""Numbers, ratios and lists as a reader sees them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Self

import pandas as pd

MISSING = "\N{EN DASH}"
_MOST_DECIMALS = 6


def number(value: float, decimals: int = 2, *, apart_from: float | None = None) -> str:
    """With more decimals where rounding would hide which side of `apart_from` it is on."""
    if pd.isna(value):
        return MISSING
    if apart_from is not None and value != apart_from:
        while decimals < _MOST_DECIMALS and round(value, decimals) == round(apart_from, decimals):
            decimals += 1
    text = f"{value:z,.{decimals}f}" if abs(value) < 1e9 else f"{value:.1e}"
    return text.replace("inf", "\N{INFINITY}").replace("-", "\N{MINUS SIGN}")


def count(value: float) -> str:
    """A masked count is stored as minus the minimum cell count."""
    return f"<{number(-value, 0)}" if pd.notna(value) and value < 0 else number(value, 0)


def percent(share: float, *, apart_from: float | None = None) -> str:
    """Never 0% or 100% by rounding alone."""
    if pd.isna(share):
        return MISSING
    mark = round(share) if apart_from is None else apart_from
    return number(100 * share, 0, apart_from=100 * mark) + "%"


def ratio(value: float) -> str:
    if value == 0 or value >= 100:
        return count(value)
    return "<0.01" if value < 0.01 else number(value)


def bound(value: float) -> str:
    """An interval's end, which must show its side of 1."""
    return number(value, apart_from=1) if abs(value - 1) < 0.01 else ratio(value)


def p_value(p: float) -> str:
    return "<0.001" if p < 0.001 else number(p, 3, apart_from=0.05)


def change(value: float) -> str:
    """A finite ratio in everyday words."""
    if value >= 1.995:
        return f"{number(value, 1 if value < 100 else 0)} times as high"
    if value == 1:
        return "no change"
    return f"{percent(abs(value - 1))} {'higher' if value > 1 else 'lower'}"


def plain(text: str) -> str:
    """For a terminal, whose encoding may lack the typographic signs."""
    signs = {"\N{INFINITY}": "unbounded", "\N{MINUS SIGN}": "-", MISSING: "-"}
    return text.translate(str.maketrans(signs))


def moment(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M} UTC"


def capital(text: str) -> str:
    """Names within it keep their case."""
    return text[:1].upper() + text[1:]


def listing(items: Iterable[str]) -> str:
    *most, last = dict.fromkeys(items)
    return f"{', '.join(most)} and {last}" if most else last


def counted(n: int, one: str, many: str | None = None) -> str:
    return f"{count(n)} {one if n == 1 else many or one + 's'}"


def part_of(share: float, n: int) -> str:
    """The counts behind a share."""
    return f"{round(share * n):,} of {n:,}" if math.isfinite(share) else ""


def own_settings_of(row: Any) -> str:
    """Of a question with settings of its own, their words. They end its set of controls' name."""
    own = isinstance(getattr(row, "own_settings", None), str)
    return str(row.control_set).rpartition(" (")[2].removesuffix(")") if own else ""


def exposure_of(row: Any) -> str:
    """The cohorts that a row of `estimate` compares."""
    arms = " against ".join(filter(None, (row.target, row.comparator)))
    return f"{arms} in {row.nesting}" if row.nesting else arms


def arms_of(row: Any) -> dict[str, str]:
    """The same under headings, as a figure or a download names them."""
    named = {"Target": row.target, "Comparator": row.comparator, "Among": row.nesting}
    return {heading: name for heading, name in named.items() if name}


def subject_of(row: Any) -> dict[str, str]:
    return {"Outcome": row.outcome} | arms_of(row)


@dataclass(frozen=True)
class RatioInterval:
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
        return f"{bound(self.lower)} to {bound(self.upper)}"

    @property
    def one_sided(self) -> bool:
        """Whether one limit is all that there is, as with an arm without events."""
        return self.known and math.isnan(self.ratio) and (self.lower > 0) != (self.upper < math.inf)

    @property
    def figure(self) -> str:
        """The ratio, which never reads 1.00 in an interval that leaves out 1, or its one limit."""
        if self.one_sided and self.lower > 0:
            return f"at least {bound(self.lower)}"
        if self.one_sided:
            return f"at most {bound(self.upper)}"
        return bound(self.ratio) if self.side else ratio(self.ratio)

    @property
    def text(self) -> str:
        """As every page, notebook and terminal prints it."""
        if not self.known:
            return MISSING
        return self.figure if self.one_sided else f"{self.figure} ({self.span})"


def ratio_cells(uncalibrated: RatioInterval, calibrated: RatioInterval) -> dict[str, str]:
    return {
        "Ratio (95% CI)": uncalibrated.text,
        "p": p_value(uncalibrated.p),
        "Calibrated (95% CI)": calibrated.text,
        "Calibrated p": p_value(calibrated.p),
    }
