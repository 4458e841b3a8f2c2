"""An output folder's results in brief, in the words of its report."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from ohdsi_lite.api.display import Block, Heading
from ohdsi_lite.api.summaries import ratio_cells, validation_blocks
from ohdsi_lite.report.formats import number
from ohdsi_lite.report.lookup import Lookup
from ohdsi_lite.report.network.view import NetworkView
from ohdsi_lite.report.prediction import in_study
from ohdsi_lite.report.study import StudyView
from ohdsi_lite.store.results import Results
from ohdsi_lite.workflows.reviewing import method_scores, outdated_warning

_SCORES = ("coverage", "type_1_error", "type_2_error", "auc")


def study_blocks(folder: Path, results: Results) -> Iterator[Block]:
    rows = Lookup(results)
    yield Heading(rows("study").title[0])
    if outdated := outdated_warning(folder):
        yield f"Warning: {outdated}"
    if not rows("unblinding").in_force.all():
        yield (
            "This study was unblinded before its protocol or data last changed, so its design may "
            "have been informed by results."
        )
    if len(rows("benchmark_pair")):
        yield from _methods(folder)
    elif len(rows("pool_member")):
        for pooled in NetworkView(rows).questions:
            yield from _question(pooled, [pool.answer for pool in pooled.pools])
    elif len(rows("analysis")):
        for asked in StudyView(rows).questions:
            yield from _question(asked, [entry.answer for entry in asked.entries])
    yield from _predictions(rows)
    if len(notices := rows("notice")):
        yield Heading("Warnings")
        yield from notices.message


def _question(question: Any, answers: list[Any]) -> Iterator[Block]:
    row, conclusion = question.row, question.conclusion
    against = f" against {row.comparator}" if row.comparator else ""
    among = f" in {row.nesting}" if row.nesting else ""
    yield Heading(f"{row.target}{against}{among}: {row.outcome}")
    yield f"{conclusion.headline}. {conclusion.text}"
    yield pd.DataFrame(
        {"Analysis": each.analysis, "State": each.state}
        | ratio_cells(each.uncalibrated, each.calibrated)
        for each in answers
    )
    yield from conclusion.cautions


def _methods(folder: Path) -> Iterator[Block]:
    yield pd.DataFrame(
        {"Analysis": method["analysis"], "Verdict": method["verdict"].replace("_", " ")}
        | {
            name.replace("_", " "): f"{number(method[name])} ({number(method['cal_' + name])})"
            for name in _SCORES
        }
        for method in method_scores(folder)
    )
    yield "On the controls that have an estimate. Calibrated values are in brackets."


def _predictions(rows: Lookup) -> Iterator[Block]:
    pools = in_study.pooled_predictions(rows)
    for pool in pools:
        yield Heading(f"{pool.about.prediction}: {pool.about.model}, pooled")
        yield pd.DataFrame(pool.lines(), columns=in_study.POOLED_HEADERS)
    for stored in [] if pools else in_study.stored_predictions(rows):
        yield Heading(stored.about.prediction)
        validation = stored.validation
        yield from validation_blocks(validation) if validation else [stored.about.reason]
