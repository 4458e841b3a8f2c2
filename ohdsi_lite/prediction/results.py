"""What the results on risk models share: tables that show themselves, and words for figures."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import field
from typing import Any

import pandas as pd

from ohdsi_lite.report.blocks import Block, Reported
from ohdsi_lite.report.formats import MISSING, number
from ohdsi_lite.stats.intervals import Interval

# O/E or a slope is off if its interval leaves out 1 and its estimate is beyond the first factor.
# It holds if the whole interval is within the second.
MATTERS, TOLERATED = 1.1, 4 / 3
IN_DOUBT = "Inconclusive: those lost to follow-up may differ from the rest"
LIMITS = ("estimate", "lb", "ub")
_RATIOS = ("oe_ratio", "calibration_slope", "oe_ratio_range", "calibration_slope_range")


class RiskResult(Reported):
    """The command line prints the answer, and sends the warnings to standard error."""

    def answer(self) -> Iterator[Block]:
        raise NotImplementedError

    @property
    def warnings(self) -> list[str]:
        raise NotImplementedError

    def _blocks(self) -> list[Block]:
        return [*self.answer(), *self.warnings]


class RiskTables(RiskResult):
    notices: pd.DataFrame

    def tables(self) -> dict[str, pd.DataFrame]:
        """Every measure and curve, by the name of its attribute."""
        found = vars(self).items()
        return {name: t for name, t in found if isinstance(t, pd.DataFrame) and len(t.columns)}

    @property
    def warnings(self) -> list[str]:
        return list(self.notices.message)


def empty_table(*columns: str) -> Any:
    return field(default_factory=lambda: pd.DataFrame(columns=list(columns)))


def labelled(rows: pd.DataFrame, **labels: Any) -> pd.DataFrame:
    return rows.assign(**labels)[[*labels, *rows]]


def gathered(parts: Iterable[tuple[str, pd.DataFrame]]) -> dict[str, pd.DataFrame]:
    """One table for each name."""
    frames: dict[str, list[pd.DataFrame]] = {}
    for name, rows in parts:
        frames.setdefault(name, []).append(rows)
    return {name: pd.concat(each, ignore_index=True) for name, each in frames.items()}


def figure(value: float, metric: str, *, limit: bool = False) -> str:
    """Small errors and benefits keep two digits, as a rare outcome needs."""
    if metric in _RATIOS:
        return number(value, 2, apart_from=1 if limit else None)
    small = 0 < abs(value) < 0.01
    return number(value, min(1 - math.floor(math.log10(abs(value))), 6) if small else 3)


def with_limits(interval: Interval, metric: str) -> str:
    if math.isnan(interval.estimate):
        return MISSING
    lb, ub = (figure(value, metric, limit=True) for value in (interval.lb, interval.ub))
    return f"{figure(interval.estimate, metric)} ({lb} to {ub})"


def risk_text(risk: float) -> str:
    decimals = 1 if risk >= 0.01 or not risk > 0 else 1 - math.floor(math.log10(100 * risk))
    return number(100 * risk, decimals) + "%"


def limits(interval: Interval, decimals: int = 2) -> str:
    estimate = number(interval.estimate, decimals)
    lb, ub = (number(end, decimals, apart_from=1) for end in (interval.lb, interval.ub))
    return estimate if math.isnan(interval.lb) else f"{estimate} ({lb} to {ub})"


def holds(ratio: Interval) -> bool:
    return ratio.lb > 1 / TOLERATED and ratio.ub < TOLERATED


def allowances(about: Any) -> list[str]:
    """What was done about deaths and losses. `about` is a row of `sample`."""
    said = []
    if about.death_risk > 0:
        limits = f" ({risk_text(about.death_risk_lb)} to {risk_text(about.death_risk_ub)})"
        said.append(
            f"The risk of dying first is {risk_text(about.death_risk)}"
            f"{limits * (about.death_risk_ub > 0)}, and the dead count as not having the event."
        )
    if about.loss_strata > 1:
        said.append(
            "Some kinds of people were lost to follow-up sooner, so censoring was estimated "
            f"within {about.loss_strata} groups of people alike in that."
        )
    return said
