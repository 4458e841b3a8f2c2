"""The verbs that develop and validate a risk model."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ohdsi_lite.cli.options import AsJson
from ohdsi_lite.cli.output import say, say_json, say_table
from ohdsi_lite.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

    from ohdsi_lite.prediction.results import Development, Validation
    from ohdsi_lite.report.prediction.verdict import Verdict

Report = Annotated[Path | None, typer.Option(metavar="FILE.html", help="Write a report.")]
Tables = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Write every measure and curve as CSV files.")
]
Threshold = Annotated[
    float | None,
    typer.Option(metavar="P", help="The risk above which one would treat, such as 0.2."),
]
Seed = Annotated[int, typer.Option(metavar="N", help="The seed of the resamples.")]


def develop(
    plan: Annotated[Path, typer.Argument(metavar="MODEL.toml", help="The model to fit.")],
    data: Annotated[Path, typer.Argument(metavar="DATA.csv", help="A row for each person.")],
    out: Annotated[Path, typer.Option(metavar="MODEL.json", help="Where to save the model.")],
    threshold: Threshold = None,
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
    from ohdsi_lite.workflows import developing

    _keep_apart([plan, data], [out, report])
    if out.suffix.lower() == ".toml":
        raise InputError(f"The model is saved as JSON. Name it {out.with_suffix('.json')}.")
    development = developing.develop(
        plan, data, threshold=threshold, bootstrap=bootstrap, seed=seed, report=report
    )
    development.model.save(out)
    apparent = {f"apparent_{name}": rows for name, rows in development.apparent.tables().items()}
    _write_tables(development.tables() | apparent, tables, data)
    _warn(development.notices, development.apparent.notices)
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
    from ohdsi_lite.workflows import validating

    _keep_apart([data, model, compare_model], [report])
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
        binary=binary,
        bootstrap=bootstrap,
        seed=seed,
        curves=tables is not None,
        report=report,
    )
    _write_tables(validation.tables(), tables, data)
    _warn(validation.notices)
    if as_json:
        say_json(validation.as_record())
    else:
        _say_validation(validation)
        if report:
            say(f"\nReport: {report}")


def _keep_apart(inputs: list[Path | None], outputs: list[Path | None]) -> None:
    taken = {path.resolve() for path in inputs if path}
    for path in filter(None, outputs):
        if path.resolve() in taken:
            raise InputError(f"{path} is named twice, and would be overwritten. Choose another.")
        if path.is_dir() or not path.parent.is_dir():
            raise InputError(f"{path} cannot be written. Name a file in a folder that exists.")
        taken.add(path.resolve())


def _write_tables(tables: "dict[str, pd.DataFrame]", folder: Path | None, data: Path) -> None:
    from ohdsi_lite.files import write_csv

    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        _keep_apart([data], [folder / f"{name}.csv" for name in tables])
        for name, rows in tables.items():
            write_csv(rows, folder / f"{name}.csv")


def _warn(*notices: "pd.DataFrame") -> None:
    for table in notices:
        for message in table.message:
            say(f"Warning: {message}", err=True)


def _say_verdict(verdict: "Verdict") -> None:
    say(f"{verdict.model}: {verdict.headline}.")
    for finding in verdict.findings:
        say(f"  {finding}")
    say()


def _say_validation(validation: "Validation") -> None:
    from ohdsi_lite.prediction.results import LABELS
    from ohdsi_lite.report.prediction.verdict import comparison, verdict, with_limits

    names, rows = validation.names, []
    for name in names:
        _say_verdict(verdict(validation, name))
    for metric in validation.shown:
        found = [validation.interval(metric, name) for name in names]
        found += [validation.difference(metric)] * (len(names) - 1)
        rows.append([LABELS[metric], *(with_limits(each, metric) for each in found)])
    say_table(["measure (95% interval)", *names, *["second less first"] * (len(names) - 1)], rows)
    if len(names) == 2:
        say(f"\n{comparison(validation)}")


def _say_development(development: "Development") -> None:
    from ohdsi_lite.prediction.results import LABELS
    from ohdsi_lite.report.formats import number, p_value
    from ohdsi_lite.report.prediction.verdict import development_verdict

    _say_verdict(development_verdict(development))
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


VERBS = (develop, validate)
