"""The commands by which a study reaches the sites, and their results are pooled."""

import math
from dataclasses import fields
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from ohdsi_lite.cli.options import AsJson, NewRunFolder, RunFolder, StudyFile
from ohdsi_lite.cli.output import Lines, say, say_json, say_table, showing_progress
from ohdsi_lite.errors import InputError

Zip = Annotated[Path, typer.Option("--out", metavar="FILE.zip", help="The zip to write.")]
MinCellCount = Annotated[
    int | None,
    typer.Option(metavar="N", help="Protect counts under N. Default: the site file's, or 5."),
]


class Layout(StrEnum):
    BUNDLE = "bundle"
    HADES = "hades"


def pack(study: StudyFile, out: Zip, as_json: AsJson = False) -> None:
    """Pack a study and all that it names, for other sites to run unchanged.

    Example: ohdsi-lite pack study.toml --out study.zip
    """
    from ohdsi_lite.network.packing import pack_study

    protocol_hash = pack_study(study, out)
    if as_json:
        say_json({"package": str(out.resolve()), "protocol_hash": protocol_hash})
    else:
        say(f"Package: {out.resolve()} (protocol {protocol_hash})")
        say("A site gives it to `ohdsi-lite check` and `ohdsi-lite run` in place of a study file.")


def export(
    run: RunFolder,
    site_name: Annotated[
        str, typer.Option(metavar="NAME", help="This site's name in the network.")
    ],
    out: Zip,
    min_cell_count: MinCellCount = None,
    layout: Annotated[
        Layout, typer.Option("--format", help="hades writes the results tables of HADES.")
    ] = Layout.BUNDLE,
    as_json: AsJson = False,
) -> None:
    """Write this site's results as a bundle of masked tables, with a page for the data steward.

    Example: ohdsi-lite export results/ --site-name North --out north.zip
    """
    from ohdsi_lite.network.export.writing import export_bundle, steward_page_of

    bundle = export_bundle(
        run, site_name, out, min_cell_count=min_cell_count, layout=layout.value
    ).resolve()
    if as_json:
        say_json({"bundle": str(bundle), "steward_page": str(steward_page_of(bundle))})
    else:
        say(f"Bundle, the one file to share: {bundle}")
        say(f"Before it leaves, have the data steward read: {steward_page_of(bundle)}")


if TYPE_CHECKING:
    from ohdsi_lite.network.meta import MetaAnalysis

MethodOption = Annotated[
    Literal["dl", "fixed", "reml", "dl-hk", "reml-hk", "bayesian"],
    typer.Option(
        help="bayesian holds with few sites. dl is DerSimonian-Laird, and -hk adds the floored "
        "Hartung-Knapp interval. Where likelihood profiles are pooled, all but fixed are Bayesian."
    ),
]


def combine(
    bundles: Annotated[
        list[Path], typer.Argument(metavar="BUNDLE...", help="The sites' zips, or HADES exports.")
    ],
    out: NewRunFolder,
    method: MethodOption = "bayesian",
    as_json: AsJson = False,
) -> None:
    """Pool the sites' bundles, and write the network's report.

    Example: ohdsi-lite combine north.zip south.zip --out network/
    """
    from ohdsi_lite.cli.summary import say_outcome
    from ohdsi_lite.network import combine as combining

    with showing_progress() as progress:
        combining.combine(bundles, out=out, method=method, progress=progress)
    say_outcome(out, as_json=as_json)


def meta(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A row a site: CSV, Excel or the like.")],
    method: MethodOption = "bayesian",
    report: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Write a report with a forest plot.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Pool a table of sites' estimates from any tool.

    The columns are database, log_rr and se_log_rr; or database, rr, ci_95_lb and ci_95_ub; or, for
    likelihood profiles, database, log_rr and log_likelihood.

    Example: ohdsi-lite meta sites.csv --report forest.html
    """
    from ohdsi_lite.network import meta as table_pooling

    if report and report.resolve() == file.resolve():
        raise InputError("--report would write over FILE. Choose another name.")
    result = table_pooling.meta(file, method=method)
    for warning in result.warnings:
        Lines().warn(warning)
    if report:
        result.write_report(report)
    if as_json:
        say_json(_document(result))
        return
    _say_result(result)
    if report:
        say(f"Report: {report.resolve()}")


def _document(result: "MetaAnalysis") -> dict[str, Any]:
    """A ratio's lower bound of 0 is an unbounded side, which JSON gives as null."""
    document = {field.name: getattr(result, field.name) for field in fields(result)}
    sites = result.sites.replace(dict.fromkeys(["ci_95_lb", "without_ci_95_lb"], 0.0), math.nan)
    return document | {"ci_95_lb": result.ci_95_lb or None, "sites": sites.to_dict("records")}


def _say_result(result: "MetaAnalysis") -> None:
    from ohdsi_lite.report.formats import RatioInterval, p_value, plain
    from ohdsi_lite.stats.meta import METHOD_NAMES

    rows = [
        [row.database, _ratio(row), "-" if math.isnan(row.weight) else f"{row.weight:.1%}"]
        for row in result.sites.itertuples()
    ]
    say_table(["site", "ratio (95% CI)", "weight"], [*rows, ["Pooled", _ratio(result), ""]])
    say(f"\nMethod: {METHOD_NAMES[result.method]}. {result.reason or f'p: {p_value(result.p)}.'}")
    if not math.isnan(result.q):
        lower, upper = result.i2_interval
        span = "" if math.isnan(lower) else f" ({lower:.0%} to {upper:.0%})"
        say(f"I2 = {result.i2:.0%}{span}, Q = {result.q:.2f}, tau = {math.sqrt(result.tau2):.3f}.")
    if not math.isnan(result.prediction_interval[0]):
        further = RatioInterval(math.nan, *result.prediction_interval)
        say(f"At a further site: {plain(further.span)}.")


def _ratio(row: Any) -> str:
    from ohdsi_lite.report.formats import RatioInterval, plain

    return plain(RatioInterval(row.rr, row.ci_95_lb, row.ci_95_ub).text)
