"""Answers across outcomes and comparisons, of a site or a network: forests, and a grid."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ohdsi_lite.core import Status
from ohdsi_lite.report.figures import Plot
from ohdsi_lite.report.forest import ForestRow, forest_plot
from ohdsi_lite.report.formats import RatioInterval, counted, exposure_of
from ohdsi_lite.run.view.findings import Finding

_ROWS_A_FOREST = 20


def answers_forests(findings: Sequence[Finding]) -> list[Plot]:
    """A row for each answer, in figures that fit a page. One answer needs none."""
    several = len({exposure_of(each.scope.asked) for each in findings}) > 1
    plots = []
    for first in range(0, len(findings) * (len(findings) > 1), _ROWS_A_FOREST):
        own = findings[first : first + _ROWS_A_FOREST]
        measures = {e.conclusion.weakest_answer.measure for e in own if e.conclusion.basis}
        if measures:
            rows = tuple(_forest_row(each, several) for each in own)
            plots.append(Plot(forest_plot, rows, measures.pop() if len(measures) == 1 else "ratio"))
    return plots


def _forest_row(finding: Finding, with_arms: bool) -> ForestRow:
    scope, conclusion = finding.scope, finding.conclusion
    name = f"Q{scope.number} {scope.asked.outcome}"
    shown = [conclusion.weakest_answer] if conclusion.basis else finding.answers
    arms = [exposure_of(scope.rows[0])] * with_arms
    detail = ", ".join([*arms, *(answer.analysis for answer in shown)])
    if conclusion.basis:
        [answer] = shown
        return ForestRow(
            name, answer.uncalibrated, answer.calibrated, False, "", scope.anchor, detail
        )
    blinded = all(answer.status is Status.BLINDED for answer in shown)
    note = "blinded" if blinded else "no reliable estimate"
    return ForestRow(name, RatioInterval(), RatioInterval(), False, note, scope.anchor, detail)


@dataclass
class GridCell:
    """Counts of the answers about one drug and outcome."""

    asked: int = 0
    ready: int = 0  # to be unblinded
    answered: int = 0
    higher: int = 0
    lower: int = 0

    @property
    def words(self) -> str:
        found = f"{self.higher} higher, {self.lower} lower, " * bool(self.answered)
        unclear = self.answered - self.higher - self.lower
        others = {
            "unclear": unclear,
            "ready to be unblinded": self.ready,
            "without a reliable estimate": self.asked - self.answered - self.ready,
        }
        rest = ", ".join(f"{n} {words}" for words, n in others.items() if n)
        return f"{counted(self.asked, 'answer')}: {found}{rest}".removesuffix(", ")


class Grid:
    """Drugs by outcomes. An answer counts for its target, and the other way for its comparator.

    A difference counts only if it is calibrated and has a q-value below 0.05.
    """

    def __init__(self, findings: Sequence[Finding]) -> None:
        self.cells: dict[tuple[str, str], GridCell] = defaultdict(GridCell)
        for finding in findings:
            row, conclusion = finding.scope.rows[0], finding.conclusion
            side = conclusion.weakest.side if conclusion.tone == "effect" else 0
            for drug, own in ((row.target, side), (row.comparator, -side)):
                if drug:
                    cell = self.cells[drug, row.outcome]
                    cell.asked += 1
                    cell.ready += conclusion.tone == "ready"
                    cell.answered += bool(conclusion.basis)
                    cell.higher += own > 0
                    cell.lower += own < 0
        self.drugs = list(dict.fromkeys(drug for drug, _ in self.cells))
        self.outcomes = list(dict.fromkeys(outcome for _, outcome in self.cells))
        self.opened = any(cell.answered for cell in self.cells.values())
