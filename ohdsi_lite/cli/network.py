"""The commands by which a study reaches the sites, and their results are pooled."""

from pathlib import Path
from typing import Annotated, Literal

import typer

import ohdsi_lite
from ohdsi_lite.cli.options import AsJson, MinCellCount, NewRunFolder, RunFolder, StudyFile
from ohdsi_lite.cli.output import (
    ratio_records,
    say,
    say_json,
    say_result,
    showing_progress,
    warn,
)
from ohdsi_lite.cli.results import say_outcome

Zip = Annotated[Path, typer.Option("--out", metavar="FILE.zip", help="The zip to write.")]


MethodOption = Annotated[
    Literal["dl", "fixed", "reml", "dl-hk", "reml-hk", "bayesian"] | None,
    typer.Option(
        help="bayesian, the default, holds with few sites. dl is DerSimonian-Laird, and -hk adds "
        "the floored Hartung-Knapp interval. Where likelihood profiles are pooled, all but fixed "
        "are Bayesian."
    ),
]


def pack(study: StudyFile, out: Zip, as_json: AsJson = False) -> None:
    """Pack a study and all that it names, for other sites to run unchanged.

    Example: ohdsi-lite pack study.toml --out study.zip
    """
    protocol_hash = ohdsi_lite.pack_study(study, out)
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
        Literal["bundle", "hades", "strategus"],
        typer.Option(
            "--format",
            help="strategus writes a Strategus results folder, and hades its cm_ tables.",
        ),
    ] = "bundle",
    as_json: AsJson = False,
) -> None:
    """Write this site's results as a bundle of masked tables, with a page for the data steward.

    In HADES's tables, analysis_id is the analysis's id, and a cohort's id its cohort_id, or else
    their place in the study file. Withheld events are -n, where n is above the CDM's size, withheld
    days are -1, and dates are 1900-01-01. An inconclusive diagnostic is NOT EVALUATED, an override
    has unblind 0, and subgroups and risk models are left out.

    Example: ohdsi-lite export results/ --site-name North --out north.zip
    """
    from ohdsi_lite.network.export.writing import steward_page_of

    bundle = ohdsi_lite.export_bundle(
        run, site_name, out, min_cell_count=min_cell_count, layout=layout
    ).resolve()
    if as_json:
        say_json({"bundle": str(bundle), "steward_page": str(steward_page_of(bundle))})
    else:
        say(f"Bundle, the one file to share: {bundle}")
        say(f"Before it leaves, have the data steward read: {steward_page_of(bundle)}")


def combine(
    bundles: Annotated[
        list[Path],
        typer.Argument(
            metavar="BUNDLE...", help="The sites' zips, or results folders of HADES sites."
        ),
    ],
    out: NewRunFolder,
    method: MethodOption = None,
    synthesis: Annotated[
        Path | None,
        typer.Option(metavar="FILE.json", help="A Strategus evidence-synthesis file to follow."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Pool the sites' bundles, and write the network's report.

    A --synthesis file replaces --method and the study's [pooling] limits. Its `sourceMethod`,
    `analysisIds` and `databaseIds` say what is pooled, its class and `priorSd` say how, and
    `controlType` says which controls calibrate. A `likelihoodApproximation` of `normal` pools
    estimates, and a grid pools profiles. As in HADES, `i2Threshold` limits only `reml`, and
    `tauThreshold` only `bayesian`. `mdrrThreshold`, `easeThreshold`, `sdmThreshold` and `sdmAlpha`
    limit the pool. An `alpha` other than 0.05, `robust`, an extreme prior and any unknown key are
    refused.

    Example: ohdsi-lite combine north.zip south.zip --out network/
    """
    from ohdsi_lite.results.store import open_results

    with showing_progress() as progress:
        ohdsi_lite.combine(bundles, out=out, method=method, synthesis=synthesis, progress=progress)
    with open_results(out) as results:
        for message in results["notice"].message:
            say(message, err=True)
    say_outcome(out, as_json=as_json)


def meta(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="A row a site: CSV, Excel or the like.")
    ],
    method: MethodOption = None,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Write a report with a forest plot.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Pool a table of sites' estimates from any tool.

    The columns are `database`, log_rr and se_log_rr; or `database`, `rr`, ci_95_lb and ci_95_ub;
    or, for likelihood profiles, `database`, log_rr and log_likelihood. A repeated site is refused,
    and so is a table that mixes analyses or outcomes.

    --json gives log_rr, se_log_rr, `rr`, ci_95_lb, ci_95_ub, `p`, `tau2`, `q` and `i2`, with the
    intervals of the heterogeneity and of a further site, and each site beside the pool of the
    others.

    Example: ohdsi-lite meta sites.csv --report forest.html
    """
    from ohdsi_lite.io.writing import keep_apart

    keep_apart([file], [report])
    result = ohdsi_lite.meta(file, method=method or "bayesian")
    if report:
        result.write_report(report)
    record = vars(result) | {"ci_95_lb": result.ci_95_lb or None}
    say_result(result, record | {"sites": ratio_records(result.sites)}, as_json, Report=report)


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
        warn(f"{name} is left out: too few of the site's people differ on it.")
    path = out.resolve()
    say_json({"summary": str(path), "withheld": withheld}) if as_json else say(f"Summary: {path}")
