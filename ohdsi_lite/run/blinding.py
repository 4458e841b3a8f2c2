"""From controls to effects: calibrate, rule on each question, and open those that are permitted."""

import json
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ohdsi_lite.calibration.absolute import with_absolute_effects
from ohdsi_lite.calibration.control_sets import ControlSet
from ohdsi_lite.calibration.interaction import interactions
from ohdsi_lite.core import EstimateKey, Status, Verdict
from ohdsi_lite.designs import STAND_INS
from ohdsi_lite.designs.inputs import StudyData
from ohdsi_lite.errors import InputError
from ohdsi_lite.report.formats import RatioInterval, counted, p_value
from ohdsi_lite.results.derived import of_interest
from ohdsi_lite.results.multiplicity import with_q_values
from ohdsi_lite.results.store import open_results
from ohdsi_lite.results.verdict import Ruling, rule_of, within
from ohdsi_lite.run.runner import Runner, rows_of
from ohdsi_lite.store.columns import SHOWN
from ohdsi_lite.store.private import PrivateStore, RunRecord, pool_count
from ohdsi_lite.store.tables import ArrowTables, Record, TableBuilder, Tables
from ohdsi_lite.study.model import Study
from ohdsi_lite.study.plan import Task

_KEYS = ["analysis", "question_id"]


class Opening(Enum):
    NONE = auto()
    PASSING = auto()
    ALL = auto()


@dataclass(frozen=True)
class CalibratedSet:
    """The controls of one analysis and control set, with the rows that they calibrate."""

    analysis: str
    name: str
    controls: ControlSet
    asked: pd.DataFrame  # the questions of interest, still blinded
    believed: pd.DataFrame  # a reference set's real positive controls
    ease: pd.DataFrame  # the diagnostic of systematic error, for each of `asked`


@dataclass(frozen=True)
class Permitted:
    shown: set[EstimateKey]
    # Estimated for a bundle, and kept in the private store.
    pooled: set[EstimateKey]


class _ByExposure:
    """Spares each comparison a pass over the rows of all the others."""

    def __init__(self, table: pd.DataFrame) -> None:
        self._table, self._rows = table, table.groupby("exposure_id").indices

    def beside(self, estimates: pd.DataFrame) -> pd.DataFrame:
        found = [self._rows[each] for each in estimates.exposure_id.unique() if each in self._rows]
        return self._table.iloc[np.sort(np.concatenate(found)) if found else []]


def calibrate(evaluated: Mapping[str, Tables], study: Study, runner: Runner) -> list[CalibratedSet]:
    remember = partial(runner.pure_step, "calibrations")

    def calibrated(analysis: str, parts: Mapping[str, _ByExposure], group: Any) -> CalibratedSet:
        name, rows = group
        own = {table: part.beside(rows) for table, part in parts.items()}
        more = own.get("likelihood_profile"), own.get("positive_control")
        controls = ControlSet(rows, own["diagnostic"], study.calibration, remember, *more)
        asked, believed = rows[of_interest(rows)], rows[rows.believed_effect]
        ease = asked[[*_KEYS, "exposure_id"]]
        if len(asked):
            limit = study.limits_of(analysis).max_ease
            ease = ease.assign(**controls.diagnostic(limit).as_record())
        return CalibratedSet(analysis, name, controls, asked, believed, ease)

    sets: list[CalibratedSet] = []
    with runner.source.progress.stage("Calibrating", len(evaluated)) as advance:
        for analysis, tables in evaluated.items():
            names = ("diagnostic", "likelihood_profile", "positive_control")
            parts = {name: _ByExposure(tables[name]) for name in names if name in tables}
            groups = list(tables["estimate"].groupby("control_set", sort=False))
            sets += runner.each_task(partial(calibrated, analysis, parts), groups)
            advance(1)
    return sets


def rule_on(
    sets: Sequence[CalibratedSet],
    evaluated: Mapping[str, Tables],
    tasks: Sequence[Task],
    data: StudyData,
) -> dict[EstimateKey, Ruling]:
    """The verdict on each question of interest, from its diagnostics and its controls."""
    # A question with an empty cohort has no effect to hide, and says which cohort it is.
    empty = {
        EstimateKey(task.analysis, question.id): (
            f"None of the study's people is in the cohort {cohort.label}."
        )
        for task in tasks
        for question in task.of_interest
        for cohort in (question.outcome, task.exposure.nesting, *task.exposure.arms[::-1])
        if cohort and not data.count(cohort)
    }
    rulings = {}
    diagnostics = {name: _ByExposure(tables["diagnostic"]) for name, tables in evaluated.items()}
    for each in (each for each in sets if len(each.asked)):
        own = diagnostics[each.analysis].beside(each.asked)
        checks: dict[str, list[tuple[int, str, str]]] = defaultdict(list)  # by question or exposure
        every = pd.concat([own[["exposure_id", "question_id", "name", "status"]], each.ease])
        owners = every.question_id.fillna(every.exposure_id)
        for place, (owner, name, status) in enumerate(
            zip(owners, every["name"], every.status, strict=True)
        ):
            checks[owner].append((place, name, status))
        rows = each.asked[["exposure_id", "status", "reason"]].itertuples()
        for key, row in zip(EstimateKey.of_rows(each.asked), rows, strict=True):
            bearing = sorted(checks[row.exposure_id] + checks[key.question_id])
            rulings[key] = rule_of([(name, status) for _, name, status in bearing])
            if key in empty or row.status != Status.BLINDED:
                rulings[key] = replace(
                    rulings[key], reason=empty.get(key, row.reason), estimable=False
                )
    return {
        key: within(rulings[key.for_everyone], each) if key.subgroup else each
        for key, each in rulings.items()
    }


def permit(
    rulings: Mapping[EstimateKey, Ruling], opening: Opening, seen: Collection[EstimateKey]
) -> Permitted:
    """Which effects may be computed. One that has been `seen` stays open."""
    permitted = Permitted(set(), set())
    for key, ruling in rulings.items():
        verdict = ruling.verdict if opening is Opening.PASSING else None
        if not ruling.estimable:
            continue
        if opening is Opening.ALL or verdict is Verdict.OPEN or key in seen:
            permitted.shown.add(key)
        elif verdict is Verdict.POOL_ONLY:
            permitted.pooled.add(key)
    return permitted


def estimate(runner: Runner, tasks: Sequence[Task], permitted: Permitted) -> dict[str, Tables]:
    """By analysis, the tables of the permitted effects."""
    found: dict[str, TableBuilder] = defaultdict(TableBuilder)
    each = partial(runner.estimate, permitted=permitted.shown | permitted.pooled)
    with runner.source.progress.stage("Estimating any unblinded effects", len(tasks)) as advance:
        for task, tables in zip(tasks, runner.each_task(each, tasks), strict=True):
            keys = [EstimateKey(task.analysis, question.id) for question in task.of_interest]
            if unseen := [key.question_id for key in keys if key in permitted.pooled]:
                found[task.analysis].add(_for_pooling(tables, unseen))
                shown = [key.question_id for key in keys if key in permitted.shown]
                tables = {name: rows_of(rows, shown) for name, rows in tables.items()}
            found[task.analysis].add(tables)
            advance(1)
    return {analysis: tables.build() for analysis, tables in found.items()}


def _for_pooling(effects: ArrowTables, ids: Sequence[str]) -> ArrowTables:
    """Both are tables of the private store."""
    counts = rows_of(effects["estimate"], ids)
    names = [name for name in counts.column_names if name in pool_count.columns]
    tables = {"pool_count": counts.select(names)}
    if "likelihood_profile" in effects:
        tables["pool_profile"] = rows_of(effects["likelihood_profile"], ids)
    return tables


def control_keys(evaluated: Mapping[str, Tables]) -> set[EstimateKey]:
    """The estimates that are never blinded."""
    estimates = (tables["estimate"] for tables in evaluated.values())
    return {key for rows in estimates for key in EstimateKey.of_rows(rows[~of_interest(rows)])}


def assemble(
    evaluated: dict[str, Tables],
    sets: Sequence[CalibratedSet],
    rulings: Mapping[EstimateKey, Ruling],
    effects: dict[str, Tables],
) -> Tables:
    """All analyses in one set of tables. To spare memory, `evaluated` and `effects` are used up."""
    tables = TableBuilder()
    for analysis in list(evaluated):
        blinded, opened = evaluated.pop(analysis), effects.pop(analysis, {})
        shown = _by_key(opened.pop("estimate")) if "estimate" in opened else {}
        del blinded["estimate"]
        tables.add(blinded)
        for each in (each for each in sets if each.analysis == analysis):
            tables.add(each.controls.tables(), analysis=analysis, control_set=each.name)
            rows = [_ruled(row, rulings[k], shown.get(k)) for k, row in _by_key(each.asked).items()]
            if rows:
                asked = pd.DataFrame(rows)
                if (asked.status == Status.ESTIMATED).any():
                    asked = each.controls.calibrated(asked)
                tables.add({"diagnostic": each.ease, "estimate": asked})
            tables.add({"estimate": each.controls.calibrated(each.believed)})
            tables.add({"estimate": each.controls.controls})
        tables.add(opened)
    return tables.build()


def _by_key(rows: pd.DataFrame) -> dict[EstimateKey, Record]:
    return dict(zip(EstimateKey.of_rows(rows), rows.to_dict("records"), strict=True))


def _ruled(blinded: Record, ruling: Ruling, opened: Record | None) -> Record:
    status = Status.BLINDED if ruling.estimable else Status.NOT_ESTIMABLE
    overridden = opened is not None and ruling.verdict is not Verdict.OPEN
    ruled = {"verdict": ruling.verdict.value, "overridden": overridden}
    return blinded | (opened or {"status": status.value, "reason": ruling.reason}) | ruled


def answered(tables: Tables, study: Study) -> Tables:
    """With q-values, interactions, absolute effects, and opened rows in place of stand-ins."""
    protocol = json.loads(study.to_json())
    latest = {"estimate": with_q_values(tables["estimate"], protocol["analyses"])}
    latest |= interactions(tables["estimate"], protocol)
    if "absolute_effect" in tables:
        arms, method = tables["absolute_effect"], study.calibration.method
        latest["absolute_effect"] = with_absolute_effects(arms, tables["estimate"], method)
    for name, key in STAND_INS.items():
        if name in tables:
            rows, keys = tables[name], [*_KEYS, "exposure_id", key]
            place = rows.groupby(keys, sort=False, dropna=False).ngroup()
            kept = place.drop_duplicates(keep="last").sort_values().index
            latest[name] = rows.loc[kept].reset_index(drop=True)
    return tables | latest


class FirstShown:
    """The figures of each question as it was unblinded, under one run's protocol and data.

    With them, a later version neither hides an answer nor quietly moves it.
    """

    def __init__(self, folder: Path, store: PrivateStore, run: RunRecord) -> None:
        self._store, self._run = store, run
        # Results that the store has no record of, as an earlier version left them.
        with suppress(InputError), open_results(folder) as results:
            study = results["study"].iloc[0]
            self._record(study.protocol_hash, study.fingerprint, results["estimate"])
        self._rows = store.first_shown(run.protocol_hash, run.fingerprint)
        self.keys = set(EstimateKey.of_rows(self._rows))

    def compare(self, tables: Tables) -> tuple[Tables, list[str]]:
        """The `recomputed` table for new results, and a notice if it has rows."""
        if "estimate" not in tables:
            return {}, []
        estimates = tables["estimate"].reindex(columns=[*_KEYS, "exposure_id", "verdict", *SHOWN])
        self._record(self._run.protocol_hash, self._run.fingerprint, estimates)
        now = {(row.analysis, row.question_id): row for row in estimates.itertuples()}
        changed = [
            row._asdict() | {"exposure_id": new.exposure_id}
            for row in self._rows[[*_KEYS, *SHOWN]].itertuples(index=False)
            if (new := now.get((row.analysis, row.question_id))) and _printed(new) != _printed(row)
        ]
        if not changed:
            return {}, []
        notice = (
            f"This version recomputed the study, and {counted(len(changed), 'estimate')} changed "
            "from what was first unblinded. The earlier figures stand beside each answer."
        )
        return {"recomputed": pd.DataFrame(changed)}, [notice]

    def _record(self, protocol_hash: str, fingerprint: str, estimates: pd.DataFrame) -> None:
        known = set(EstimateKey.of_rows(self._store.first_shown(protocol_hash, fingerprint)))
        shown = estimates[estimates.verdict.notna() & estimates.ci_95_lb.notna()]
        new = shown.loc[[key not in known for key in EstimateKey.of_rows(shown)]]
        self._store.record_shown(
            new[[*_KEYS, *SHOWN]].assign(protocol_hash=protocol_hash, fingerprint=fingerprint)
        )


def _printed(row: object) -> list[str]:
    """A change in digits that nobody was shown is none."""
    both = RatioInterval.of(row), RatioInterval.of(row, "cal_")
    return [text for each in both for text in (each.text, p_value(each.p))]
