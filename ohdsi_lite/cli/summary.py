"""A run's estimates, for people and as JSON."""

import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from ohdsi_lite.cli.output import say, say_json, say_table
from ohdsi_lite.core import Status
from ohdsi_lite.report.formats import RatioInterval, exposure_of, p_value, plain
from ohdsi_lite.results.store import open_results
from ohdsi_lite.run.folder import read_findings, read_results
from ohdsi_lite.run.view.conclusion import Answer, chance_findings
from ohdsi_lite.run.view.findings import Finding, answer_record, fullest
from ohdsi_lite.store.folder import OutputFolder
from ohdsi_lite.store.tables import records

FIGURES = ["ratio (95% CI)", "p", "calibrated (95% CI)", "p"]


def estimate_records(estimates: pd.DataFrame, findings: Sequence[Finding]) -> list[dict[str, Any]]:
    """A ratio's lower bound of 0 is an unbounded side, which JSON gives as null."""
    bounds = {
        name: estimates[name].where(estimates[name] > 0) for name in ("ci_95_lb", "cal_ci_95_lb")
    }
    more = {
        (row.analysis, row.question_id): {
            "estimand": each.scope.description,
            "primary": answer.primary,
            "inconclusive": answer.inconclusive,
            "recomputed": answer.earlier is not None,
        }
        for each in findings
        for row, answer in zip(each.scope.rows, each.answers, strict=True)
    }
    of_control = dict.fromkeys(("estimand", "primary", "inconclusive", "recomputed"))
    return [
        row | more.get((row["analysis"], row["question_id"]), of_control)
        for row in records(estimates.assign(**bounds))
    ]


def has_predictions(out: Path) -> bool:
    with open_results(out) as results:
        return not results["prediction"].empty


def say_outcome(out: Path, *, as_json: bool, reports: Mapping[str, Path] = {}) -> None:
    """How `demo`, `run` and `unblind` end. `reports` are those besides the folder's own."""
    estimates, findings = read_results(out), read_findings(out)
    of_interest = estimates[estimates.verdict.notna()]
    report = OutputFolder(out).report.resolve()
    predicts, others = has_predictions(out), {k: str(v.resolve()) for k, v in reports.items()}
    if predicts:  # other studies need not wait for the code of risk models to load
        from ohdsi_lite.cli.prediction import prediction_records, say_predictions
    if as_json:
        document: dict[str, Any] = {
            "report": str(report),
            "questions": estimate_records(of_interest, findings),
        }
        document |= {"answers": [*map(answer_record, findings)], **others}
        say_json(document | ({"predictions": prediction_records(out)} if predicts else {}))
    else:
        say_findings(findings)
        if predicts:
            say_predictions(out)
        for name, path in others.items():
            say(f"{name.capitalize()}: {path}")
        if OutputFolder(out).private.exists():
            say("Only you can read this folder. To share, use `report --masked` or `export`.")
        say(f"Report: {report}")


def say_findings(findings: Sequence[Finding]) -> None:
    for each in findings:
        conclusion = each.conclusion
        say(each.scope.title)
        q = f" (q {p_value(conclusion.q)})" if each.opened > 1 and pd.notna(conclusion.q) else ""
        say(f"  {plain(conclusion.headline)}{q}.")
        if conclusion.inconclusive:
            say(f"  Inconclusive, for too few data to fail: {', '.join(conclusion.inconclusive)}.")
        opened = any(answer.estimated for answer in each.answers)
        lines = [
            [a.analysis + " (primary)" * a.primary, *figures(row) * opened, _remark(a)]
            for row, a in zip(each.scope.rows, each.answers, strict=True)
        ]
        say_table(["analysis", *FIGURES * opened, ""], lines, indent="  ")
        say()
    if findings and (chance := chance_findings(findings[0].opened)):
        say(textwrap.fill(chance, 100) + "\n")


def say_controls(estimates: pd.DataFrame) -> None:
    for _, group in estimates[estimates.verdict.isna()].groupby("question_id", sort=False):
        rows = list(group.itertuples())
        row = fullest(rows)
        truth = "a believed effect" if pd.isna(row.true_rr) else f"true ratio {row.true_rr:g}"
        say(f"{exposure_of(row)}: {row.outcome} (control, {truth})")
        lines = [[r.analysis, *figures(r), _why_none(r.status, r.reason)] for r in rows]
        say_table(["analysis", *FIGURES, ""], lines, indent="  ")
        say()


def figures(row: Any) -> list[str]:
    """The cells under `FIGURES`."""
    both = RatioInterval.of(row), RatioInterval.of(row, "cal_")
    return [plain(cell) for each in both for cell in (each.text, p_value(each.p))]


def _why_none(status: str, reason: str | None) -> str:
    if status == Status.ESTIMATED:
        return ""
    return f"{'Blinded' if status == Status.BLINDED else 'Not estimable'}. {reason}"


def _remark(answer: Answer) -> str:
    remarks = [_why_none(answer.status, answer.reason)]
    if answer.overridden:
        remarks.append(f"{answer.forced.capitalize()}: it {answer.shortfall}.")
    elif answer.estimated and answer.inconclusive:
        remarks.append("Inconclusive.")
    if answer.earlier:
        before, calibrated = answer.earlier
        remarks.append(f"Recomputed: it was {before.text}, calibrated {calibrated.text}.")
    return plain(" ".join(filter(None, remarks)))
