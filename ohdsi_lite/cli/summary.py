"""A run's estimates, for people and as JSON."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from ohdsi_lite.cli.output import say, say_json, say_table
from ohdsi_lite.core import Status
from ohdsi_lite.store.folder import OutputFolder
from ohdsi_lite.store.results import open_results
from ohdsi_lite.store.tables import records
from ohdsi_lite.workflows.reviewing import read_results


def estimate_records(estimates: pd.DataFrame) -> list[dict[str, Any]]:
    """A ratio's lower bound of 0 is an unbounded side, which JSON gives as null."""
    bounds = {
        name: estimates[name].where(estimates[name] > 0) for name in ("ci_95_lb", "cal_ci_95_lb")
    }
    return records(estimates.assign(**bounds))


def has_predictions(out: Path) -> bool:
    with open_results(out) as results:
        return not results["prediction"].empty


def say_outcome(out: Path, *, as_json: bool, reports: Mapping[str, Path] = {}) -> None:
    """How `demo`, `run` and `unblind` end. `reports` are those besides the folder's own."""
    estimates = read_results(out)
    of_interest = estimates[estimates.verdict.notna()]
    report = OutputFolder(out).report.resolve()
    predicts, others = has_predictions(out), {k: str(v.resolve()) for k, v in reports.items()}
    if predicts:  # other studies need not wait for the code of risk models to load
        from ohdsi_lite.cli.study_predictions import prediction_records, say_predictions
    if as_json:
        document = {"report": str(report), "questions": estimate_records(of_interest), **others}
        say_json(document | ({"predictions": prediction_records(out)} if predicts else {}))
    else:
        say_estimates(of_interest)
        if predicts:
            say_predictions(out)
        for name, path in others.items():
            say(f"{name.capitalize()}: {path}")
        say(f"Report: {report}")


def say_estimates(estimates: pd.DataFrame) -> None:
    by_question = estimates.groupby("question_id", sort=False)
    for _, rows in by_question:
        # Some designs ignore the comparator or the nesting, so any row may have them.
        first = rows.groupby("question_id").first().iloc[0]
        against = f" against {first.comparator}" if first.comparator else ""
        truth = "" if math.isnan(first.true_rr) else f" (control, true ratio {first.true_rr:g})"
        among = f" in {first.nesting}" if first.nesting else ""
        say(f"{first.target}{against}{among}: {first.outcome}{truth}")
        if (rows.status == Status.ESTIMATED).any():
            headers = ["analysis", "ratio (95% CI)", "p", "calibrated (95% CI)", "p", ""]
            lines = [[r.analysis, *_figures(r), _remark(r)] for r in rows.itertuples()]
        else:
            headers = ["analysis", ""]
            lines = [[r.analysis, _remark(r)] for r in rows.itertuples()]
        say_table(headers, lines, indent="  ")
        say()


def _figures(row: Any) -> list[str]:
    return [
        *_ratio_and_p(row.rr, row.ci_95_lb, row.ci_95_ub, row.p),
        *_ratio_and_p(row.cal_rr, row.cal_ci_95_lb, row.cal_ci_95_ub, row.cal_p),
    ]


def _ratio_and_p(rr: float, lower: float, upper: float, p: float) -> tuple[str, str]:
    if math.isnan(rr):
        return "-", "-"
    ends = ["unbounded" if end in (0, math.inf) else f"{end:.2f}" for end in (lower, upper)]
    return f"{rr:.2f} ({ends[0]} to {ends[1]})", "<0.001" if p < 0.001 else f"{p:.3f}"


def _remark(row: Any) -> str:
    if row.status == Status.ESTIMATED:
        return "Opened by override: it does not pass its diagnostics." if row.overridden else ""
    return f"{'Blinded' if row.status == Status.BLINDED else 'Not estimable'}. {row.reason}"
