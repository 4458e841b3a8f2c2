"""A site's masked results as the results tables of HADES's CohortMethod."""

import json
import struct
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtr

from ohdsi_lite.core import POWER, Check, Status, Verdict
from ohdsi_lite.errors import InputError
from ohdsi_lite.network.export.masking import ARMS
from ohdsi_lite.network.hades import DIAGNOSTICS, EFFECTS, HADES_DESIGN, KEY, STATUSES, TABLES
from ohdsi_lite.results.verdict import unsound
from ohdsi_lite.store.tables import Tables

_QUESTION = ["analysis", "question_id"]
_ROLES = {"target": "target_id", "comparator": "comparator_id", "nesting": "nesting_cohort_id"}
_ESTIMATORS = {"match": "att", "att": "att", "overlap": "ato"}
_WITHHELD_DAYS = -1


def hades_tables(tables: Tables, minimum: int) -> Tables:
    """Of the cohort-method analyses; the model has no place for the other designs."""
    study = tables["study"].iloc[0]
    protocol = json.loads(study.protocol)
    analyses = _analyses(tables["analysis"], protocol["analyses"])
    rows = _with_ids(tables, analyses, protocol["cohorts"]).assign(database_id=study.site)
    ids = rows[[*_QUESTION, *KEY, "target_id", "comparator_id", "database_id"]]
    written = {
        "cm_analysis": analyses,
        "cm_target_comparator": rows.drop_duplicates(KEY[1]),
        "cm_target_comparator_outcome": rows.drop_duplicates(KEY[1:]).assign(
            outcome_of_interest=lambda each: each.verdict.notna().astype(int),
            true_effect_size=lambda each: each.true_rr,
        ),
        "cm_result": _results(rows, fewer_than=max(study.persons, 0) + minimum),
        "cm_diagnostics_summary": _diagnostics(rows, tables),
        "cm_likelihood_profile": (
            tables["likelihood_profile"].merge(ids).rename(columns={"slope": "gradient"})
        ),
        "cm_attrition": _attrition(tables["attrition"].merge(ids)),
    }
    return {name: frame.reindex(columns=list(TABLES[name])) for name, frame in written.items()}


def comparison_id(target: int, comparator: int, nesting: int | None) -> int:
    """As CohortMethod derives it, so that sites with the same cohort ids agree on it."""
    return murmur32(f"{target} {comparator} {nesting or 'NA'}".encode()) - 2**31


def murmur32(data: bytes) -> int:
    """MurmurHash3, 32 bits, with seed 0."""
    mask, state, whole = 2**32 - 1, 0, len(data) // 4

    def rotated(value: int, bits: int) -> int:
        return (value << bits | value >> 32 - bits) & mask

    for number, (word,) in enumerate(struct.iter_unpack("<I", data.ljust(4 * whole + 4, b"\0"))):
        state ^= rotated(word * 0xCC9E2D51 & mask, 15) * 0x1B873593 & mask
        if number < whole:
            state = rotated(state, 13) * 5 + 0xE6546B64 & mask
    state ^= len(data)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state = (state ^ state >> shift) * factor & mask
    return state


def _analyses(described: pd.DataFrame, settings: dict[str, Any]) -> pd.DataFrame:
    rows = described.assign(analysis_id=np.arange(len(described)) + 1)
    rows = rows[rows.design == HADES_DESIGN]
    if rows.empty:
        raise InputError("--format hades needs a cohort_method analysis. Leave out --format.")
    adjustments = [settings[name]["adjustment"] for name in rows.analysis]
    return rows.assign(
        description=rows.analysis + ": " + rows.description,
        definition=[json.dumps(settings[name]) for name in rows.analysis],
        target_estimator=[
            _ESTIMATORS.get(each.get("estimand", each["method"]), "ate") for each in adjustments
        ],
    )


def _with_ids(tables: Tables, analyses: pd.DataFrame, named: dict[str, Any]) -> pd.DataFrame:
    """Ids follow the protocol, so that they are the same at every site."""
    rows = tables["estimate"].merge(analyses[["analysis", "analysis_id", "target_estimator"]])
    controls = tables["cohort"].dropna(subset="concept_id")
    ids = dict(zip(controls.cohort, controls.concept_id, strict=True)) | {
        name: cohort.get("id", place) for place, (name, cohort) in enumerate(named.items(), 1)
    }
    for role, column in _ROLES.items():
        rows[column] = rows[role].map(ids).astype("Int64")
    arms = rows[list(_ROLES.values())].fillna(0).itertuples(index=False)
    rows["target_comparator_id"] = [comparison_id(*each) for each in arms]
    own_id = rows.question_id.map(lambda question_id: int(question_id[1:], 16))
    real_id = rows.outcome_concept_id.fillna(rows.outcome.map(ids).astype("Int64"))
    rows["outcome_id"] = real_id.mask(rows.true_rr > 1, own_id)
    if (clashing := rows[rows.duplicated(KEY, keep=False)]).size:
        raise InputError(
            f"Two questions on {clashing.outcome.iloc[0]} would have the same ids in HADES's "
            "tables. Give their cohorts different ids, or leave out --format."
        )
    return rows


def _results(rows: pd.DataFrame, fewer_than: int) -> pd.DataFrame:
    """A count is required, and -n reads "fewer than n". The CDM's size bounds a withheld one."""
    results = rows.rename(columns={ours: theirs for theirs, ours in EFFECTS.items()})
    for arm in ARMS:
        people = rows[f"{arm}_subjects"]
        of_parents = people.set_axis(pd.MultiIndex.from_frame(rows[_QUESTION]))
        parents = pd.MultiIndex.from_frame(rows[["analysis", "parent_id"]])
        people = people.fillna(of_parents.reindex(parents).set_axis(rows.index))
        results[f"{arm}_subjects"] = people.fillna(-fewer_than)
        results[f"{arm}_outcomes"] = rows[f"{arm}_outcomes"].fillna(-fewer_than)
        results[f"{arm}_days"] = rows[f"{arm}_days"].fillna(_WITHHELD_DAYS)
    return results.assign(
        one_sided_p=ndtr(-rows.log_rr / rows.se_log_rr), calibrated_one_sided_p=rows.cal_p_upper
    )


def _diagnostics(rows: pd.DataFrame, tables: Tables) -> pd.DataFrame:
    summary, checks = rows.copy(), tables["diagnostic"]
    sound = pd.Series(True, rows.index)
    for name, column in DIAGNOSTICS.items():
        own = checks[checks.name == name]
        keys = ["analysis", "exposure_id"] if own.question_id.isna().all() else _QUESTION
        if name == "ease":  # it is judged for a question, and bears on that question's controls
            keys = ["analysis", "control_set"]
            own = own.merge(rows[[*_QUESTION, "control_set"]]).drop_duplicates(keys)
        found = rows[keys].merge(own, "left", keys)
        summary[column] = found.value
        summary[f"{name}_diagnostic"] = found.status.fillna(Check.NOT_EVALUATED.value).map(STATUSES)
        sound &= ~unsound(found) & (found.status.notna() | (name != "ease"))
    # HADES has no mark for an override, so such an estimate keeps the flags of its verdict.
    control, blinded = rows.true_rr.notna() & sound, rows.status == Status.BLINDED
    opened = (rows.verdict == Verdict.OPEN) & ~blinded
    profiled = rows.set_index(_QUESTION).index.isin(
        tables["likelihood_profile"].set_index(_QUESTION).index
    )
    powered = summary[f"{POWER}_diagnostic"] == STATUSES[Check.PASS]
    pooled = opened | ((rows.verdict == Verdict.POOL_ONLY) & profiled)
    return summary.assign(
        attrition_diagnostic=STATUSES[Check.NOT_EVALUATED],
        unblind=(opened | (control & powered)).astype(int),
        unblind_for_evidence_synthesis=(pooled | control).astype(int),
    )


def _attrition(steps: pd.DataFrame) -> pd.DataFrame:
    arms = [
        steps.assign(exposure_id=steps[f"{arm}_id"], subjects=steps[f"{arm}_subjects"])
        for arm in ARMS
    ]
    return pd.concat(arms).assign(sequence_number=lambda rows: rows.step).dropna(subset="subjects")
