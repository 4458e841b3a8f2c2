"""The commands that read what a run has left."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import ohdsi_lite
from ohdsi_lite.cli.options import AsJson, MinCellCount, RunFolder, SiteFile
from ohdsi_lite.cli.output import (
    ratio_records,
    say,
    say_json,
    say_table,
    show,
    showing_progress,
    warn,
)
from ohdsi_lite.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

    from ohdsi_lite.run.view.findings import Finding

MOST_ANSWERS_SHOWN = 50  # as a run ends
MAX_ROWS_SHOWN = 200


def results(
    out: RunFolder,
    controls: Annotated[
        bool, typer.Option("--controls", help="Show the controls too; JSON always has them.")
    ] = False,
    predictions: Annotated[
        bool, typer.Option("--predictions", help="Only the risk models, as JSON too.")
    ] = False,
    incidence: Annotated[
        bool, typer.Option("--incidence", help="Only the incidence; JSON has every stratum.")
    ] = False,
    absolute: Annotated[
        bool, typer.Option("--absolute", help="Only risk differences, rates and E-values.")
    ] = False,
    looks: Annotated[
        bool, typer.Option("--looks", help="Only the surveillance; JSON has every look.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Print the estimates, the incidence, and how the risk models did.

    --json gives the rows of the table `estimate`. A question's row also has its `estimand`, whether
    it is `primary`, its `inconclusive` checks, whether it was `recomputed`, and for a subgroup
    `implied` and `interaction`. Each row adds target_person_years, target_rate per 1,000 of them,
    the same for the comparator, e_value, e_value_limit, cal_e_value and cal_e_value_limit.

    Example: ohdsi-lite results results/ --json
    """
    from ohdsi_lite.results.store import open_results
    from ohdsi_lite.run.folder import leading_estimates, outdated_warning, read_findings
    from ohdsi_lite.run.study_results import StudyResults
    from ohdsi_lite.run.view.findings import control_blocks, findings_blocks
    from ohdsi_lite.store.tables import records

    estimates, models = ohdsi_lite.read_results(out), _risk_models(out, as_json)
    warn(outdated_warning(out))
    if looks:
        if absolute or controls or predictions or incidence:
            raise InputError("Give --looks with no other choice of results.")
        if not (watched := look_blocks(out)):
            raise InputError(
                f"{out} has no looks. They need [surveillance], and a date that is due."
            )
        say_json(records(StudyResults(out).looks)) if as_json else show(watched)
        return
    if absolute:
        if controls or predictions or incidence:
            raise InputError("Give --absolute without --controls, --incidence or --predictions.")
        _say_absolute(out, as_json)
        return
    if predictions and not models:
        raise InputError(f"{out} is of a study without [predictions]. Leave out --predictions.")
    rates = [] if predictions else _incidence(out)
    if incidence and not rates:
        raise InputError(
            "Give --incidence or --predictions, not both."
            if predictions
            else f"{out} is of a study without [incidence]. Leave out --incidence."
        )
    if incidence or (rates and estimates.empty and not models):
        say_json(records(StudyResults(out).incidence)) if as_json else show(rates)
    elif predictions or estimates.empty:
        say_json(models) if as_json else show([*rates, *models])
    elif as_json:
        say_json(_estimate_records(estimates, read_findings(out)))
    else:
        with open_results(out) as tables:
            estimates = leading_estimates(tables, labels=True)
        listed = estimates if controls else estimates[estimates.true_rr.isna()]
        found = findings_blocks(read_findings(out, labels=True))
        show([*found, *control_blocks(listed), *look_blocks(out), *rates, *models])


def say_outcome(out: Path, *, as_json: bool, reports: Mapping[str, Path] = {}) -> None:
    """How `demo`, `run`, `unblind` and `combine` end. `reports` are those besides the folder's."""
    from ohdsi_lite.run.folder import read_findings
    from ohdsi_lite.run.view.comparisons import tally_blocks
    from ohdsi_lite.run.view.findings import answer_record, findings_blocks
    from ohdsi_lite.store.folder import OutputFolder

    findings = read_findings(out, labels=not as_json)
    models, folder = _risk_models(out, as_json), OutputFolder(out)
    paths = {name: str(path.resolve()) for name, path in reports.items()}
    if as_json:
        estimates = ohdsi_lite.read_results(out)
        document = {
            "report": str(folder.report.resolve()),
            "questions": _estimate_records(estimates[estimates.verdict.notna()], findings),
            "answers": [*map(answer_record, findings)],
        }
        say_json(document | paths | ({"predictions": models} if models else {}))
        return
    said = tally_blocks if len(findings) > MOST_ANSWERS_SHOWN else findings_blocks
    show([*said(findings), *look_blocks(out), *_incidence(out), *models])
    for name, path in paths.items():
        say(f"{name.capitalize()}: {path}")
    if folder.private.exists():
        say("Only you can read this folder. To share, use `report --masked` or `export`.")
    say(f"Report: {folder.report.resolve()}")


def _say_absolute(out: Path, as_json: bool) -> None:
    from ohdsi_lite.results.store import open_results
    from ohdsi_lite.run.folder import leading_estimates
    from ohdsi_lite.run.view.absolute import absolute_blocks, absolute_rows
    from ohdsi_lite.store.tables import records

    with open_results(out) as tables:
        both = leading_estimates(tables, labels=not as_json), tables["absolute_effect"]
    if as_json:
        rows = absolute_rows(*both)
        open_ends = {
            name: rows[name].where(rows[name] > 0) for name in ("ratio_lb", "cal_ratio_lb")
        }
        say_json(records(rows.assign(**open_ends)))
    else:
        show([*absolute_blocks(*both)])


def look_blocks(out: Path) -> list[Any]:
    from ohdsi_lite.report.labels import labelled
    from ohdsi_lite.results.store import open_results
    from ohdsi_lite.surveillance.view import surveillance_blocks

    with open_results(out) as tables:
        return surveillance_blocks(labelled(tables))


def _incidence(out: Path) -> list[Any]:
    """As text blocks."""
    from ohdsi_lite.report.lookup import Lookup
    from ohdsi_lite.results.store import open_results

    with open_results(out) as tables:
        if tables["incidence_definition"].empty:
            return []
        from ohdsi_lite.incidence.view import incidence_blocks

        return [*incidence_blocks(Lookup(tables))]


def _risk_models(out: Path, as_json: bool) -> list[Any]:
    """As records, or as text blocks."""
    from ohdsi_lite.report.lookup import Lookup
    from ohdsi_lite.results.store import open_results

    with open_results(out) as tables:
        if tables["prediction"].empty:  # and so need not wait for the code of risk models to load
            return []
        from ohdsi_lite.prediction.on_cdm.view import prediction_blocks, prediction_records

        rows = Lookup(tables)
        return prediction_records(rows) if as_json else [*prediction_blocks(rows)]


def _estimate_records(
    estimates: "pd.DataFrame", findings: "Sequence[Finding]"
) -> list[dict[str, Any]]:
    more = {
        (row.analysis, row.question_id): {
            "estimand": each.scope.description,
            "primary": answer.primary,
            "inconclusive": answer.inconclusive,
            "recomputed": answer.earlier is not None,
            "implied": answer.implied,
            "interaction": (test := answer.interaction) and test.as_record(),
        }
        for each in findings
        for row, answer in zip(each.scope.rows, each.answers, strict=True)
    }
    of_control = dict.fromkeys(
        ("estimand", "primary", "inconclusive", "recomputed", "implied", "interaction")
    )
    return [
        row | more.get((row["analysis"], row["question_id"]), of_control)
        for row in ratio_records(estimates)
    ]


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
        # A site's reason is not exported.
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
    comparison: Annotated[
        int | None,
        typer.Option(metavar="N", help="Write the report of one comparison, by its number."),
    ] = None,
    full: Annotated[
        bool, typer.Option("--full", help="Put every comparison's evidence in the report.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Write the report again, from the stored results.

    Example: ohdsi-lite report results/
    """
    from ohdsi_lite.run.folder import outdated_warning
    from ohdsi_lite.run.report import write_comparison_report, write_report
    from ohdsi_lite.store.folder import OutputFolder

    masked = masked or min_cell_count is not None
    if comparison is not None and (masked or full):
        raise InputError("--comparison goes with neither a masked nor a full report. Drop one.")
    if comparison is not None:
        path = write_comparison_report(out, comparison).resolve()
    elif masked:
        from ohdsi_lite.network.export.writing import write_masked_report

        path = write_masked_report(out, min_cell_count=min_cell_count, in_full=full).resolve()
    else:
        path = write_report(out, in_full=full).resolve()
    OutputFolder(out).protect()
    warn(outdated_warning(out))
    if masked and not as_json:
        say("It is masked, and may be shared: copy it out of the folder.")
    say_json({"report": str(path)}) if as_json else say(f"Report: {path}")


def manuscript(
    results: RunFolder,
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="A new folder for the files.")],
    unmasked: Annotated[
        bool, typer.Option("--unmasked", help="Exact counts and curves, which stay at the site.")
    ] = False,
    min_cell_count: MinCellCount = None,
    target: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this target; can be repeated.")
    ] = None,
    outcome: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this outcome, likewise.")
    ] = None,
    analysis: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this analysis, likewise.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write a paper's figures, tables and methods, masked as a bundle is.

    DIR may also be the folder of a network. FOLDER gets legends.txt, which says what each file is,
    methods.txt and tables.xlsx. Each table is also a CSV file, and each figure an SVG with a CSV of
    what it draws: `flow`, table_1, main_table, `risks`, time_lost, `forest`, `curves`, `subgroups`,
    subgroup_table and `sites`. Incidence and risk models are not included.

    Above 200 open estimates, choose what to show with --target, --outcome or --analysis.

    Example: ohdsi-lite manuscript results/ --out manuscript/
    """
    from ohdsi_lite.run.folder import outdated_warning

    with showing_progress() as progress:
        files = ohdsi_lite.write_manuscript(
            results,
            out=out,
            masked=not unmasked,
            min_cell_count=min_cell_count,
            targets=target or [],
            outcomes=outcome or [],
            analyses=analysis or [],
            progress=progress,
        )
    warn(outdated_warning(results))
    if as_json:
        say_json({"masked": not unmasked, "files": [str(each.resolve()) for each in files]})
        return
    who = "are not masked, so only you can read them" if unmasked else "are masked"
    say(f"Wrote {len(files)} files, which {who}. Start with {files[0].resolve()}")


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

    A query on a CDM sees its tables by bare name, without the rules for dirty records. It cannot
    write or read other files. In DuckDB, its only table functions are `range`, `generate_series`
    and `unnest`. On a server it is in that server's dialect, but TRANSFORM and the functions that
    sqlglot does not know are refused, such as set_config, java_method and the pg_ family.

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


def _cell(value: object) -> object:
    return "" if value is None else f"{value:.6g}" if isinstance(value, float) else value
