"""Stored rates, as a table for programs, as text, and as a part of a report."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ohdsi_lite.designs.settings import DAYS_A_YEAR
from ohdsi_lite.incidence.arithmetic import COUNTS
from ohdsi_lite.incidence.rates import BLINDED, IDS, STRATA
from ohdsi_lite.incidence.settings import IncidenceSettings
from ohdsi_lite.report.blocks import MOST_ROWS, Block, Heading
from ohdsi_lite.report.formats import MISSING, count, counted, number
from ohdsi_lite.report.labels import cohort_labels, in_words
from ohdsi_lite.report.lookup import Lookup

if TYPE_CHECKING:
    from ohdsi_lite.report.figures import Plot

LISTED_OUTCOMES, LISTED_ROWS, PLOTTED_OUTCOMES, PLOTTED_SERIES = 50, 40, 12, 6
_KEYS = ["site", "incidence", *IDS]
_NAMES = ["target_name", "outcome_name", "time_at_risk", "subgroup_name"]
_COLUMNS = [
    *("site", "incidence", *_NAMES, "age_group_name", "gender_name", "start_year", "status"),
    *COUNTS,
    *("incidence_proportion_p100p", "proportion_lb", "proportion_ub"),
    *("incidence_rate_p100py", "rate_lb", "rate_ub"),
    *("target", "outcome", *IDS, "age_group_id", "gender_id"),
]
_RULES = (
    "Incidence was counted as in OHDSI's CohortIncidence. Time at risk ended with observation, and "
    "a person's overlapping times were merged. The days of an outcome after its first, of its "
    "clean window and of any exclusion were not at risk. Rates have exact Poisson 95% intervals, "
    "and proportions Clopper-Pearson ones."
)
_WAITING = (
    "They would count the events of a question that is still blinded, and are computed once "
    "`ohdsi-lite unblind` has opened it."
)


def incidence_rows(rows: Lookup, chosen: pd.DataFrame | None = None) -> pd.DataFrame:
    """The rates, or those `chosen`, with their names. A blinded one is a row without figures."""
    defined = rows("incidence_definition")[[*_KEYS, *_NAMES, "target", "outcome", "status"]]
    ages = rows("incidence_age_group")[["site", "ref_id", "age_group_id", "age_group_name"]]
    named = defined.merge(rows("incidence") if chosen is None else chosen, "left", _KEYS)
    named = named.merge(ages, "left", ["site", "ref_id", "age_group_id"])[_COLUMNS]
    return named.assign(database_id=named.site, source_name=named.site)  # as CohortIncidence has it


def incidence_methods(protocol: Mapping[str, Any]) -> list[str]:
    tables = map(IncidenceSettings.model_validate, protocol.get("incidence", {}).values())
    paragraphs = [in_words(_with_days(each.describe()), cohort_labels(protocol)) for each in tables]
    return [*paragraphs, _RULES] if paragraphs else []


def _totals(rows: Lookup) -> pd.DataFrame:
    rates = rows("incidence")
    totals = incidence_rows(rows, rates[rates[STRATA].isna().all(axis=1)])
    return totals.assign(time_at_risk=totals.time_at_risk.map(_with_days))


def _with_days(window: str) -> str:
    """A window's offsets are stored as bare numbers."""
    return re.sub(r"(?<=[+-] )\d+\b(?! day)", lambda days: counted(int(days[0]), "day"), window)


def _with_limits(value: float, lower: float, upper: float) -> str:
    if pd.isna(value):
        return MISSING
    decimals = int(np.clip(2 - np.floor(np.log10(value or upper)), 1, 5))
    return f"{number(value, decimals)} ({number(lower, decimals)} to {number(upper, decimals)})"


def _cells(row: Any) -> dict[str, str]:
    years = row.person_days / DAYS_A_YEAR
    return {
        "People": count(row.persons_at_risk),
        "Years at risk": number(years, 0 if pd.isna(years) or years >= 100 else 1),
        "Cases": count(row.person_outcomes if pd.isna(row.outcomes) else row.outcomes),
        "Rate in 100 years (95% CI)": BLINDED
        if row.status == BLINDED
        else _with_limits(row.incidence_rate_p100py, row.rate_lb, row.rate_ub),
        "% of people (95% CI)": _with_limits(
            row.incidence_proportion_p100p, row.proportion_lb, row.proportion_ub
        ),
    }


def _captions(totals: pd.DataFrame) -> dict[str, str]:
    """The columns that say what a row is of, by heading."""
    optional = {"Site": "site", "Subgroup": "subgroup_name"}
    varying = {heading: key for heading, key in optional.items() if totals[key].nunique() > 1}
    return {"Target": "target_name", "Time at risk": "time_at_risk"} | varying


def _shared(totals: pd.DataFrame) -> dict[str, str]:
    columns = {"Outcome": "outcome_name", "Target": "target_name", "Time at risk": "time_at_risk"}
    return {
        name: totals[key].iloc[0] for name, key in columns.items() if totals[key].nunique() == 1
    }


def _listed(totals: pd.DataFrame, captions: dict[str, str]) -> pd.DataFrame:
    return pd.DataFrame(
        {heading: getattr(row, key) for heading, key in captions.items()} | _cells(row)
        for row in totals.itertuples()
    ).set_axis(totals.index)


def incidence_blocks(rows: Lookup) -> Iterator[Block]:
    if rows("incidence_definition").empty:
        return
    totals = _totals(rows).sort_values("outcome_id", kind="stable")
    yield Heading("Incidence")
    yield _listed(totals[:MOST_ROWS], {"Outcome": "outcome_name"} | _captions(totals))
    if hidden := int((totals.status == BLINDED).sum()):
        yield f"{hidden:,} of {counted(len(totals), 'rate')} blinded. {_WAITING}"
    if len(totals) > MOST_ROWS or len(rows("incidence")) > len(totals) - hidden:
        yield "`ohdsi-lite results DIR --incidence --json` has every row, strata included."


@dataclass(frozen=True)
class OutcomeRates:
    """One outcome of one `[incidence.*]` table."""

    about: Any  # a row of `incidence_definition`
    table: pd.DataFrame  # of text
    captions: int  # how many of its columns say what a row is of
    unlisted: int
    plot: "Plot | None"
    unplotted: int
    subject: dict[str, str]  # the outcome, and whatever else all its rows share


class IncidenceView:
    def __init__(self, rows: Lookup) -> None:
        defined, rates, totals = rows("incidence_definition"), rows("incidence"), _totals(rows)
        self.combinations, self.blinded = len(totals), int((totals.status == BLINDED).sum())
        self.several_tables = defined.incidence.nunique() > 1
        groups = list(totals.groupby(["incidence", "outcome_id"], sort=False))
        self.unlisted = max(len(groups) - LISTED_OUTCOMES, 0)
        self._rows, self._margins = rows, rates[rates[STRATA].notna().sum(axis=1) <= 1]
        self.outcomes = []
        for place, (_, own) in enumerate(groups[:LISTED_OUTCOMES]):
            captions, known = _captions(own), own[own.incidence_rate_p100py.notna()]
            drawn = known[: PLOTTED_SERIES if place < PLOTTED_OUTCOMES else 0]
            self.outcomes.append(
                OutcomeRates(
                    next(defined.loc[own.index[:1]].itertuples()),
                    _listed(own[:LISTED_ROWS], captions),
                    len(captions),
                    max(len(own) - LISTED_ROWS, 0),
                    self._plot(drawn, list(captions.values())) if len(drawn) else None,
                    len(known) - len(drawn),
                    _shared(own),
                )
            )

    @classmethod
    def of(cls, rows: Lookup) -> "IncidenceView | None":
        return cls(rows) if len(rows("incidence_definition")) else None

    def _plot(self, totals: pd.DataFrame, captions: list[str]) -> "Plot":
        from ohdsi_lite.incidence.plots import rates_plot  # it loads matplotlib
        from ohdsi_lite.report.figures import Plot

        varying = [key for key in captions if totals[key].nunique() > 1] or ["target_name"]
        series = totals[_KEYS].assign(
            series=range(len(totals)), name=totals[varying].agg(", ".join, axis=1)
        )
        points = series.merge(self._margins, on=_KEYS)
        ages = self._rows("incidence_age_group")
        ages = ages[(ages.site == totals.site.iloc[0]) & (ages.ref_id == totals.ref_id.iloc[0])]
        # Of several ways to group ages, the first is drawn.
        first = ages[ages.min_age.isna().cumsum() == 1].set_index("age_group_id").age_group_name
        points = points.assign(age=points.age_group_id.map(first.to_dict()))
        points = points[points.age_group_id.isna() | points.age.notna()]
        columns = ["series", "name", "age", *STRATA, "gender_name"]
        drawn = points[[*columns, "incidence_rate_p100py", "rate_lb", "rate_ub"]]
        drawn = drawn[drawn.incidence_rate_p100py.notna()]
        rows = dict(enumerate(map(str, totals.index)))
        keys = drawn.series.map(rows).where(drawn[STRATA].isna().all(axis=1), "")
        return Plot(
            rates_plot, drawn.assign(key=keys, text=[*map(_point_text, drawn.itertuples())])
        )


def _point_text(row: Any) -> str:
    strata = (each for each in (row.age, row.gender_name, row.start_year) if pd.notna(each))
    who = ", ".join([row.name, *(str(each).lower() for each in strata)])
    rate = _with_limits(row.incidence_rate_p100py, row.rate_lb, row.rate_ub)
    return f"{who}: {rate} cases in 100 person-years"
