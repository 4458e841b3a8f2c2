"""The verbs that develop and validate a risk model."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ohdsi_lite.cli.options import AsJson
from ohdsi_lite.cli.output import say, say_json, say_table
from ohdsi_lite.cli.risk_output import (
    CensoringOn,
    Report,
    Tables,
    TwoMeans,
    keep_apart,
    say_validation,
    say_verdict,
    warn,
    write_tables,
)
from ohdsi_lite.errors import InputError

if TYPE_CHECKING:
    from ohdsi_lite.prediction.results import Development

Threshold = Annotated[
    float | None,
    typer.Option(metavar="P", help="The risk from which one would treat, such as 0.2."),
]
Seed = Annotated[int, typer.Option(metavar="N", help="The seed of the resamples.")]


def develop(
    plan: Annotated[Path, typer.Argument(metavar="MODEL.toml", help="The model to fit.")],
    data: Annotated[Path, typer.Argument(metavar="DATA.csv", help="A row for each person.")],
    out: Annotated[Path, typer.Option(metavar="MODEL.json", help="Where to save the model.")],
    threshold: Threshold = None,
    two_means: TwoMeans = None,
    bootstrap: Annotated[
        int, typer.Option(metavar="N", help="Refits that correct for optimism.")
    ] = 200,
    seed: Seed = 0,
    report: Report = None,
    tables: Tables = None,
    as_json: AsJson = False,
) -> None:
    """Fit a Cox risk model, check its form, and correct its performance for optimism.

    Example: ohdsi-lite develop model.toml people.csv --out model.json --report model.html
    """
    from ohdsi_lite.prediction.develop import workflow as developing

    keep_apart([plan, data], [out, report])
    if out.suffix.lower() == ".toml":
        raise InputError(f"The model is saved as JSON. Name it {out.with_suffix('.json')}.")
    development = developing.develop(
        plan,
        data,
        threshold=threshold,
        two_means=two_means,
        bootstrap=bootstrap,
        seed=seed,
        report=report,
    )
    development.model.save(out)
    apparent = {f"apparent_{name}": rows for name, rows in development.apparent.tables().items()}
    write_tables(development.tables() | apparent, tables, data)
    warn(development.notices, development.apparent.notices)
    if as_json:
        listed = ("coefficients", "internal", "proportional_hazards", "linearity", "epochs")
        say_json(
            {"model": str(out.resolve()), "fit": development.fit.to_dict("records")[0]}
            | {name: development.tables()[name].to_dict("records") for name in listed}
        )
    else:
        _say_development(development)
        say(f"\nModel: {out}" + (f"\nReport: {report}" if report else ""))


def validate(
    data: Annotated[
        Path, typer.Argument(metavar="FILE", help="A CSV file with time, event and risk.")
    ],
    horizon: Annotated[
        float | None, typer.Option(metavar="H", help="The time that the risks are for.")
    ] = None,
    threshold: Threshold = None,
    risk: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The column of risks.  [default: risk]")
    ] = None,
    model: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Score the people with this saved or typed-in model."),
    ] = None,
    compare_risk: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Compare with this column of risks.")
    ] = None,
    compare_model: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Compare with this model.")
    ] = None,
    time: Annotated[str, typer.Option(metavar="COLUMN", help="The column of times.")] = "time",
    event: Annotated[str, typer.Option(metavar="COLUMN", help="The column of events.")] = "event",
    two_means: TwoMeans = None,
    censoring_on: CensoringOn = None,
    binary: Annotated[bool, typer.Option("--binary", help="Ignore the times.")] = False,
    bootstrap: Annotated[
        int, typer.Option(metavar="N", help="Resample for the limits of IPA, ICI, E50 and E90.")
    ] = 0,
    seed: Seed = 0,
    report: Report = None,
    tables: Tables = None,
    as_json: AsJson = False,
) -> None:
    """Say whether predicted risks hold: calibration, discrimination and net benefit.

    A file without times has a binary outcome, and needs no horizon.

    Example: ohdsi-lite validate risks.csv --horizon 5 --threshold 0.2 --report risks.html
    """
    from ohdsi_lite.prediction.validate import workflow as validating

    keep_apart([data, model, compare_model], [report])
    validation = validating.validate(
        data,
        horizon,
        threshold=threshold,
        risk=risk,
        model=model,
        compare_risk=compare_risk,
        compare_model=compare_model,
        time=time,
        event=event,
        two_means=two_means,
        censoring_on=censoring_on,
        binary=binary,
        bootstrap=bootstrap,
        seed=seed,
        curves=tables is not None,
        report=report,
    )
    write_tables(validation.tables(), tables, data)
    warn(validation.notices)
    if as_json:
        say_json(validation.as_record())
    else:
        say_validation(validation)
        if report:
            say(f"\nReport: {report}")


def _say_development(development: "Development") -> None:
    from ohdsi_lite.prediction.results import LABELS
    from ohdsi_lite.prediction.validate.view.verdict import development_verdict
    from ohdsi_lite.report.formats import number, p_value

    say_verdict(development_verdict(development))
    say_table(
        ["term", "coefficient", "se", "p"],
        [
            (row.term, f"{row.coefficient:.4g}", f"{row.se:.3g}", p_value(row.p))
            for row in development.coefficients.itertuples()
        ],
    )
    say()
    say_table(
        ["measure", "apparent", "corrected"],
        [
            (LABELS[row.metric], number(row.apparent, 3), number(row.corrected, 3))
            for row in development.internal.itertuples()
        ],
    )
