"""The verbs that check, run and unblind a study."""

import shlex
from typing import Annotated

import typer

from ohdsi_lite.cli.options import (
    AsJson,
    MemoryLimit,
    NewRunFolder,
    RunFolder,
    SiteFile,
    Source,
    StudyFile,
    Threads,
)
from ohdsi_lite.cli.output import say, say_json, showing_progress


def check(
    study: StudyFile,
    cdm: Source = None,
    site: SiteFile = None,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """List all faults of a study, and say in plain words what it does.

    Without --cdm or --site, only the file is checked.

    Example: ohdsi-lite check study.toml --cdm cdm/
    """
    from ohdsi_lite.cli.plain_words import say_plain_words
    from ohdsi_lite.run.plain_words import check_in_words

    with showing_progress() as progress:
        words = check_in_words(study, cdm, site, threads, progress)
    (say_json if as_json else say_plain_words)(words)


def run(
    study: StudyFile,
    out: NewRunFolder,
    cdm: Source = None,
    site: SiteFile = None,
    threads: Threads = None,
    memory_limit: MemoryLimit = None,
    as_json: AsJson = False,
) -> None:
    """Run or resume a study. Effects stay blinded until `unblind`.

    Example: ohdsi-lite run study.toml --cdm cdm/ --out results/
    """
    from ohdsi_lite.cli.summary import say_outcome
    from ohdsi_lite.run.folder import read_results
    from ohdsi_lite.run.pipeline import run_study

    with showing_progress() as progress:
        run_study(
            study,
            out=out,
            cdm=cdm,
            site=site,
            threads=threads,
            memory_limit=memory_limit,
            progress=progress,
        )
    say_outcome(out, as_json=as_json)
    estimates = read_results(out)
    if not as_json and ((estimates.status == "blinded") & (estimates.verdict == "open")).any():
        say(
            f'Read its diagnostics, then: ohdsi-lite unblind {shlex.quote(str(out))} --reason "..."'
        )


def unblind(
    out: RunFolder,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Why; every later report lists it.")],
    override: Annotated[
        bool, typer.Option("--override", help="Also open questions that fail their diagnostics.")
    ] = False,
    threads: Threads = None,
    memory_limit: MemoryLimit = None,
    as_json: AsJson = False,
) -> None:
    """Estimate the questions that fail no diagnostic, and record that it was done.

    Example: ohdsi-lite unblind results/ --reason "Diagnostics reviewed"
    """
    from ohdsi_lite.cli.summary import say_outcome
    from ohdsi_lite.run import pipeline as study_run

    with showing_progress() as progress:
        study_run.unblind(
            out,
            reason=reason,
            override=override,
            threads=threads,
            memory_limit=memory_limit,
            progress=progress,
        )
    say_outcome(out, as_json=as_json)
