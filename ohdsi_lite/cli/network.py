"""The verbs by which a study reaches a site, and its results leave."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from ohdsi_lite.cli.options import AsJson, RunFolder, StudyFile
from ohdsi_lite.cli.output import say, say_json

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
        Layout, typer.Option("--format", help="hades writes CohortMethod's results tables.")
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
