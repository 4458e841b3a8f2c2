"""An output folder's results in brief, in the words of its report."""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from ohdsi_lite.network.view import NetworkView
from ohdsi_lite.prediction.on_cdm.view import prediction_blocks
from ohdsi_lite.report.blocks import Block, Heading
from ohdsi_lite.report.formats import number
from ohdsi_lite.report.lookup import Lookup
from ohdsi_lite.results.store import Results
from ohdsi_lite.run.folder import method_scores, outdated_warning
from ohdsi_lite.run.view.findings import Findings, findings_blocks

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
        yield from findings_blocks(NetworkView(rows).questions, in_full=True)
    elif len(rows("analysis")):
        yield from findings_blocks(Findings(rows).findings, in_full=True)
    yield from prediction_blocks(rows)
    if len(notices := rows("notice")):
        yield Heading("Warnings")
        yield from notices.message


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
