"""A study's questions by who is compared with whom, for studies too long for one report."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pandas as pd

from ohdsi_lite.report.blocks import Block, Heading, Note
from ohdsi_lite.report.formats import exposure_of
from ohdsi_lite.run.view.conclusion import chance_findings
from ohdsi_lite.run.view.findings import Finding, by_question, fullest

# A study with more than both of these has an overview for its report.
MOST_COMPARISONS = 2
MOST_ESTIMATES = 100
_NAMING = ["question_id", "exposure_id", "target", "comparator", "nesting"]


@dataclass(frozen=True)
class QuestionGroup:
    """The questions of one comparison."""

    number: int
    title: str
    numbers: set[int]
    exposure_ids: set[str]


def comparisons(estimates: pd.DataFrame) -> list[QuestionGroup]:
    found: dict[str, QuestionGroup] = {}
    for number, rows in by_question(estimates.loc[estimates.verdict.notna(), _NAMING]):
        title = exposure_of(fullest(rows))
        own = found.setdefault(title, QuestionGroup(len(found) + 1, title, set(), set()))
        own.numbers.add(number)
        own.exposure_ids.update(row.exposure_id for row in rows)
    return list(found.values())


def needs_overview(estimates: pd.DataFrame) -> bool:
    many = estimates.verdict.count() > MOST_ESTIMATES
    return many and len(comparisons(estimates)) > MOST_COMPARISONS


def tally(findings: Sequence[Finding]) -> list[tuple[str, int]]:
    """How often each answer was given, the commonest first."""
    return Counter(each.kind for each in findings).most_common()


def tally_blocks(findings: Sequence[Finding]) -> Iterator[Block]:
    yield Heading(f"{len(findings):,} answers")
    yield pd.DataFrame(tally(findings), columns=["answer", "times"])
    if chance := chance_findings(findings[0].opened):
        yield Note(chance)
    yield "The report lists them all, and so does `ohdsi-lite results`."
