"""The verb that cuts risks, or a marker, into groups."""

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
    say_verdict,
    warn,
    write_tables,
)

if TYPE_CHECKING:
    from ohdsi_lite.prediction.thresholds.results import Thresholds


def thresholds(
    data: Annotated[
        Path, typer.Argument(metavar="FILE", help="A CSV file with time, event and risk.")
    ],
    horizon: Annotated[float, typer.Option(metavar="H", help="The time that the risks are for.")],
    risk: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The column of risks.  [default: risk]")
    ] = None,
    marker: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Cut this column, which is no probability.")
    ] = None,
    cox_index: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Make risks of this Cox linear predictor.")
    ] = None,
    compare: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="A second column of the same kind.")
    ] = None,
    rate: Annotated[
        list[float] | None,
        typer.Option(
            metavar="R",
            help="Cut at this specificity, or below 0.5 this share of events missed. "
            "Once or twice.  [default: 0.9 and 0.8]",
        ),
    ] = None,
    at: Annotated[
        list[float] | None,
        typer.Option("--at", "--threshold", metavar="T", help="Cut at this value. Once or twice."),
    ] = None,
    compare_at: Annotated[
        list[float] | None, typer.Option(metavar="T", help="The same, for the second column.")
    ] = None,
    prevalence: Annotated[
        float | None,
        typer.Option(metavar="P", help="The population's share with the event during follow-up."),
    ] = None,
    recalibrate: Annotated[
        str | None,
        typer.Option(
            metavar="horizon|follow-up",
            help="First scale the hazards to the risk at the horizon, or to the count of events.",
        ),
    ] = None,
    time: Annotated[str, typer.Option(metavar="COLUMN", help="The column of times.")] = "time",
    event: Annotated[str, typer.Option(metavar="COLUMN", help="The column of events.")] = "event",
    two_means: TwoMeans = None,
    censoring_on: CensoringOn = None,
    report: Report = None,
    tables: Tables = None,
    as_json: AsJson = False,
) -> None:
    """Cut risks into groups, and say whom each threshold catches and how they fare.

    Example: ohdsi-lite thresholds risks.csv --horizon 5 --report thresholds.html
    """
    from ohdsi_lite.prediction.thresholds import workflow as thresholding

    keep_apart([data], [report])
    result = thresholding.thresholds(
        data,
        horizon,
        risk=risk,
        marker=marker,
        cox_index=cox_index,
        compare=compare,
        rates=rate,
        at=at,
        compare_at=compare_at,
        prevalence=prevalence,
        recalibrate=recalibrate,
        time=time,
        event=event,
        two_means=two_means,
        censoring_on=censoring_on,
        report=report,
    )
    write_tables(result.tables(), tables, data)
    warn(result.notices)
    if as_json:
        say_json(result.as_record())
    else:
        _say_thresholds(result)
        if report:
            say(f"\nReport: {report}")


def _say_thresholds(result: "Thresholds") -> None:
    from ohdsi_lite.prediction.thresholds.results import CRUDE, HORIZON
    from ohdsi_lite.prediction.thresholds.view import words
    from ohdsi_lite.report.formats import number, p_value

    titles = {HORIZON: "By the horizon", CRUDE: "Ignoring censoring"}
    for name in result.names:
        say_verdict(words.verdict(result, name))
        for row in result.rows("recalibration", name).itertuples():
            if row.method == result.about.recalibrated:
                say(f"Recalibrated: gain {row.gain:.5g}, for time {row.interval:.4g}.\n")
        for basis, title in titles.items():
            points = words.key_points(result, name, basis)
            say_table([title, *points.columns[1:]], points.to_numpy())
            say()
    rows = [
        [label, *(words.measure(result, measure, name) for name in result.names)]
        for measure, label in words.MEASURES.items()
        if measure in set(result.measures.measure)
    ]
    tests = (
        f"{number(row.log_rank_chisq, 1)} on {row.log_rank_df}; {p_value(row.log_rank_p)}"
        for row in result.models.itertuples()
    )
    rows.append(["Log-rank: chi-squared on df; p", *tests])
    say_table(["Measure (95% interval)", *result.names], rows)
    if len(result.names) == 2:
        say(f"\n{words.comparison(result)}")
