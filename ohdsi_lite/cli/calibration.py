"""The verb that calibrates estimates from any tool."""

import math
import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from ohdsi_lite.cli.options import AsJson
from ohdsi_lite.cli.output import Lines, say, say_json, say_table
from ohdsi_lite.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

    from ohdsi_lite.calibration.table import CalibratedAnalysis

_LOWER_BOUNDS = ("ci_95_lb", "cal_ci_95_lb", "loo_cal_ci_95_lb")
_KEYS = ["true_rr", "calibrated", "estimable_only"]


def calibrate(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Estimates: CSV, Excel or the like.")],
    method: Annotated[
        Literal["integrated", "ml"],
        typer.Option(help="integrated allows for the fit's uncertainty; ml is as in HADES."),
    ] = "integrated",
    error_model: Annotated[
        Literal["sd", "variance", "log-sd"],
        typer.Option(help="Which measure of the bias's spread is linear in the true effect."),
    ] = "sd",
    by: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="Calibrate each value apart; can be repeated."),
    ] = None,
    one_analysis: Annotated[
        bool, typer.Option("--one-analysis", help="The rows share a null, though they differ.")
    ] = False,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE.csv", help="Write the calibrated rows.")
    ] = None,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Write a report with plots.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Calibrate estimates from any tool, on the controls among them.

    The columns are log_rr, se_log_rr and true_log_rr (0 for a negative control, empty for an
    estimate of interest). HADES's names work too, as do rr, ci_95_lb, ci_95_ub and true_rr. Give a
    positive control its parent's name or family, and related negative controls one cluster.

    Example: ohdsi-lite calibrate estimates.csv --report calibration.html
    """
    from ohdsi_lite.calibration import table as table_calibration
    from ohdsi_lite.io.documents import write_csv

    paths = [path.resolve() for path in (file, out, report) if path]
    if len(set(paths)) < len(paths):
        raise InputError("FILE, --out and --report must be different files. Choose another name.")
    if absent := [path.parent for path in (out, report) if path and not path.parent.is_dir()]:
        raise InputError(f"There is no folder {folder}. Make it first." for folder in absent)
    table = table_calibration.calibrate(
        file, method=method, error_model=error_model, by=by or (), one_analysis=one_analysis
    )
    for analysis in table.analyses:
        for warning in analysis.warnings:
            Lines().warn(f"{analysis.name}: {warning}" if by else warning)
    if out:
        write_csv(table.estimates, out)
    if report:
        table.write_report(report)
    if as_json:
        documents = [({"by": each.by} if by else {}) | _document(each) for each in table.analyses]
        say_json(documents if by else documents[0])
        return
    for analysis in table.analyses:
        _say_analysis(analysis)
    for label, path in (("Calibrated rows", out), ("Report", report)):
        if path:
            say(f"{label}: {path.resolve()}")


def _document(analysis: "CalibratedAnalysis") -> dict[str, Any]:
    rows, tables = analysis.estimates, analysis.tables
    rows = rows.assign(**{name: rows[name].where(rows[name] > 0) for name in _LOWER_BOUNDS})
    metrics: dict[str, Any] = {}
    for row in _records(analysis.metrics):
        size, calibrated, estimable_only = (row.pop(key) for key in _KEYS)
        if math.isnan(size):
            stage = "calibrated" if calibrated else "uncalibrated"
            metrics[stage + "_estimable" * estimable_only] = row
    more = {"by_size": "metric", "by_level": "calibration_level", "imputed": "imputed_metric"}
    return {
        "null": asdict(analysis.null) if analysis.null else None,
        "ease": analysis.ease,
        "error_model": analysis.summary | {"diagnostic": analysis.diagnostic.as_record()},
        "metrics": metrics | {key: _records(tables.get(name)) for key, name in more.items()},
        "estimates": _records(rows),
    }


def _records(frame: "pd.DataFrame | None") -> list[dict[str, Any]]:
    return [] if frame is None else list(frame.to_dict("records"))


def _say_analysis(analysis: "CalibratedAnalysis") -> None:
    from ohdsi_lite.calibration.view import check_in_words
    from ohdsi_lite.cli.summary import FIGURES, figures

    fit = analysis.summary
    if analysis.by:
        say(analysis.name)
    if analysis.reason:
        say(f"Not calibrated. {analysis.reason}\n")
        return
    say(
        f"Method {fit['method']}, error model {fit['form']}, fitted on {fit['n_negative']:,} "
        f"negative and {fit['n_positive']:,} positive controls. On the log scale, with 95% "
        "credible intervals:"
    )
    parts = {"null_mean": "Null mean", "null_sd": "Null SD", "ease": "Expected absolute error"}
    for key, label in parts.items():
        say(f"  {label:<24}{fit[key]:6.3f} ({fit[key + '_lb']:.3f} to {fit[key + '_ub']:.3f})")
    say(f"  {'Mean slope':<24}{fit['mean_slope']:6.3f}\n")
    say(textwrap.fill(check_in_words(analysis.diagnostic), 100) + "\n")
    overall = analysis.metrics[analysis.metrics.true_rr.isna() & analysis.metrics.estimable_only]
    shown = ["coverage", "type_1_error", "type_2_error", "auc"]
    say_table(
        ["controls", "n", *(name.replace("_", " ") for name in shown)],
        (
            [
                "calibrated, each left out" if row["calibrated"] else "uncalibrated",
                row["n"],
                *("-" if math.isnan(row[name]) else f"{row[name]:.2f}" for name in shown),
            ]
            for row in _records(overall)
        ),
    )
    rows = analysis.tables["estimate"]
    if len(asked := rows[rows.true_rr.isna()]):
        say()
        say_table(["estimate", *FIGURES], ([r.outcome, *figures(r)] for r in asked.itertuples()))
    say()
