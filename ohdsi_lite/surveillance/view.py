"""Looks as a reader sees them: who signalled and when, and how the controls did."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from ohdsi_lite.core import Integers
from ohdsi_lite.report.blocks import Block, Heading
from ohdsi_lite.report.formats import (
    MISSING,
    capital,
    counted,
    exposure_of,
    number,
    percent,
    subject_of,
)
from ohdsi_lite.report.lookup import Lookup
from ohdsi_lite.store.tables import Record

if TYPE_CHECKING:
    from ohdsi_lite.report.figures import Plot

MOST_PLOTS = 24
_SET, _SERIES = ["analysis", "control_set"], ["analysis", "question_id"]
_NAMES = ["target", "comparator", "nesting", "outcome"]
_SCORES = [
    *_SET,
    "true_rr",
    "calibrated",
    "n",
    "signalled",
    "share",
    "half_by_look",
    "half_by_date",
]


def look_rows(rows: Lookup) -> pd.DataFrame:
    """A study's looks, with the names of their questions."""
    names = rows("estimate")[["analysis", "question_id", "control_set", *_NAMES]]
    looks = names.merge(rows("look"), on=["analysis", "question_id"])
    return looks.drop(columns=["site", "protocol_hash"])


def looks_remain(protocol: str, looks: pd.DataFrame) -> bool:
    plan = json.loads(protocol).get("surveillance")
    return bool(plan) and not (looks.look == len(plan["looks"])).any()


def look_scores(looks: pd.DataFrame) -> pd.DataFrame:
    """By analysis, set of controls and true ratio: how many controls have signalled, and the look
    by which half had. Those that have not count, so that a weak method cannot seem quick."""
    found: list[Record] = []
    for (analysis, name), own in looks[looks.true_rr.notna()].groupby(_SET, sort=False):
        dates = dict(zip(own.look, own.get("date", [None] * len(own)), strict=True))
        for true_rr, calibrated, n, first in _first_signals(own):
            half = int(first[(n - 1) // 2]) if 2 * len(first) >= n else None
            values = true_rr, calibrated, n, len(first), len(first) / n, half, dates.get(half)
            found.append(dict(zip(_SCORES, (analysis, name, *values), strict=True)))
    return pd.DataFrame(found, columns=_SCORES).astype({"half_by_look": "Int64"})


def _first_signals(controls: pd.DataFrame) -> Iterator[tuple[float, bool, int, Integers]]:
    """By true ratio and test: the controls with any events, and the looks of their signals."""
    for true_rr, rows in controls.groupby("true_rr"):
        if n := rows.question_id[rows.information > 0].nunique():
            for calibrated in (False, True) if controls.n_negative.any() else (False,):
                signals = rows[rows["cal_signal" if calibrated else "signal"].isin([True])]
                yield true_rr, calibrated, n, np.sort(signals.groupby("question_id").look.min())


@dataclass(frozen=True)
class WatchedQuestion:
    """The looks at one question of interest, in one analysis."""

    looks: pd.DataFrame
    planned: int
    calibrated: bool

    @property
    def name(self) -> str:
        first = self.looks.iloc[0]
        return str(first["name"]) + f" ({first.analysis})" * bool(first.analysis)

    @property
    def about(self) -> dict[str, str]:
        """A table of counts names only its outcomes."""
        first = next(self.looks.itertuples())
        named = subject_of(first) if first.analysis else {"Outcome": first.name}
        return named | {"Analysis": first.analysis}

    @property
    def tested(self) -> pd.DataFrame:
        return self.looks[self.looks.llr.notna()]

    def first_signal(self, *, calibrated: bool) -> str | None:
        signals = self.tested[self.tested["cal_signal" if calibrated else "signal"].astype(bool)]
        return _when(signals.iloc[0]) if len(signals) else None

    @property
    def headline(self) -> str:
        if self.tested.empty:
            return "Not tested"
        lacking = "" if self.calibrated else ", not calibrated"
        if signal := self.first_signal(calibrated=self.calibrated):
            return f"Signal at {signal}{lacking}"
        return f"No signal by {_when(self.tested.iloc[-1])}{lacking}"

    @property
    def tone(self) -> str:
        signalled = self.first_signal(calibrated=self.calibrated)
        return "caution" if signalled and not self.calibrated else "effect" if signalled else "open"

    @property
    def findings(self) -> list[str]:
        said, waiting = [], self.looks[self.looks.llr.isna()]
        if len(self.tested):
            last = self.tested.iloc[-1]
            said.append(
                f"By look {last.look} of {self.planned} there were {number(last.exposed_events, 0)}"
                f" exposed events, where {number(last.expected_events, 1)} would be expected."
            )
            if self.calibrated and (crude := self.first_signal(calibrated=False)):
                said.append(f"Without allowing for bias, it would signal at {crude}.")
            if not self.first_signal(calibrated=self.calibrated):
                said.append("The lack of a signal does not show that there is no risk.")
        if len(waiting):
            said.append(f"Not tested at {counted(len(waiting), 'look')}. {waiting.reason.iloc[-1]}")
        return said

    def plot(self) -> "Plot":
        from ohdsi_lite.report.figures import Plot
        from ohdsi_lite.surveillance.plots import boundary_plot

        drawn = ["look", "llr", "critical_value", "cal_critical_value", "signal", "cal_signal"]
        limits = self.tested["cal_" * self.calibrated + "critical_value"].astype(float)
        texts = [
            f"{capital(_when(row))}: {number(row.llr)}"
            + f", against a critical value of {number(value)}" * math.isfinite(value)
            + f"; {number(row.exposed_events, 0)} exposed events, "
            f"{number(row.expected_events, 1)} expected"
            for row, value in zip(self.tested.itertuples(), limits, strict=True)
        ]
        points = self.tested[drawn].astype(float).assign(text=texts)
        return Plot(boundary_plot, points, self.planned, self.calibrated)

    def table(self) -> pd.DataFrame:
        prefix = "cal_" * self.calibrated
        cells = [
            {
                "Look": _when(row).removeprefix("look "),
                "Exposed events": number(row.exposed_events, 0),
                "Expected": number(row.expected_events, 1),
                "Log likelihood ratio": number(row.llr),
                "Critical value": number(row.critical_value),
                "Calibrated critical value": number(row.cal_critical_value),
                "Alpha spent": number(getattr(row, prefix + "alpha_spent"), 4),
                "Null mean": number(row.null_mean),
                "Null SD": number(row.null_sd),
            }
            for row in self.tested.itertuples()
        ]
        return pd.DataFrame(cells)


def _when(row: Any) -> str:
    date = getattr(row, "date", None)
    return f"look {row.look}" + f" ({date})" * bool(date)


class SurveillanceView:
    most_plots = MOST_PLOTS

    def __init__(self, looks: pd.DataFrame, planned: int, alpha: float) -> None:
        self.planned, self.alpha, self.taken = planned, alpha, int(looks.look.max())
        self.scores = look_scores(looks)
        self._controls = looks[looks.true_rr.notna()]
        self.watched = [
            WatchedQuestion(own, planned, bool(own.n_negative.fillna(0).any()))
            for _, own in looks[looks.true_rr.isna()].groupby(_SERIES, sort=False)
        ]

    @classmethod
    def of(cls, rows: Lookup) -> Self | None:
        """None without looks, as in all that leaves a site."""
        try:
            if rows("look").empty:
                return None
        except KeyError:
            return None
        looks, plan = look_rows(rows), json.loads(rows("study").protocol.iloc[0])["surveillance"]
        names = [f"{row.outcome} with {exposure_of(row)}" for row in looks.itertuples()]
        return cls(looks.assign(name=names), len(plan["looks"]), plan["alpha"])

    def score_table(self) -> pd.DataFrame:
        cells, several = [], self.scores.control_set.nunique() > 1
        for (analysis, name, true_rr), own in self.scores.groupby([*_SET, "true_rr"], sort=False):
            row = {"Analysis": analysis} if analysis else {}
            row |= {"Set": name} if several else {}
            row["Controls"] = "Negative" if true_rr == 1 else f"Positive, ratio {true_rr:g}"
            for each in own.itertuples():
                kind = "calibrated" if each.calibrated else "uncalibrated"
                half = "not yet" if pd.isna(each.half_by_look) else str(each.half_by_look)
                row[f"Signalled, {kind}"] = f"{each.signalled} of {each.n}"
                row[f"Share, {kind}"] = percent(each.share)
                row[f"Half by look, {kind}"] = MISSING if true_rr == 1 else half
            cells.append(row)
        table = pd.DataFrame(cells).fillna(MISSING)
        return table.loc[:, (table != MISSING).any()]

    @property
    def cautions(self) -> list[str]:
        """Where more negative controls have signalled than alpha can explain."""
        from scipy.special import bdtrc

        best = self.scores[self.scores.true_rr == 1].drop_duplicates(_SET, keep="last")
        return [
            f"{row.signalled} of {row.n} negative controls have signalled"
            + f" in {row.analysis} ({row.control_set})" * bool(row.analysis)
            + f", more than an alpha of {self.alpha:g} explains. Do not trust a signal there."
            for row in best.itertuples()
            if row.signalled and bdtrc(row.signalled - 1, row.n, self.alpha) < 0.05
        ]

    def control_plots(self) -> Iterator[tuple[str, "Plot"]]:
        from ohdsi_lite.report.figures import Plot
        from ohdsi_lite.surveillance.plots import controls_plot

        for analysis, own in list(self._controls.groupby("analysis", sort=False))[:MOST_PLOTS]:
            shares = [
                (true_rr, calibrated, look, np.count_nonzero(first <= look) / n)
                for true_rr, calibrated, n, first in _first_signals(own)
                for look in range(1, self.taken + 1)
            ]
            if shares:
                points = pd.DataFrame(shares, columns=["true_rr", "calibrated", "look", "share"])
                yield str(analysis), Plot(controls_plot, points, self.planned, self.alpha)

    def blocks(self) -> Iterator[Block]:
        yield Heading(f"Surveillance: {self.taken} of {counted(self.planned, 'look')} taken")
        for each in self.watched:
            yield f"{each.name}: {each.headline}. {' '.join(each.findings)}"
        yield from self.cautions
        if len(self.scores):
            yield self.score_table()


def surveillance_blocks(rows: Lookup) -> list[Block]:
    view = SurveillanceView.of(rows)
    return list(view.blocks()) if view else []
