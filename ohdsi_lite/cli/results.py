"""The verbs that read what a run has left."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ohdsi_lite.cli.network import MinCellCount
from ohdsi_lite.cli.options import AsJson, RunFolder, SiteFile
from ohdsi_lite.cli.output import Lines, say, say_json, say_table
from ohdsi_lite.errors import InputError

MAX_ROWS_SHOWN = 200


def results(
    out: RunFolder,
    controls: Annotated[
        bool, typer.Option("--controls", help="Show the controls too; JSON always has them.")
    ] = False,
    predictions: Annotated[
        bool, typer.Option("--predictions", help="Only the risk models, as JSON too.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Print the estimates, and how the risk models did.

    Example: ohdsi-lite results results/ --json
    """
    from ohdsi_lite.cli.summary import estimate_records, has_predictions, say_controls, say_findings
    from ohdsi_lite.run.folder import read_findings, read_results

    estimates = read_results(out)
    _warn_if_outdated(out)
    predicts = has_predictions(out)
    if predictions and not predicts:
        raise InputError(f"{out} is of a study without [predictions]. Leave out --predictions.")
    if not (predictions or estimates.empty):
        if as_json:
            say_json(estimate_records(estimates, read_findings(out)))
            return
        say_findings(read_findings(out))
        say_controls(estimates if controls else estimates[estimates.true_rr.isna()])
    if predicts:
        from ohdsi_lite.cli.prediction import prediction_records, say_predictions

        say_json(prediction_records(out)) if as_json else say_predictions(out)


def status(out: RunFolder, as_json: AsJson = False) -> None:
    """Say what is done, what is blinded, and what is cached.

    Example: ohdsi-lite status results/
    """
    from ohdsi_lite.run.folder import run_state, tally
    from ohdsi_lite.store.tables import records

    state = run_state(out)
    document: dict[str, Any] = {"state": state.state, "steps": records(state.steps)}
    document |= {name: records(frame) for name, frame in tally(out).items()}
    if as_json:
        say_json(document)
        return
    advice = " Run the same command again to resume it." if state.state == "interrupted" else ""
    say(f"The latest run is {state.state}.{advice}")
    for study in document["study"][:1]:
        say(f"Results of: {study['title']} (protocol {study['protocol_hash']})")
    if pooled := len(document["study"]) > 1:
        say(f"Sites: {', '.join(study['site'] for study in document['study'])}")
    for record in document["unblindings"]:
        how = " with override" * record["override"] + " (no longer in force)" * (
            not record["in_force"]
        )
        when = f" {record['unblinded_at']:%Y-%m-%d %H:%M} UTC" if record["unblinded_at"] else ""
        # A site's reason stays at home.
        why = record["site"] if pooled or not record["reason"] else record["reason"]
        say(f"Unblinded{when}{how}: {why}")
    for rows in (document["analyses"], document["steps"]):
        if rows:
            say()
            say_table(
                [key.replace("_", " ") for key in rows[0]],
                ([*map(_cell, r.values())] for r in rows),
            )


def report(
    out: RunFolder,
    masked: Annotated[
        bool, typer.Option("--masked", help="Write report-masked.html, masked as a bundle is.")
    ] = False,
    min_cell_count: MinCellCount = None,
    as_json: AsJson = False,
) -> None:
    """Write the report again, from the stored results.

    Example: ohdsi-lite report results/
    """
    from ohdsi_lite.run.report import write_report
    from ohdsi_lite.store.folder import OutputFolder

    if masked := masked or min_cell_count is not None:
        from ohdsi_lite.network.export.writing import write_masked_report

        path = write_masked_report(out, min_cell_count=min_cell_count).resolve()
    else:
        path = write_report(out).resolve()
    OutputFolder(out).protect()
    _warn_if_outdated(out)
    if masked and not as_json:
        say("It is masked, and may be shared: copy it out of the folder.")
    say_json({"report": str(path)}) if as_json else say(f"Report: {path}")


def query(
    where: Annotated[
        str, typer.Argument(metavar="DIR_OR_CDM", help="The output folder of a run, or a CDM.")
    ],
    sql: Annotated[str, typer.Argument(metavar="SQL", help="One SELECT, or SHOW TABLES.")],
    private: Annotated[
        bool, typer.Option("--private", help="Read the run's person-level store, not its results.")
    ] = False,
    site: SiteFile = None,
    as_json: AsJson = False,
) -> None:
    """Run read-only SQL on a study's store or on a CDM.

    Example: ohdsi-lite query results/ "SELECT * FROM calibration"
    """
    from ohdsi_lite.run.folder import select

    table = select(where, sql, private=private, site=site)
    if as_json:
        say_json(table.to_pylist())
        return
    columns = [column.to_pylist() for column in table.slice(0, MAX_ROWS_SHOWN).columns]
    say_table(table.column_names, ([_cell(v) for v in row] for row in zip(*columns, strict=True)))
    if table.num_rows > MAX_ROWS_SHOWN:
        say(f"... {table.num_rows:,} rows in all. --json prints every one.")


def summarise(
    bundle: Annotated[Path, typer.Argument(metavar="BUNDLE", help="A site's zip.")],
    out: Annotated[Path, typer.Option(metavar="FILE.csv", help="The summary to write.")],
    prediction: Annotated[
        str | None, typer.Option(metavar="NAME", help="Which, if the study has several.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write a bundle's summary of a risk model's predictors, for `transport --summary`.

    Example: ohdsi-lite summarise north.zip --out north.csv
    """
    from ohdsi_lite.io.writing import keep_apart
    from ohdsi_lite.network.predictions import site_summary
    from ohdsi_lite.prediction.transport.summary import write_summary

    keep_apart([bundle], [out])
    summary, withheld = site_summary(bundle, prediction)
    write_summary(summary, out)
    for name in withheld:
        Lines().warn(f"{name} is left out: too few of the site's people differ on it.")
    path = out.resolve()
    say_json({"summary": str(path), "withheld": withheld}) if as_json else say(f"Summary: {path}")


def _cell(value: object) -> object:
    return "" if value is None else f"{value:.6g}" if isinstance(value, float) else value


def _warn_if_outdated(out: Path) -> None:
    from ohdsi_lite.run.folder import outdated_warning

    if warning := outdated_warning(out):
        Lines().warn(warning)
