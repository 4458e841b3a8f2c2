"""What a manuscript's figures and tables are made from: one report's own view of the results."""

import json
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from ohdsi_lite.core import Status
from ohdsi_lite.designs import DESIGNS, estimand_of
from ohdsi_lite.designs.declaration import Design
from ohdsi_lite.network.pool_view import PooledAnswer
from ohdsi_lite.network.view import PooledQuestion
from ohdsi_lite.report.figures import Plot
from ohdsi_lite.report.formats import exposure_of
from ohdsi_lite.report.lookup import Lookup
from ohdsi_lite.report.page import Page
from ohdsi_lite.results.multiplicity import Analyses
from ohdsi_lite.run.view.conclusion import Answer
from ohdsi_lite.run.view.findings import Findings, Scope

_ARMS = "on the target / on the comparator"


@dataclass(frozen=True)
class Exhibit:
    """A table, a figure, or a figure with its table."""

    kind: str  # its file's name begins with it
    title: str
    notes: list[str]
    table: pd.DataFrame | None = None
    plot: Plot | None = None
    # What it is of, by heading: the end of its file's name, and the first columns of its CSV.
    subject: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Result:
    """One analysis of one question."""

    row: Any  # of `estimate`, with its rates and E-values
    answer: Answer
    scope: Scope
    about: Any  # its row of `analysis`
    pool: PooledAnswer | None
    estimand: str  # empty where the settings are not known
    method: str

    @property
    def shown(self) -> bool:
        return self.answer.status is not Status.BLINDED

    @property
    def state(self) -> str:
        return "blinded, though others imply it" if self.answer.implied else self.answer.state

    @property
    def design(self) -> Design | None:
        """A network's site may have used one that we lack."""
        return DESIGNS.get(self.about.design)

    @property
    def counts(self) -> tuple[str, str]:
        """What its pairs of people and of events are."""
        return (self.design.people, self.design.events) if self.design else (_ARMS, _ARMS)

    @property
    def analysis(self) -> str:
        """A label alone need not tell two analyses apart."""
        label = self.about.label
        return self.row.analysis + (f" ({label})" if label else "")

    @property
    def comparison(self) -> str:
        return exposure_of(self.row)

    @property
    def title(self) -> str:
        return f"{self.row.outcome} with {self.comparison}, in analysis “{self.analysis}”"

    @property
    def subject(self) -> dict[str, str]:
        return {
            "Outcome": self.row.outcome,
            "Analysis": self.row.analysis,
            "Comparison": self.comparison,
        }

    @property
    def cautions(self) -> list[str]:
        """To stand with its figure."""
        forced = f"It does not pass its diagnostics ({self.answer.forced})."
        return [forced] * self.answer.overridden

    @property
    def keys(self) -> dict[str, str]:
        return {"analysis": self.row.analysis, "question_id": self.row.question_id}


class Material:
    def __init__(self, page: Page, chosen: Collection[tuple[str, str]]) -> None:
        """`chosen` has analyses with question ids. Nothing is read but what the page was given."""
        network = page.values.get("network")
        self.rows: Lookup = (network or page.values["study"]).rows
        self.pooled = network is not None
        self.minimum: int = page.values.get("minimum", 1)
        self.exact: bool = page.values.get("exact", False)
        self.masked = self.pooled or "minimum" in page.values
        self.study = next(self.rows("study").itertuples())
        protocol = json.loads(self.study.protocol)
        analyses = {row.analysis: row for row in self.rows("analysis").itertuples()}
        self.results = [
            Result(
                row,
                answer,
                finding.scope,
                analyses[row.analysis],
                finding.pools[place] if isinstance(finding, PooledQuestion) else None,
                *_in_brief(row, analyses[row.analysis], protocol["analyses"]),
            )
            for finding in (network or Findings(self.rows)).findings
            for place, (row, answer) in enumerate(
                zip(finding.scope.rows, finding.answers, strict=True)
            )
            if (row.analysis, row.question_id) in chosen
        ]
        self.of_everyone = [each for each in self.results if each.scope.of_everyone]
        self.shown = [each for each in self.of_everyone if each.shown]

    @property
    def rounding(self) -> list[str]:
        """For whatever counts people."""
        if self.pooled:
            return ["Sites round or mask their counts, so a total is a near lower limit."]
        if self.minimum == 1:
            return []
        return [
            f"People are rounded down to a multiple of {self.minimum}, and counts under "
            f"{self.minimum} are masked."
        ]


def _in_brief(row: Any, about: Any, analyses: Analyses) -> tuple[str, str]:
    """The estimand, and how the analysis makes two cohorts alike or else what its design is."""
    try:
        design = DESIGNS[analyses[row.analysis]["design"]]
        told = design.methods(analyses[row.analysis])
    except (AttributeError, LookupError, TypeError, ValueError):
        # An export of HADES, or a bundle with settings that we lack.
        return "", f"{about.description.removesuffix('.')}." if about.description else ""
    topic = "adjustment" if design.needs_comparator and "adjustment" in told else "design"
    return estimand_of(row.analysis, analyses, row.own_settings).describe(), told[topic]


def grouped(results: Iterable[Result], key: Callable[[Result], Hashable]) -> list[list[Result]]:
    """In the order of their first members."""
    groups: dict[Hashable, list[Result]] = {}
    for each in results:
        groups.setdefault(key(each), []).append(each)
    return list(groups.values())
