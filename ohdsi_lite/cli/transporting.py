"""The verb that says how a risk model will do in another population."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ohdsi_lite.cli.options import AsJson
from ohdsi_lite.cli.output import say, say_json, say_table
from ohdsi_lite.cli.risk_output import CensoringOn, TwoMeans

if TYPE_CHECKING:
    from ohdsi_lite.prediction.transport.stats.analysis import TransportAnalysis, TransportFindings


def _column(text: str) -> typer.models.OptionInfo:
    return typer.Option(metavar="COLUMN", help=text)


def transport(
    source: Annotated[
        Path, typer.Argument(metavar="SOURCE", help="A CSV file: covariates, risk and outcome.")
    ],
    target: Annotated[
        Path, typer.Argument(metavar="TARGET", help="A CSV file: the same covariates, and risk.")
    ],
    summary: Annotated[
        bool, typer.Option("--summary", help="TARGET holds summary statistics, not people.")
    ] = False,
    outcome: Annotated[str, _column("The source's outcome: 1 or 0.")] = "outcome",
    risk: Annotated[str, _column("The model's predicted risk.")] = "risk",
    model: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Score this model in place of a risk column."),
    ] = None,
    horizon: Annotated[
        float | None,
        typer.Option(metavar="H", help="The time that the risks are for, if the source has times."),
    ] = None,
    two_means: TwoMeans = None,
    censoring_on: CensoringOn = None,
    term: Annotated[
        list[str] | None,
        typer.Option(
            "--term",
            metavar="TERM",
            help="Such as age, 'log(age)', 'age^2' or 'age*smoker'; can be repeated. "
            "Default: every covariate that the files share.",
        ),
    ] = None,
    outcome_term: Annotated[
        list[str] | None,
        typer.Option(metavar="TERM", help="The outcome model's terms, if they differ."),
    ] = None,
    ignore: Annotated[list[str] | None, _column("Not a covariate; can be repeated.")] = None,
    categorical: Annotated[
        list[str] | None, _column("Its numbers name categories; can be repeated.")
    ] = None,
    by: Annotated[str | None, _column("Also analyse each of its levels apart.")] = None,
    within: Annotated[
        list[str] | None, _column("Keep the target inside the source's range; can be repeated.")
    ] = None,
    weight: Annotated[
        str | None, _column("The target's survey weight. Default: survey_weight, if present.")
    ] = None,
    tailor: Annotated[
        bool,
        typer.Option("--tailor", help="Fit a model for the target, and judge it on test rows."),
    ] = False,
    impute: Annotated[
        int, typer.Option(metavar="N", help="Impute missing covariates N times.")
    ] = 0,
    complete_cases: Annotated[
        bool, typer.Option("--complete-cases", help="Drop the rows with a missing value.")
    ] = False,
    bootstrap: Annotated[
        int, typer.Option(metavar="N", help="Resamples for the intervals; 0 for none.")
    ] = 500,
    seed: Annotated[int, typer.Option(metavar="N", help="Seeds every random draw.")] = 0,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Write a report.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Estimate a risk model's Brier score and AUC in a target population without outcomes.

    Example: ohdsi-lite transport cohort.csv survey.csv --report transport.html
    """
    from ohdsi_lite.prediction.transport import workflow as transporting
    from ohdsi_lite.prediction.transport.summary_file import read_summary
    from ohdsi_lite.prediction.transport.view.words import overlap_warning

    if report:
        transporting.check_report_path(report, [target, *filter(None, [model])])
    result = transporting.transport(
        source,
        read_summary(target) if summary else target,
        outcome=outcome,
        risk=risk,
        model=model,
        horizon=horizon,
        two_means=two_means,
        censoring_on=censoring_on or (),
        terms=term or (),
        outcome_terms=outcome_term or (),
        ignore=ignore or (),
        categorical=categorical or (),
        by=by,
        within=within or (),
        weight=weight,
        tailor=tailor,
        impute=impute,
        complete_cases=complete_cases,
        bootstrap=bootstrap,
        seed=seed,
        report=report,
    )
    for notice in result.notices:
        say(f"Note: {notice}", err=True)
    if as_json:
        if result.overall.overlap.reasons:
            say(f"Warning: {overlap_warning(result.overall.overlap)}", err=True)
        say_json(result.as_record())
    else:
        _say_result(result)
    if report:
        say(f"Report: {report.resolve()}", err=as_json)


def _say_result(result: "TransportAnalysis") -> None:
    from ohdsi_lite.prediction.transport.view import words

    overall = result.overall
    say(words.headline(overall))
    say(words.overlap_verdict(overall.overlap))
    for reason in overall.overlap.reasons:
        say(f"  - {reason}")
    say()
    say_table(
        [words.MODELS[overall.model], "Brier score", "AUC"],
        [
            (name, *(words.interval(overall.estimates.get(key)) for key in keys))
            for name, *keys in words.ESTIMATORS
        ],
    )
    if len(overall.models) > 1:
        say()
        say_table(
            ["Model", "Brier score", "AUC"],
            [(words.MODELS[name], *words.leading(overall, name)) for name in overall.models],
        )
    _say_each("Subgroup", result.subgroups)
    _say_each("Generator", result.generators)
    if result.generators:
        say(words.generator_spread(result))
    say(f"\nTerms: {', '.join(result.method.terms)}")


def _say_each(kind: str, findings: "dict[str, TransportFindings]") -> None:
    from ohdsi_lite.prediction.transport.view import words

    if findings:
        say()
        say_table(
            [kind, "Brier score", "AUC", "Overlap", "Estimator"],
            [
                (name, *words.leading(each), each.overlap.grade, words.estimator(each.overlap))
                for name, each in findings.items()
            ],
        )
