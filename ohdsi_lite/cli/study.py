"""The commands that write, check, run and unblind a study, or score methods."""

import shlex
import textwrap
from pathlib import Path
from typing import Annotated, Any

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
from ohdsi_lite.cli.output import say, say_json, say_table, showing_progress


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


def say_plain_words(words: dict[str, Any]) -> None:
    from ohdsi_lite.run.plain_words import closing_words, sections

    say(words["title"])
    for heading, lines in sections(words).items():
        say(f"\n{heading}")
        for line in lines:
            first, *as_written = line.split("\n")
            say(textwrap.fill(first, 100, initial_indent="  ", subsequent_indent="    "))
            for each in as_written:
                say(f"      {each}")
    say(f"\n{closing_words(words, 'Add --cdm')}")


_SHOWN = ("coverage", "type_1_error", "type_2_error", "auc")


def benchmark(
    study: StudyFile,
    out: NewRunFolder,
    cdm: Source = None,
    reference: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The reference set, over the study file's.")
    ] = None,
    analysis: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Run only this analysis or design; can be repeated."),
    ] = None,
    export_cohorts: Annotated[
        bool,
        typer.Option("--export-cohorts", help="Write DIR/cohorts/ for a method of your own."),
    ] = False,
    site: SiteFile = None,
    threads: Threads = None,
    memory_limit: MemoryLimit = None,
    as_json: AsJson = False,
) -> None:
    """Run analyses over a reference set of controls, and say which are valid on this CDM.

    `ohdsi-lite init --benchmark` writes a study file with the 28 published variants.

    Example: ohdsi-lite benchmark benchmark.toml --reference set.csv --cdm cdm/ --out results/
    """
    from ohdsi_lite.methods_benchmark import cohort_export
    from ohdsi_lite.run.folder import method_scores
    from ohdsi_lite.run.pipeline import run_benchmark

    with showing_progress() as progress:
        report = run_benchmark(
            study,
            out=out,
            cdm=cdm,
            reference=reference,
            analyses=analysis or [],
            site=site,
            threads=threads,
            memory_limit=memory_limit,
            progress=progress,
        )
    document: dict[str, Any] = {"report": str(report.resolve()), "methods": method_scores(out)}
    if export_cohorts:
        exported = cohort_export.export_cohorts(out)
        document |= {"cohorts": str(exported.folder.resolve()), "export_like": exported.analysis}
    say_json(document) if as_json else _say_scores(document)


def _say_scores(document: dict[str, Any]) -> None:
    def figures(method: dict[str, Any], prefix: str) -> str:
        values = [method.get(prefix + name) for name in _SHOWN]
        return " ".join("   -" if v is None or v != v else f"{v:.2f}" for v in values)

    rows = [
        (m["analysis"], m["verdict"].replace("_", " "), figures(m, ""), figures(m, "cal_"))
        for m in document["methods"]
    ]
    say_table(["analysis", "verdict", "uncalibrated", "calibrated"], rows)
    powered = any(method["powered_only"] for method in document["methods"])
    which = "powered controls" if powered else "all controls (too few have power)"
    say(f"\nCoverage, type 1 error, type 2 error and AUC, on {which} with an estimate.")
    if "cohorts" in document:
        say(f"Cohorts, which are person-level data: {document['cohorts']}")
        say(f"Their positive controls hold in the time at risk of {document['export_like']}.")
    say(f"Report: {document['report']}")
