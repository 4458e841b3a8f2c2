"""A question's subgroups side by side, at one site or pooled."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ohdsi_lite.core import Check, for_everyone
from ohdsi_lite.report.figures import Plot
from ohdsi_lite.report.forest import ForestRow, forest_plot
from ohdsi_lite.report.lookup import Lookup
from ohdsi_lite.run.view.conclusion import ALPHA, Answer
from ohdsi_lite.run.view.findings import Finding

EVERYONE = "Everyone"
_MOST_PLOTS = 6  # with more than this, each question has that of its leading analysis alone


class GroupRow(NamedTuple):
    name: str
    row: Any  # of `estimate`
    answer: Answer


@dataclass(frozen=True)
class SubgroupTable:
    """One analysis of one question. Everyone comes first."""

    groups: list[GroupRow]

    @property
    def whole(self) -> GroupRow:
        return self.groups[0]

    @property
    def differing(self) -> list[GroupRow]:
        """Those whose calibrated test of interaction is significant."""
        tests = ((each, each.answer.interaction) for each in self.groups)
        return [each for each, t in tests if t and not t.overridden and t.calibrated.p < ALPHA]

    @property
    def implied(self) -> list[str]:
        return [each.name for each in self.groups if each.answer.implied]

    def forest_plot(self) -> Plot | None:
        rows = tuple(forest_row(each.name, each.answer) for each in self.groups)
        drawable = any(row.uncalibrated.known for row in rows[1:])
        return Plot(forest_plot, rows, self.whole.answer.measure) if drawable else None


def forest_row(name: str, answer: Answer) -> ForestRow:
    flagged = answer.overridden and answer.uncalibrated.known
    note = answer.forced if flagged else answer.state
    return ForestRow(name, answer.uncalibrated, answer.calibrated, flagged, note, key=name)


class SubgroupsView:
    def __init__(self, findings: Sequence[Finding], rows: Lookup) -> None:
        """`rows` has the table `calibration` of the same site, or of the pool."""
        self._rows = rows
        groups: dict[tuple[int, str], list[GroupRow]] = defaultdict(list)
        for finding in findings:
            for row, answer in zip(finding.scope.rows, finding.answers, strict=True):
                name = (
                    EVERYONE if row.question_id == for_everyone(row.question_id) else row.subgroup
                )
                groups[finding.scope.number, row.analysis].append(GroupRow(name, row, answer))
        # By the question's number, with a primary analysis first.
        self.questions: dict[int, list[SubgroupTable]] = {}
        for (number, _), each in groups.items():
            if each[1:]:
                self.questions.setdefault(number, []).append(SubgroupTable(each))
        for tables in self.questions.values():
            tables.sort(key=lambda t: (not t.whole.answer.primary, not t.whole.answer.estimated))
        self.few = sum(map(len, self.questions.values())) <= _MOST_PLOTS

    def __bool__(self) -> bool:
        return bool(self.questions)

    @property
    def failures(self) -> list[tuple[str, str]]:
        """For the contents, each subgroup that fails a diagnostic, and where it first does."""
        first: dict[str, str] = {}
        for number, tables in self.questions.items():
            for each in (each for table in tables for each in table.groups[1:]):
                if any(check.status != Check.INCONCLUSIVE for _, check in each.answer.unmet):
                    first.setdefault(each.name, f"subgroups-{number}")
        return [(anchor, name) for name, anchor in first.items()]

    def models(self) -> Iterator[tuple[GroupRow, Any]]:
        """For each set of controls, a question that it calibrates and its error model."""
        every = (each for own in self.questions.values() for t in own for each in t.groups)
        firsts: dict[tuple[str, str], GroupRow] = {}
        for each in every:
            firsts.setdefault((each.row.analysis, each.row.control_set), each)
        for (analysis, control_set), each in firsts.items():
            for model in self._rows("calibration", analysis=analysis, control_set=control_set)[
                :1
            ].itertuples():
                yield each, model
