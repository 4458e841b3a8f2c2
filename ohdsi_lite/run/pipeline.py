"""Running, resuming and unblinding a study."""

import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any

from ohdsi_lite.cdm.cohorts.build import build_cohorts, fingerprint
from ohdsi_lite.cdm.source import Cdm
from ohdsi_lite.designs.inputs import StudyData
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.progress import Progress
from ohdsi_lite.prediction.on_cdm.scoring import prediction_tables
from ohdsi_lite.results.store import write_results
from ohdsi_lite.run.blinding import Answerer, Opening
from ohdsi_lite.run.checking import CdmChecks, examine, run_notices, site_for
from ohdsi_lite.run.describing import cohort_tables, study_tables, with_cohort_steps
from ohdsi_lite.run.memory import Watched, require_room
from ohdsi_lite.run.recomputing import FirstShown
from ohdsi_lite.run.report import last_report, write_report
from ohdsi_lite.run.sites import Site, usable_memory, usable_threads
from ohdsi_lite.run.tasks import Evaluator
from ohdsi_lite.run.workspace import make_folder, notices_if_unchanged, record_outputs, workspace
from ohdsi_lite.store import private
from ohdsi_lite.store.cache import StepCache
from ohdsi_lite.store.folder import OutputFolder
from ohdsi_lite.store.private import PrivateStore, RunRecord, Unblinding
from ohdsi_lite.store.tables import TableBuilder
from ohdsi_lite.study.reading import Draft, GivenStudy, draft_of, keep_analyses, parse_study

NEVER_BLINDED = "The study file sets blind = false."


def run_study(
    study: GivenStudy,
    *,
    out: str | PathLike[str],
    cdm: str | PathLike[str] | None = None,
    site: str | PathLike[str] | None = None,
    threads: int | None = None,
    memory_limit: str | None = None,
    progress: Progress | None = None,
) -> Path:
    """Run or resume the study file on a CDM, and give the path of its report."""
    return _run(draft_of(study), out, cdm, site, threads, memory_limit, progress or Progress())


def run_benchmark(
    study: GivenStudy,
    *,
    out: str | PathLike[str],
    cdm: str | PathLike[str] | None = None,
    reference: str | PathLike[str] | None = None,
    analyses: Sequence[str] = (),
    site: str | PathLike[str] | None = None,
    threads: int | None = None,
    memory_limit: str | None = None,
    progress: Progress | None = None,
) -> Path:
    """Score the file's analyses, or only those named, on its reference set or on `reference`."""

    def choose(raw: dict[str, Any]) -> dict[str, Any]:
        table = raw.setdefault("benchmark", {})
        if reference is not None and isinstance(table, dict):
            table["reference_set"] = str(Path(reference).resolve())
        # A method of one's own is scored on the positive controls of this analysis.
        like = table.get("export_like") if isinstance(table, dict) else None
        needed = [like] if isinstance(like, str) else []
        return keep_analyses(raw, [*analyses, *needed]) if analyses else raw

    return _run(
        draft_of(study, choose), out, cdm, site, threads, memory_limit, progress or Progress()
    )


def _run(
    draft: Draft,
    out: str | PathLike[str],
    cdm: str | PathLike[str] | None,
    site: str | PathLike[str] | None,
    threads: int | None,
    memory_limit: str | None,
    progress: Progress,
) -> Path:
    folder, place = OutputFolder(Path(out)), site_for(draft, cdm, site, threads, progress)
    place = replace(place, memory_limit=usable_memory(memory_limit) or place.memory_limit)
    protocol = draft.finish()
    make_folder(folder, place)
    with workspace(folder) as (store, opened):
        with progress.stage("Reading the CDM"):
            source = opened.enter_context(place.open(folder.scratch))
            content = fingerprint(source, draft.definitions())
            source.confirm()
        run = RunRecord(
            protocol.to_json(),
            protocol.protocol_hash,
            place.name,
            place.source,
            place.connection(),
            content,
            draft.packaged,
            place.min_cell_count,
        )
        _execute(folder, store, draft, run, lambda: source, place, progress)
    return folder.report


def unblind(
    out: str | PathLike[str],
    *,
    reason: str,
    override: bool = False,
    threads: int | None = None,
    memory_limit: str | None = None,
    progress: Progress | None = None,
) -> Path:
    """Open the questions that fail no diagnostic, or with `override` all, and record why."""
    folder, workers = OutputFolder(Path(out)), usable_threads(threads)
    limit = usable_memory(memory_limit)
    if not reason.strip():
        raise InputError("--reason is empty. Say why the study is unblinded; the report lists it.")
    if not folder.private.is_file():
        raise InputError(f"{out} holds no study. Name the folder that `ohdsi-lite run` wrote.")
    with workspace(folder) as (store, opened):
        run = store.latest_run()
        # An unblinding that was cut short may be taken up again.
        if run is None or not (run.finished or any(u.applies_to(run) for u in store.unblindings())):
            raise InputError(f"The last run in {out} did not finish. Run the study again first.")

        place = Site.from_connection(run.site, run.source, workers, run.reach)
        place = replace(place, memory_limit=limit or place.memory_limit)

        @cache
        def same_cdm() -> Cdm:
            """Needed only where an upgrade has emptied the cache."""
            cdm = opened.enter_context(place.open(folder.scratch))
            if fingerprint(cdm, draft.definitions()) != run.fingerprint:
                raise InputError(f"{run.source} has changed since the run. Run the study again.")
            return cdm

        record = Unblinding(
            private.now(), reason.strip(), override, run.protocol_hash, run.fingerprint
        )
        draft = parse_study(json.loads(run.study), folder.path)
        draft.packaged = run.packaged
        _execute(folder, store, draft, run, same_cdm, place, progress or Progress(), record)
    return folder.report


def _execute(
    folder: OutputFolder,
    store: PrivateStore,
    draft: Draft,
    run: RunRecord,
    open_source: Callable[[], Cdm],
    place: Site,
    progress: Progress,
    unblinding: Unblinding | None = None,
) -> None:
    read: list[Cdm] = []  # `unblind` may never need to open it.

    def cdm() -> Cdm:
        read[:] = [open_source()]
        return read[0]

    def confirm() -> None:
        for source in read:
            source.confirm()

    study, steps = draft.finish(), StepCache(store.connection, run.fingerprint, confirm)
    if not unblinding and store.latest_run() == replace(run, finished=True):
        said = notices_if_unchanged(folder, store, steps)
        if said is not None:
            for message in said:
                progress.warn(message)
            return
    progress = Watched(progress, place.memory_limit)
    with progress.stage("Checking the study against the CDM"):
        asked = draft.concepts()
        checked = CdmChecks(study, steps.step("checks", asked, lambda: examine(cdm(), asked)))
    plan = checked.plan()
    store.record_run(replace(run, finished=False))
    if unblinding:
        store.record_unblinding(unblinding)
    opening = _opening(store, run, blind=study.blind)
    shown = FirstShown(folder.path, store, run)

    with progress.stage("Building cohorts"):
        people = plan.people_needed()
        cohorts = steps.step(
            "cohorts",
            (plan.definitions, people),
            lambda: build_cohorts(cdm(), plan.definitions, of_people_in=people),
        )
    data = StudyData(
        cohorts,
        plan.definitions,
        cdm=cdm,
        cache=steps,
        limits=study.diagnostics,
        seed=study.seed,
        progress=progress,
    )
    if not unblinding:  # the estimate reads the CDM, which may be gone by now
        require_room(place.memory_limit, plan, data, place.threads)
    pool = ThreadPoolExecutor(place.threads)
    try:
        evaluator = Evaluator(data, study.controls, pool)
        answerer = Answerer(plan, data, evaluator, opening, shown.questions)
        tables = with_cohort_steps(answerer.answer(), plan, cohorts)
    finally:
        pool.shutdown(cancel_futures=True)

    predicted, remarks = prediction_tables(plan.study.predictions, plan.prediction_cohorts, data)
    recomputed, moved = shown.compare(tables)
    tables |= predicted | recomputed
    notices = moved + run_notices(checked, plan, tables) + remarks
    for message in notices:
        progress.warn(message)
    for source in read:
        source.confirm()
        source.confirm_files()
    with progress.stage("Writing the results"):
        personal = {name: tables.pop(name) for name in private.STUDY_TABLES if name in tables}
        store.replace_study_tables(cohort_tables(plan, cohorts["cohort"]) | personal)
        results = TableBuilder()
        results.add(study_tables(checked, plan, cohorts["size"], run, store.unblindings()))
        results.add(tables | {"notice": [{"message": message} for message in notices]})
        earlier_page = last_report(folder.path)
        write_results(
            folder.results,
            results.build(),
            site=run.site,
            protocol_hash=run.protocol_hash,
            revealed=answerer.revealed,
        )
    with progress.stage("Writing the report"):
        write_report(folder.path, earlier_page)
    store.record_run(replace(run, finished=True))
    record_outputs(folder, store, steps, notices)


def _opening(store: PrivateStore, run: RunRecord, *, blind: bool) -> Opening:
    in_force = [record for record in store.unblindings() if record.applies_to(run)]
    if not blind and not in_force:
        record = Unblinding(private.now(), NEVER_BLINDED, True, run.protocol_hash, run.fingerprint)
        store.record_unblinding(record)
        in_force.append(record)
    if any(record.override for record in in_force):
        return Opening.ALL
    return Opening.PASSING if in_force else Opening.NONE
