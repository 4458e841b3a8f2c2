"""The commands that write, check, run and unblind a study, or score methods."""

import json
import textwrap
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import ohdsi_lite
from ohdsi_lite.cli.options import (
    AsJson,
    ClusterAddress,
    Codes,
    Events,
    MemoryLimit,
    NewRunFolder,
    People,
    RunFolder,
    SiteFile,
    Source,
    StudyFile,
    Threads,
)
from ohdsi_lite.cli.output import for_shell, say, say_json, show, showing_progress
from ohdsi_lite.cli.results import look_blocks, say_outcome
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.resources import data_folder

_READY = "status == 'blinded' and verdict == 'open'"


def init(
    study: Annotated[Path, typer.Argument(metavar="FILE", help="The study file to write.")] = Path(
        "study.toml"
    ),
    benchmark: Annotated[
        bool, typer.Option("--benchmark", help="The Methods Benchmark's 28 analyses instead.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Write a commented study file to start from, and its schema for your editor.

    Example: ohdsi-lite init study.toml
    """
    study = study / "study.toml" if study.is_dir() or not study.suffix else study
    if study.exists():
        raise InputError(f"{study} exists already. Choose another name.")
    study.parent.mkdir(parents=True, exist_ok=True)
    template = data_folder("templates") / ("benchmark.toml" if benchmark else "study.toml")
    written = _write_schema("study", study.parent)
    study.write_text(f"{_schema_line(written)}\n{template.read_text('utf-8')}", encoding="utf-8")
    if as_json:
        say_json({"study": str(study.resolve()), "schema": str(written.resolve())})
    else:
        say(f"Wrote {study}. Edit it, then: ohdsi-lite check {for_shell(study)} --cdm SOURCE")


def schema(
    kind: Annotated[
        Literal["study", "site", "plan", "model"],
        typer.Argument(metavar="KIND", help="plan is for `develop`; model is a finished one."),
    ] = "study",
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder of your file.")] = Path(),
    as_json: Annotated[bool, typer.Option("--json", help="Print it, and write nothing.")] = False,
) -> None:
    """Write the JSON Schema with which an editor completes and checks a file.

    Example: ohdsi-lite schema site
    """
    from ohdsi_lite.study.schema import file_schema

    if as_json:
        say_json(file_schema(kind))
    elif not out.is_dir():
        raise InputError(f"There is no folder {out}. Give --out the folder of your file.")
    else:
        written = _write_schema(kind, out)
        say(f"Wrote {written}. Make this the first line of your file:\n\n{_schema_line(written)}")


def _write_schema(kind: str, folder: Path) -> Path:
    from ohdsi_lite.study.schema import file_schema

    path = folder / f"ohdsi-lite-{kind}.schema.json"
    path.write_text(json.dumps(file_schema(kind), indent=1) + "\n", encoding="utf-8")
    return path


def _schema_line(path: Path) -> str:
    return f"#:schema ./{path.name}"


def check(
    study: StudyFile,
    cdm: Source = None,
    people: People = None,
    events: Events = None,
    codes: Codes = None,
    site: SiteFile = None,
    threads: Threads = None,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Also write the study's protocol.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List all faults of a study, and say in plain words what it does.

    Without --cdm, --site or --people, only the file is checked. For a Strategus specification,
    --json has `faults`, `warnings`, not_run and `counts`.

    Example: ohdsi-lite check study.toml --cdm cdm/
    """
    from ohdsi_lite import check_study
    from ohdsi_lite.io.writing import keep_apart

    keep_apart([study, cdm, people, events, codes, site], [report])
    with showing_progress() as progress:
        checked = check_study(
            study,
            cdm=cdm,
            people=people,
            events=events,
            codes=codes,
            site=site,
            threads=threads,
            progress=progress,
        )
    words = checked.as_record()
    if report:
        words = words | {"report": str(ohdsi_lite.write_protocol(checked, report).resolve())}
    (say_json if as_json else say_plain_words)(words)
    if report and not as_json:
        say(f"Protocol: {words['report']}")


def convert(
    specification: Annotated[
        Path, typer.Argument(metavar="SPEC.json", help="A Strategus analysis specification.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the study's files.")],
    apply_overrides: Annotated[
        bool,
        typer.Option(
            "--apply-overrides",
            help="Use each outcome's own look-back and time at risk, which HADES ignores.",
        ),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Write a Strategus specification as a commented study file, with its cohorts.

    `check`, `run` and `pack` take the specification as it is. Convert it to read or edit it.

    Example: ohdsi-lite convert specification.json --out study/
    """
    with showing_progress() as progress:
        study = ohdsi_lite.convert_specification(
            specification, out=out, apply_overrides=apply_overrides, progress=progress
        )
    if as_json:
        say_json({"study": str(study.resolve())})
    else:
        say(f"Wrote {study}. Next: ohdsi-lite check {for_shell(study)} --cdm SOURCE")


def run(
    study: StudyFile,
    out: NewRunFolder,
    cdm: Source = None,
    people: People = None,
    events: Events = None,
    codes: Codes = None,
    site: SiteFile = None,
    threads: Threads = None,
    memory_limit: MemoryLimit = None,
    cluster: ClusterAddress = None,
    as_json: AsJson = False,
) -> None:
    """Run or resume a study. Effects stay blinded until `unblind`.

    Example: ohdsi-lite run study.toml --cdm cdm/ --out results/
    """
    with showing_progress() as progress:
        ohdsi_lite.run_study(
            study,
            out=out,
            cdm=cdm,
            people=people,
            events=events,
            codes=codes,
            site=site,
            threads=threads,
            memory_limit=memory_limit,
            cluster=cluster,
            progress=progress,
        )
    say_outcome(out, as_json=as_json)
    if not as_json and len(ohdsi_lite.read_results(out).query(_READY)):
        say(f'Read its diagnostics, then: ohdsi-lite unblind {for_shell(out)} --reason "..."')


def unblind(
    out: RunFolder,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Why; every later report lists it.")],
    override: Annotated[
        bool, typer.Option("--override", help="Also open questions that fail their diagnostics.")
    ] = False,
    threads: Threads = None,
    memory_limit: MemoryLimit = None,
    cluster: ClusterAddress = None,
    as_json: AsJson = False,
) -> None:
    """Estimate the questions that fail no diagnostic, and record that it was done.

    Example: ohdsi-lite unblind results/ --reason "Diagnostics reviewed"
    """
    with showing_progress() as progress:
        ohdsi_lite.unblind(
            out,
            reason=reason,
            override=override,
            threads=threads,
            memory_limit=memory_limit,
            cluster=cluster,
            progress=progress,
        )
    say_outcome(out, as_json=as_json)
    if not as_json and _all_stay_blinded(out):
        say(
            "No effect was estimated: a question stays blinded unless it passes its diagnostics. "
            "Mend the design and run again, or give --override for estimates marked as unreliable."
        )


def _all_stay_blinded(out: Path) -> bool:
    statuses = set(ohdsi_lite.read_results(out).dropna(subset="verdict").status)
    return "blinded" in statuses and "estimated" not in statuses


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
    cluster: ClusterAddress = None,
    as_json: AsJson = False,
) -> None:
    """Run analyses over a reference set of controls, and say which are valid on this CDM.

    `ohdsi-lite init --benchmark` writes a study file with the 28 published variants.

    The reference set needs target_id (or exposure_id) and outcome_id. It may have comparator_id,
    for the designs that need a comparator; nesting_id (or indication_id); target_concept_ids
    and comparator_concept_ids, separated by semicolons; names such as target_name and outcome_name;
    and ground_truth, which is 1 for a believed effect of unknown size. A pair's stratum is its
    outcome, or its target if `type` is 'Outcome control', unless the column `stratum` names
    another.

    --export-cohorts writes cohort.csv, which is person-level data, and controls.csv, with
    question_id, `stratum`, `target`, `outcome`, true_rr and the ids of their cohorts. --json gives
    `report` and `methods`.

    Example: ohdsi-lite benchmark benchmark.toml --reference set.csv --cdm cdm/ --out results/
    """
    from ohdsi_lite.methods_benchmark import cohort_export
    from ohdsi_lite.methods_benchmark.view import method_scores, score_blocks
    from ohdsi_lite.store.tables import records

    with showing_progress() as progress:
        results = ohdsi_lite.run_benchmark(
            study,
            out=out,
            cdm=cdm,
            reference=reference,
            analyses=analysis or [],
            site=site,
            threads=threads,
            memory_limit=memory_limit,
            cluster=cluster,
            progress=progress,
        )
    scores = method_scores(results.table)
    document = {"report": str(results.report), "methods": scores}
    if watched := look_blocks(out):
        document["surveillance"] = records(results.look_scores)
    if export_cohorts:
        exported = cohort_export.export_cohorts(out)
        document |= {"cohorts": str(exported.folder.resolve()), "export_like": exported.analysis}
    if as_json:
        say_json(document)
        return
    show([*score_blocks(scores), *watched])
    if export_cohorts:
        say(f"Cohorts, which are person-level data: {document['cohorts']}")
        say(f"Their positive controls hold in the time at risk of {exported.analysis}.")
    say(f"Report: {results.report}")
