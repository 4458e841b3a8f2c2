"""Running, resuming and unblinding a study."""

import json
import math
import shutil
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

from ohdsi_lite.calibration.error_model import SCORE_TABLES
from ohdsi_lite.cdm.cohorts.build import build_cohorts, fingerprint
from ohdsi_lite.cdm.source import Cdm
from ohdsi_lite.designs.inputs import StudyData
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.progress import Progress, watching
from ohdsi_lite.io.table import Source
from ohdsi_lite.methods_benchmark.scoring import benchmark_tables, own_method_tables
from ohdsi_lite.plain.checks import examine_tables
from ohdsi_lite.plain.tables import PlainTables
from ohdsi_lite.prediction.on_cdm.scoring import prediction_tables
from ohdsi_lite.results.store import write_results
from ohdsi_lite.run import blinding
from ohdsi_lite.run.blinding import FirstShown, Opening
from ohdsi_lite.run.checking import CdmChecks, examine, examine_records, run_notices, site_for
from ohdsi_lite.run.cluster import connected
from ohdsi_lite.run.copies import require_enough
from ohdsi_lite.run.deaths import without_telling_deaths
from ohdsi_lite.run.describing import cohort_tables, study_tables, with_cohort_steps, with_names
from ohdsi_lite.run.extraction import Extractor
from ohdsi_lite.run.incidence import permitted_incidence
from ohdsi_lite.run.kin import kin_of
from ohdsi_lite.run.looks import Surveillance
from ohdsi_lite.run.memory import Watched, require_room, room_to_fetch
from ohdsi_lite.run.on_tables import GivenTables, TableExtractor, no_cdm
from ohdsi_lite.run.remote import runner_for
from ohdsi_lite.run.report import last_report, write_report
from ohdsi_lite.run.runner import HELD_BACK
from ohdsi_lite.run.samples import sample_notices, samples_of
from ohdsi_lite.run.sites import Site, locate, usable_cluster, usable_memory, usable_threads
from ohdsi_lite.run.study_results import StudyResults
from ohdsi_lite.run.workspace import make_folder, notices_if_unchanged, record_outputs, workspace
from ohdsi_lite.store import private
from ohdsi_lite.store.cache import StepCache, code_digest
from ohdsi_lite.store.folder import OutputFolder
from ohdsi_lite.store.private import PrivateStore, RunRecord, Unblinding
from ohdsi_lite.store.tables import TableBuilder, Tables
from ohdsi_lite.study.plan import Plan
from ohdsi_lite.study.reading import Draft, GivenStudy, keep_analyses, parse_study, read_study

NEVER_BLINDED = "The study file sets blind = false."
# Of each store, the tables that unblinding does not change, unless an effect adds rows to one.
_PRIVATE_SETTLED = frozenset(private.STUDY_TABLES) - {"pool_count", "pool_profile"}
_RESULTS_SETTLED = HELD_BACK.difference(private.STUDY_TABLES).union(SCORE_TABLES)


class _LazyCdm:
    """Opens the CDM when a step first reads it, which `unblind` may never do."""

    def __init__(self, open_source: Callable[[], Cdm]) -> None:
        self._open = open_source
        self._opened: Cdm | None = None

    def __call__(self) -> Cdm:
        self._opened = self._opened or self._open()
        return self._opened

    def release(self) -> None:
        if self._opened:
            self._opened.release()

    def confirm(self, *, files: bool = False) -> None:
        if self._opened:
            self._opened.confirm()
            if files:
                self._opened.confirm_files()


def run_study(
    study: GivenStudy,
    *,
    out: str | PathLike[str],
    cdm: str | PathLike[str] | None = None,
    people: Source | None = None,
    events: Source | None = None,
    codes: Source | None = None,
    site: str | PathLike[str] | None = None,
    threads: int | None = None,
    memory_limit: str | None = None,
    cluster: str | None = None,
    progress: Progress | None = None,
) -> StudyResults:
    """Run a study on a CDM or tables, or resume it. Effects stay blinded until `unblind`.

    Args:
        study: A study file, a package, a Strategus specification, or a dict with their content.
        out: The folder for the results, the report and the private store.
        cdm: A DuckDB file, a folder or zip of CSV or Parquet files, or a database URL.
        people: In place of a CDM, a file or a pandas or Polars DataFrame with person_id, exposure,
            start and end. Its other columns are covariates.
        events: With `people`: person_id, outcome and date.
        codes: With `people`, more covariates: person_id, code and perhaps value.
        site: A site file, which may name the CDM in place of `cdm`.
        threads: How many to use. No result depends on it.
        memory_limit: Such as "8GB". A study that would need more is refused early.
        cluster: The address of a Dask scheduler of your site, whose workers then fit the models.
        progress: Is told of each stage. By default only a notebook shows them.

    Returns:
        The results, which read `out` when asked.

    Example:
        >>> results = run_study("study.toml", cdm="cdm", out="results")
    """
    draft, given = read_study(study), GivenTables(people, events, codes)
    if given.are_for(draft):
        return _run_on_tables(
            draft, given, out, cdm, site, threads, memory_limit, cluster, progress
        )
    return _run(draft, out, cdm, site, threads, memory_limit, cluster, progress)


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
    cluster: str | None = None,
    progress: Progress | None = None,
) -> StudyResults:
    """Score the file's analyses, or only those named, on its reference set or on `reference`.

    Args:
        study: A study file, a package, or a dict with a study file's content.
        out: The folder for the results, the report and the private store.
        cdm: A DuckDB file, a folder or zip of CSV or Parquet files, or a database URL.
        site: A site file, which may name the CDM in place of `cdm`.
        threads: How many to use. No result depends on it.
        memory_limit: Such as "8GB". A study that would need more is refused early.
        cluster: The address of a Dask scheduler of your site, whose workers then fit the models.
        progress: Is told of each stage. By default only a notebook shows them.
        reference: A reference set of controls, in place of the study's own.
        analyses: The names of the analyses or designs to score. By default, all.

    Returns:
        The results, whose report gives a verdict on each method.

    Example:
        >>> results = run_benchmark("benchmark.toml", cdm="cdm", out="scores")
    """

    def choose(raw: dict[str, Any]) -> dict[str, Any]:
        table = raw.setdefault("benchmark", {})
        if reference is not None and isinstance(table, dict):
            table["reference_set"] = str(Path(reference).resolve())
        # A method of one's own is scored on the positive controls of this analysis.
        like = table.get("export_like") if isinstance(table, dict) else None
        needed = [like] if isinstance(like, str) else []
        return keep_analyses(raw, [*analyses, *needed]) if analyses else raw

    return _run(read_study(study, choose), out, cdm, site, threads, memory_limit, cluster, progress)


def _run(
    draft: Draft,
    out: str | PathLike[str],
    cdm: str | PathLike[str] | None,
    site_file: str | PathLike[str] | None,
    threads: int | None,
    memory_limit: str | None,
    cluster: str | None,
    watcher: Progress | None,
) -> StudyResults:
    with watching(watcher) as progress, ExitStack() as held:
        folder, site = OutputFolder(Path(out)), site_for(draft, cdm, site_file, threads, progress)
        site = site.overridden(memory_limit, cluster)
        draft.finish()
        make_folder(folder, site)
        store, opened = held.enter_context(workspace(folder))
        with progress.stage("Reading the CDM"):
            source = opened.enter_context(site.open(folder.scratch))
            source.keep_vocabulary(folder.vocabulary, code_digest())
            require_enough(source, draft)
            content = fingerprint(source, draft.definitions())
            source.confirm()
            source.kept.save()
        run = _record(draft, site, content)
        _pipeline(folder, store, opened, draft, run, _LazyCdm(lambda: source), site, progress)
        _drop_other_tables(folder, store)
    return StudyResults(folder.path)


def _run_on_tables(
    draft: Draft,
    given: GivenTables,
    out: str | PathLike[str],
    cdm: str | PathLike[str] | None,
    site_file: str | PathLike[str] | None,
    threads: int | None,
    memory_limit: str | None,
    cluster: str | None,
    watcher: Progress | None,
) -> StudyResults:
    study, folder = given.study_of(draft, cdm), OutputFolder(Path(out))
    site = locate(None, site_file, threads, plain=True)
    site = site.overridden(memory_limit, cluster)
    with watching(watcher) as progress:
        with progress.stage("Reading the tables"):
            tables = given.read(study)
        make_folder(folder, site)
        with workspace(folder) as (store, opened):
            tables.keep_in(folder.plain_tables)
            opened.callback(_drop_other_tables, folder, store)
            run = _record(draft, site, tables.fingerprint)
            _pipeline(
                folder, store, opened, draft, run, _LazyCdm(no_cdm), site, progress, plain=tables
            )
    return StudyResults(folder.path)


def _drop_other_tables(folder: OutputFolder, store: PrivateStore) -> None:
    """Only those of the latest run can be unblinded."""
    run = store.latest_run()
    for kept in folder.plain_tables.glob("*"):
        if not (run and run.fingerprint.startswith(kept.name)):
            shutil.rmtree(kept, ignore_errors=True)


def _record(draft: Draft, site: Site, content: str) -> RunRecord:
    study = draft.finish()
    where = site.name, site.source, site.connection()
    return RunRecord(
        study.to_json(), study.protocol_hash, *where, content, draft.packaged, site.min_cell_count
    )


def unblind(
    out: str | PathLike[str],
    *,
    reason: str,
    override: bool = False,
    threads: int | None = None,
    memory_limit: str | None = None,
    cluster: str | None = None,
    progress: Progress | None = None,
) -> StudyResults:
    """Open the questions that fail no diagnostic, or with `override` all, and record why.

    Args:
        out: What `run_study` gave, or its folder.
        reason: Why the study is unblinded. Every later report lists it.
        override: Whether to open the questions that fail their diagnostics too.
        threads: How many to use. No result depends on it.
        memory_limit: Such as "8GB". A study that would need more is refused early.
        cluster: The address of a Dask scheduler of your site, whose workers then fit the models.
        progress: Is told of each stage. By default only a notebook shows them.

    Returns:
        The results, with the effects that were opened.

    Example:
        >>> unblind("results", reason="Diagnostics reviewed").answers
    """
    folder, workers = OutputFolder(Path(out)), usable_threads(threads)
    limit, cluster = usable_memory(memory_limit), usable_cluster(cluster)
    if not reason.strip():
        raise InputError("--reason is empty. Say why the study is unblinded; the report lists it.")
    if not folder.private.is_file():
        raise InputError(f"{out} holds no study. Name the folder that `ohdsi-lite run` wrote.")
    with watching(progress) as shown, workspace(folder) as (store, opened):
        run = store.latest_run()
        # An unblinding that was cut short may be taken up again.
        if run is None or not (run.finished or any(u.applies_to(run) for u in store.unblindings())):
            raise InputError(f"The last run in {out} did not finish. Run the study again first.")

        site = Site.from_connection(run.site, run.source, workers, run.reach)
        site = replace(site, memory_limit=limit or site.memory_limit, cluster=cluster)

        def same_cdm() -> Cdm:
            """Needed only where an upgrade has emptied the cache."""
            cdm = opened.enter_context(site.open(folder.scratch))
            cdm.keep_vocabulary(folder.vocabulary, code_digest())
            if fingerprint(cdm, draft.definitions()) != run.fingerprint:
                raise InputError(f"{run.source} has changed since the run. Run the study again.")
            return cdm

        record = Unblinding(
            private.now(), reason.strip(), override, run.protocol_hash, run.fingerprint
        )
        draft = parse_study(json.loads(run.study), folder.path)
        draft.packaged = run.packaged
        kept = None if run.source else PlainTables.kept_in(folder.plain_tables, run.fingerprint)
        _pipeline(folder, store, opened, draft, run, _LazyCdm(same_cdm), site, shown, record, kept)
    return StudyResults(folder.path)


def _pipeline(
    folder: OutputFolder,
    store: PrivateStore,
    held: ExitStack,
    draft: Draft,
    run: RunRecord,
    cdm: _LazyCdm,
    site: Site,
    progress: Progress,
    unblinding: Unblinding | None = None,
    plain: PlainTables | None = None,
) -> None:
    """A study from its checks to its report. Steps that are in the cache are not done again."""
    study, steps = draft.finish(), StepCache(store.connection, run.fingerprint, cdm.confirm)
    said = None
    if store.latest_run() == replace(run, finished=True):
        said = notices_if_unchanged(folder, store, steps)
    if said is not None and not unblinding:
        for message in said:
            progress.warn(message)
        return
    progress = Watched(progress, site.memory_limit)
    cluster = held.enter_context(connected(site.cluster, progress))

    # Check.
    with progress.stage(f"Checking the study against the {'tables' if plain else 'CDM'}"):
        if plain:
            look = partial(examine_tables, plain, study, packaged=run.packaged)
            checked = CdmChecks(study, steps.step("checks", (run.study, run.packaged), look))
        else:
            asked = draft.check_inputs()
            found = steps.step("checks", asked, lambda: examine(cdm(), asked))
            found |= steps.step("checks", "records", lambda: examine_records(cdm()))
            checked = CdmChecks(study, found)
    plan = checked.plan()
    if unblinding:  # first, since an unfinished run without it could not be unblinded
        store.record_unblinding(unblinding)
    store.record_run(replace(run, finished=False))
    opening = _opening(store, run, blind=study.blind)
    shown = FirstShown(folder.path, store, run)

    # Extract the cohorts. What one task alone needs is extracted when its turn comes.
    with progress.stage("Building cohorts"):
        samplings = sorted(set(plan.samplings().values()))
        people = plan.people_named() if samplings else plan.people_needed()
        cohorts = (
            plain.cohorts(plan.definitions)
            if plain
            else steps.step(
                "cohorts",
                (plan.definitions, people, plan.whole, samplings and (samplings, study.seed)),
                lambda: build_cohorts(
                    cdm(),
                    plan.definitions,
                    of_people_in=people,
                    whole=plan.whole,
                    samplings=samplings,
                    seed=study.seed,
                    admit=room_to_fetch(site.memory_limit, plan),
                ),
            )
        )
        cdm.release()
    # No design reads max_ease, or the lists of controls, so they are in no task's cache key.
    limits = study.diagnostics.model_copy(update={"max_ease": math.inf})
    settings = {"limits": limits, "controls": study.controls.for_synthesis(), "seed": study.seed}
    data = StudyData.of(cohorts, plan.definitions, **settings)
    samples = samples_of(plan, cohorts)
    extractor = Extractor(data, cdm, steps, progress, kin_of(plan.tasks), samples)
    if plain:
        ids = checked.tables["left_out"].name.tolist()
        extractor = TableExtractor(
            data, cdm, steps, progress, samples=samples, tables=plain, left_out=ids
        )
    if not unblinding:  # the estimate reads the CDM, which may be gone by now
        require_room(site.memory_limit, plan, extractor, site.threads)
    watch = Surveillance(plan, extractor, store)

    # Diagnose and estimate the controls, calibrate, rule, and estimate the permitted effects.
    with runner_for(extractor, site.threads, cluster) as runner:
        evaluated = runner.diagnose(plan.tasks, plan.analyses)
        evaluated |= _own_methods(plan, evaluated)
        sets = blinding.calibrate(evaluated, study, runner)
        rulings = blinding.rule_on(sets, evaluated, plan.tasks, data)
        permitted = blinding.permit(rulings, opening, shown.keys)
        effects = blinding.estimate(runner, plan.tasks, permitted)
    revealed = blinding.control_keys(evaluated) | permitted.shown
    opened_tables = {name for each in effects.values() for name in each}
    tables = blinding.assemble(evaluated, sets, rulings, effects)
    del sets
    if study.benchmark and study.analyses:
        tables.pop("absolute_effect", None)  # they serve questions of interest, and it has none
        with progress.stage("Scoring the methods"):
            tables |= benchmark_tables(study.benchmark, plan, data, tables["estimate"])
    elif study.analyses:
        tables = blinding.answered(with_names(tables, plan), study)
    tables = without_telling_deaths(tables, plan.tasks, data, permitted.shown)
    tables = with_cohort_steps(tables, plan, cohorts)
    opened = opening is not Opening.NONE
    tables |= permitted_incidence(plan, data, tables, progress, unblinded=opened)
    predicted, remarks = prediction_tables(
        study.predictions, plan.prediction_cohorts, data, extractor.latest_values, steps, progress
    )
    tables |= watch.take(rulings, permitted.shown, opening, site.threads)

    # Write, and report.
    recomputed, moved = shown.compare(tables)
    tables |= predicted | recomputed
    notices = moved + run_notices(checked, plan, tables) + remarks + watch.notices
    notices += sample_notices(plan, samples)
    notices += draft.translated.notices if draft.translated else []
    for message in notices:
        progress.warn(message)
    cdm.confirm(files=True)
    with progress.stage("Writing the results"):
        looked_at = watch.keep()
        personal = {name: tables.pop(name) for name in private.STUDY_TABLES if name in tables}
        if said is None:
            kept = frozenset[str]()
            later = runner.held_back(plan, HELD_BACK & _PRIVATE_SETTLED)
            store.replace_study_tables(chain([cohort_tables(plan, cohorts), personal], later))
        else:  # the stores are as this code left them
            kept = _RESULTS_SETTLED - opened_tables
            store.replace_study_tables([personal], _PRIVATE_SETTLED)
        results = TableBuilder()
        records = store.unblindings()
        results.add(study_tables(checked, plan, cohorts["size"], run, records, revealed))
        results.add({"notice": [{"message": message} for message in notices]})
        tables.pop("notice", None)
        earlier_page = last_report(folder.path)
        write_results(
            folder.results,
            tables | results.build(),
            site=run.site,
            protocol_hash=run.protocol_hash,
            revealed=revealed | looked_at,
            more=runner.held_back(plan, HELD_BACK - _PRIVATE_SETTLED - kept),
            kept=kept,
        )
        del tables, results
    with progress.stage("Writing the report"):
        write_report(folder.path, earlier_page)
    store.record_run(replace(run, finished=True))
    record_outputs(folder, store, steps, notices)


def _own_methods(plan: Plan, evaluated: dict[str, Tables]) -> dict[str, Tables]:
    """A benchmark's estimates from files, on the positive controls that one analysis made."""
    if not (benchmark := plan.study.benchmark) or not evaluated:
        return {}
    like = benchmark.export_like or next(iter(plan.study.analyses))
    exported = set(evaluated[like]["estimate"].question_id)
    methods = benchmark.own_methods.items()
    return {name: own_method_tables(plan, name, given, exported) for name, given in methods}


def _opening(store: PrivateStore, run: RunRecord, *, blind: bool) -> Opening:
    in_force = [record for record in store.unblindings() if record.applies_to(run)]
    if not blind and not in_force:
        record = Unblinding(private.now(), NEVER_BLINDED, True, run.protocol_hash, run.fingerprint)
        store.record_unblinding(record)
        in_force.append(record)
    if any(record.override for record in in_force):
        return Opening.ALL
    return Opening.PASSING if in_force else Opening.NONE
