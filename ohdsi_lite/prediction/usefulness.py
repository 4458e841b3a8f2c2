"""Over which thresholds acting on a model beats treating everyone and nobody, in words."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ohdsi_lite.prediction.results import figure, risk_text
from ohdsi_lite.prediction.stats.decisions import beats_both, stretches
from ohdsi_lite.report.formats import MISSING, listing, percent

BOTH = "both treating everyone and treating nobody"
CANNOT_TELL = f"Whether acting on the model beats {BOTH} cannot be told"
_MOST_STRETCHES, _ROWS = 3, 10
_FEWEST_TREATED = 0.001  # the share of people below which an estimate alone says nothing

Stretch = tuple[float, float]


def threshold_text(threshold: float) -> str:
    return f"{100 * threshold:.4g}%"


def stretch_text(stretch: Stretch) -> str:
    low, high = map(threshold_text, stretch)
    return f"at {low}" if low == high else f"from {low} to {high}"


def at_thresholds(found: list[Stretch]) -> str:
    """The longest come first, and only those are named."""
    if found[0][0] == found[0][1] and not found[1:]:
        return f"at a threshold of risk of {threshold_text(found[0][0])}"
    named = [*map(stretch_text, sorted(found[:_MOST_STRETCHES]))]
    named += ["at some others"] * bool(found[_MOST_STRETCHES:])
    return f"at thresholds of risk {listing(named)}"


class Usefulness:
    """Of one model's decision curve."""

    def __init__(self, curve: pd.DataFrame) -> None:
        self.curve = curve = curve.sort_values("threshold", ignore_index=True)
        self._likely, self._sure = beats_both(curve)
        # The thresholds that a report tells of.
        self.told = (
            curve.treated >= min(_FEWEST_TREATED, curve.treated.max())
        ).to_numpy() | self._sure
        self.sure = stretches(curve.threshold, self._sure)

    @cached_property
    def likely(self) -> Stretch | None:
        """By the estimates: the stretch around the longest sure one, or else the longest."""
        found = stretches(self.curve.threshold, self._likely & self.told)
        around = (each for each in found if not self.sure or each[0] <= self.sure[0][0] <= each[1])
        return next(around, None)

    def is_sure_at(self, threshold: float) -> bool:
        return any(low <= threshold <= high for low, high in self.sure)

    def as_record(self) -> list[dict[str, float]]:
        return [{"from": low, "to": high} for low, high in sorted(self.sure)]

    @property
    def sentence(self) -> str:
        if self.likely is None:
            return f"At no threshold of risk does acting on the model beat {BOTH}."
        likely = stretch_text(self.likely)
        if self.curve[["treated_risk_lb", "spared_risk_ub"]].isna().all(axis=None):
            return (
                f"By the estimates, acting on the model beats {BOTH} "
                f"{at_thresholds([self.likely])}. No interval says whether chance could explain it."
            )
        if not self.sure:
            return (
                f"At no threshold of risk is acting on the model shown to beat {BOTH}. By the "
                f"estimates it does {likely}, but chance could explain that."
            )
        wider = f" By the estimates alone it does {likely}." * (self.likely != self.sure[0])
        sure = at_thresholds(self.sure)
        return f"Acting on the model beats {BOTH} {sure}, with 95% confidence.{wider}"

    def listed(self, *wanted: float) -> pd.DataFrame:
        """At round thresholds, at the ends of the longest sure stretch, and at those wanted."""
        curve = self.curve.assign(likely=self._likely, sure=self._sure)
        steps = np.round(curve.threshold / curve.threshold.diff().median(), 6)
        every = next((n for n in (1, 2, 5) if self.told.sum() <= n * _ROWS), 10)
        named = curve.threshold.isin([*wanted, *(self.sure[0] if self.sure else ())])
        return curve[named | (self.told & (steps % every == 0))].dropna(subset="net_benefit")

    def table(self, *wanted: float) -> pd.DataFrame:
        """Those rows as text."""
        return pd.DataFrame(map(_cells, self.listed(*wanted).itertuples()))


def _cells(row: Any) -> dict[str, str]:
    return {
        "Threshold": threshold_text(row.threshold),
        "Beats both?": "yes" if row.sure else "not shown" if row.likely else "no",
        "People treated": percent(row.treated),
        "Risk of the treated (95% CI)": _side(row, "treated_risk"),
        "Risk of the rest (95% CI)": _side(row, "spared_risk"),
        "Net benefit": figure(row.net_benefit, "net_benefit"),
        "Net benefit of treating everyone": figure(row.treat_all, "net_benefit"),
    }


def _side(row: Any, name: str) -> str:
    risk, lb, ub = (getattr(row, name + end) for end in ("", "_lb", "_ub"))
    if pd.isna(risk):
        return MISSING
    return risk_text(risk) + ("" if pd.isna(lb) else f" ({risk_text(lb)} to {risk_text(ub)})")
