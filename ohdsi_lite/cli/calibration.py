"""The command that calibrates estimates from any tool."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

import ohdsi_lite
from ohdsi_lite.cli.options import AsJson
from ohdsi_lite.cli.output import ratio_records, say_result

if TYPE_CHECKING:
    from ohdsi_lite.calibration.table import CalibratedAnalysis

_KEYS = ["true_rr", "calibrated", "estimable_only"]


def calibrate(
    file: Annotated[
        Path,
        typer.Argument(metavar="FILE", help="Estimates: CSV, Excel or the like, or HADES results."),
    ],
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
    estimate of interest). HADES's names work too, as do `rr`, ci_95_lb, ci_95_ub and true_rr. Give
    a positive control its parent's name or `family`, and related negative controls one `cluster`. A
    column `imputed` marks controls that are only a negative one shifted.

    Each row gains cal_rr, cal_ci_95_lb, cal_ci_95_ub, cal_p and the other calibrated columns of the
    table `estimate`. A control also gains loo_cal_rr, loo_cal_ci_95_lb, loo_cal_ci_95_ub and
    loo_cal_p, from a fit without its relatives. left_out says why a control was not fitted on, and
    cal_flag marks an outlier, or a disagreement between the p and interval of `ml`.

    --json gives `null`, `ease`, error_model, `estimates` and `metrics`. The metrics are
    `uncalibrated` and `calibrated`, each also with _estimable, and the lists by_size, by_level and
    `imputed`. With --by it is a list of such documents.

    Example: ohdsi-lite calibrate estimates.csv --report calibration.html
    """
    from ohdsi_lite.io.documents import write_csv
    from ohdsi_lite.io.writing import keep_apart

    keep_apart([file], [out, report])
    table = ohdsi_lite.calibrate(
        file, method=method, error_model=error_model, by=by or (), one_analysis=one_analysis
    )
    if out:
        write_csv(table.estimates, out)
    if report:
        table.write_report(report)
    split = bool(table.analyses[0].by)
    documents = [({"by": each.by} if split else {}) | _document(each) for each in table.analyses]
    files = {"Calibrated rows": out, "Report": report}
    say_result(table, documents if split else documents[0], as_json, **files)


def _document(analysis: "CalibratedAnalysis") -> dict[str, Any]:
    metrics: dict[str, Any] = {}
    for row in analysis.metrics.to_dict("records"):
        size, calibrated, estimable_only = (row.pop(key) for key in _KEYS)
        if math.isnan(size):
            stage = "calibrated" if calibrated else "uncalibrated"
            metrics[stage + "_estimable" * estimable_only] = row
    more = {"by_size": "metric", "by_level": "calibration_level", "imputed": "imputed_metric"}
    tables: dict[str, Any] = {
        key: analysis.tables[name].to_dict("records") if name in analysis.tables else []
        for key, name in more.items()
    }
    return {
        "null": asdict(analysis.null) if analysis.null else None,
        "ease": analysis.ease,
        "error_model": analysis.summary | {"diagnostic": analysis.diagnostic.as_record()},
        "metrics": metrics | tables,
        "estimates": ratio_records(analysis.estimates),
    }
