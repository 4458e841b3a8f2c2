"""An output folder's results in brief, in the words of its report."""

from collections.abc import Iterator

from ohdsi_lite.incidence.view import incidence_blocks
from ohdsi_lite.methods_benchmark.view import method_scores, score_blocks
from ohdsi_lite.network.view import NetworkView
from ohdsi_lite.prediction.on_cdm.view import prediction_blocks
from ohdsi_lite.report.blocks import Block, Heading
from ohdsi_lite.report.labels import labelled
from ohdsi_lite.results.store import Results
from ohdsi_lite.run.view.findings import Findings, findings_blocks
from ohdsi_lite.surveillance.view import surveillance_blocks


def study_blocks(results: Results, outdated: str | None) -> Iterator[Block]:
    rows = labelled(results)
    yield Heading(rows("study").title[0])
    if outdated:
        yield f"Warning: {outdated}"
    if not rows("unblinding").in_force.all():
        yield (
            "This study was unblinded before its protocol or data last changed, so its design may "
            "have been informed by results."
        )
    if len(rows("benchmark_pair")):
        yield from score_blocks(method_scores(rows))
    elif len(rows("pool_member")):
        yield from findings_blocks(NetworkView(rows).findings, in_full=True)
    elif len(rows("analysis")):
        yield from findings_blocks(Findings(rows).findings, in_full=True)
    yield from surveillance_blocks(rows)
    yield from incidence_blocks(rows)
    yield from prediction_blocks(rows)
    if len(notices := rows("notice")):
        yield Heading("Warnings")
        yield from notices.message
