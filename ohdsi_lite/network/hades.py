"""The tables of CohortMethod 6's results model that are written and read, with their types."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa

from ohdsi_lite.core import POWER, Check, Status, Verdict
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.digest import short_digest
from ohdsi_lite.io.zips import MANIFEST, Members, damaged, verified_manifest
from ohdsi_lite.network.export.masking import reasons
from ohdsi_lite.network.export.policy import ALLOWED
from ohdsi_lite.network.typed_csv import Types, from_csv
from ohdsi_lite.store.tables import Tables

HADES_DESIGN = "cohort_method"
KEY = ["analysis_id", "target_comparator_id", "outcome_id"]
COUNTS = [
    f"{arm}_{measure}"
    for measure in ("subjects", "days", "outcomes")
    for arm in ("target", "comparator")
]
_EFFECTS = ("rr", "ci_95_lb", "ci_95_ub", "p", "log_rr", "se_log_rr")
# Our name for each of HADES's columns of an effect.
EFFECTS = {name: name for name in _EFFECTS} | {f"calibrated_{n}": f"cal_{n}" for n in _EFFECTS}
# The column of each diagnostic's value. Its status is in <name>_diagnostic.
DIAGNOSTICS = {
    "balance": "max_sdm",
    "shared_balance": "shared_max_sdm",
    "equipoise": "equipoise",
    "generalizability": "generalizability_max_sdm",
    POWER: "mdrr",
    "ease": "ease",
}
STATUSES = {
    Check.PASS.value: "PASS",
    Check.FAIL.value: "FAIL",
    Check.INCONCLUSIVE.value: "NOT EVALUATED",  # HADES has no other word that is not a pass
    Check.NOT_EVALUATED.value: "NOT EVALUATED",
}


def _types(whole: list[str], real: str = "", text: str = "") -> Types:
    kinds = ((whole, pa.int64()), (real.split(), pa.float64()), (text.split(), pa.string()))
    return {name: kind for names, kind in kinds for name in names}


TABLES = {
    "cm_analysis": _types(["analysis_id"], text="description definition"),
    "cm_target_comparator": _types(
        ["target_comparator_id", "target_id", "comparator_id", "nesting_cohort_id"]
    ),
    "cm_target_comparator_outcome": _types(
        ["target_comparator_id", "outcome_id", "outcome_of_interest"], "true_effect_size"
    ),
    "cm_result": _types(
        KEY + COUNTS,
        " ".join(EFFECTS) + " one_sided_p calibrated_one_sided_p llr",
        "target_estimator database_id",
    ),
    "cm_diagnostics_summary": _types(
        [*KEY, "unblind", "unblind_for_evidence_synthesis"],
        " ".join(DIAGNOSTICS.values())
        + " sdm_family_wise_min_p shared_sdm_family_wise_min_p attrition_fraction",
        " ".join(f"{name}_diagnostic" for name in (*DIAGNOSTICS, "attrition")) + " database_id",
    ),
    "cm_likelihood_profile": _types(KEY, "log_rr log_likelihood gradient", "database_id"),
    "cm_attrition": _types(
        [*KEY, "exposure_id", "sequence_number", "subjects"], text="description database_id"
    ),
}

_ASKED = "What was asked, by number. Nothing about patients."
DISCLOSES = dict.fromkeys(TABLES, _ASKED) | {
    name: ALLOWED[ours].discloses
    for name, ours in (
        ("cm_result", "estimate"),
        ("cm_diagnostics_summary", "diagnostic"),
        ("cm_likelihood_profile", "likelihood_profile"),
        ("cm_attrition", "attrition"),
    )
}


FORMAT = "CohortMethod results"
FORMAT_VERSION = 1

_FLAGS = ["unblind", "unblind_for_evidence_synthesis"]
_CHECKS = [f"{name}_diagnostic" for name in DIAGNOSTICS]
_SHARED = ("shared_balance", "equipoise")
_OUR_KEY = ["analysis", "exposure_id", "question_id"]
# Of each table that is read: the columns that tell its rows apart, and the others needed.
_READ = {
    "cm_analysis": (KEY[:1], ["description", "definition"]),
    "cm_target_comparator": (KEY[1:2], ["target_id", "comparator_id", "nesting_cohort_id"]),
    "cm_target_comparator_outcome": (KEY[1:], ["true_effect_size"]),
    "cm_result": (KEY, [*COUNTS, *EFFECTS, "database_id"]),
    "cm_diagnostics_summary": (KEY, [*_FLAGS, *_CHECKS, *DIAGNOSTICS.values(), "database_id"]),
    "cm_likelihood_profile": ([*KEY, "log_rr"], ["log_likelihood", "gradient", "database_id"]),
}


def is_needed(member: str) -> bool:
    """HADES's tables of covariates can be huge, and are not read."""
    return not member.startswith("cm_") or member.removesuffix(".csv") in TABLES


def is_export(members: Members) -> bool:
    return "cm_result.csv" in members


def read_tables(members: Members) -> Tables:
    if MANIFEST in members:  # ours have one; HADES's own do not
        verified_manifest(members, FORMAT, FORMAT_VERSION)
    given = {name: _table(members, name) for name in _READ}
    sites = {site for frame in given.values() for site in frame.get("database_id", [])}
    if len(sites) != 1:
        raise InputError(f"It holds results of {len(sites)} databases. Give an export for each.")
    rows = _questions(given)
    estimates, analyses = _estimates(rows), given["cm_analysis"].sort_values("analysis_id")
    names = "analysis " + analyses.analysis_id.astype(str)
    protocol = {
        "analyses": {
            name: {"design": HADES_DESIGN, "outcome_model": _outcome_model(definition)}
            for name, definition in zip(names, analyses.definition, strict=True)
        }
    }
    tables = {
        "study": pd.DataFrame(
            [{"title": "A study run with HADES", "protocol": json.dumps(protocol)}]
        ),
        "analysis": analyses[["description"]].assign(analysis=names, design=HADES_DESIGN),
        "estimate": estimates,
        "diagnostic": _diagnostics(rows, by_us=MANIFEST in members),
        "likelihood_profile": _profiles(given["cm_likelihood_profile"], rows),
    }
    # Controls are left out: a site lacks the positive ones that it could not make.
    asked = sorted(set(estimates.question_id[estimates.true_rr.isna()]))
    protocol_hash = "hades-" + short_digest(list(names), list(analyses.definition), asked)
    labels = {"site": sites.pop(), "protocol_hash": protocol_hash}
    return {name: frame.assign(**labels) for name, frame in tables.items()}


def _table(members: Members, name: str) -> pd.DataFrame:
    file, (key, others) = f"{name}.csv", _READ[name]
    if file not in members:
        raise InputError(f"It has no {file}. Export the results with CohortMethod 6.")
    # R writes a round number such as 100000 as 1e+05, which is no integer to Arrow.
    whole = [column for column in key + others if TABLES[name][column] == pa.int64()]
    types = {column: TABLES[name][column] for column in key + others}
    frame = from_csv(file, members[file], types | dict.fromkeys(whole, pa.float64()))
    if missing := [column for column in types if column not in frame]:
        raise InputError(f"{file} has no column {missing[0]}. Export it with CohortMethod 6.")
    if frame[key].isna().any(axis=None) or frame.duplicated(key).any():
        raise damaged(f"{file} has a row twice, or a row without its ids")
    numbers = frame[whole].fillna(0)
    if not ((numbers.abs() < 2**53) & (numbers == numbers.round())).all(axis=None):
        raise damaged(f"{file} has an id or count that is not a whole number")
    return frame.astype(dict.fromkeys(whole, "Int64"))


def _questions(given: Tables) -> pd.DataFrame:
    """A row for each analysis and question. A result without flags counts as blinded."""
    results, checks = (
        given[name].drop(columns="database_id") for name in ("cm_result", "cm_diagnostics_summary")
    )
    every = results.merge(checks, "outer", KEY)
    rows = every.merge(given["cm_target_comparator"], on=KEY[1])
    rows = rows.merge(given["cm_target_comparator_outcome"], on=KEY[1:])
    if len(rows) < len(every) or rows.empty:
        raise damaged("it does not say what each result is of")
    target, comparator, nesting, outcome = (
        rows[f"{role}_id"].astype("string")
        for role in ("target", "comparator", "nesting_cohort", "outcome")
    )
    exposure_id = "e" + target + "-" + comparator + ("-" + nesting).fillna("")
    among = (" in cohort " + nesting).fillna("")
    opened, pooled = (rows[flag].fillna(0).to_numpy(int) == 1 for flag in _FLAGS)
    verdict = np.select([opened, pooled], [Verdict.OPEN, Verdict.POOL_ONLY], Verdict.SEALED)
    return rows.assign(
        analysis="analysis " + rows.analysis_id.astype(str),
        exposure_id=exposure_id,
        question_id="q" + outcome + exposure_id,
        control_set="cohort " + target + " against cohort " + comparator + among,
        target="cohort " + target,
        comparator="cohort " + comparator,
        nesting="cohort " + nesting,
        outcome="outcome " + outcome,
        true_rr=rows.true_effect_size,
        verdict=pd.Series(verdict, dtype=object).where(rows.true_effect_size.isna(), None),
    )


def _estimates(rows: pd.DataFrame) -> pd.DataFrame:
    control = rows.true_rr.notna()
    blinded = ~control & (rows.verdict != Verdict.OPEN)
    usable = np.isfinite(rows.log_rr) & np.isfinite(rows.se_log_rr)
    unfit = [f"{name}_diagnostic" for name in (*_SHARED, "balance", "generalizability")]
    sound = ~rows[unfit].eq(STATUSES[Check.FAIL]).any(axis=1)
    estimates = rows.rename(columns=EFFECTS).assign(
        status=np.select(
            [blinded, usable], [Status.BLINDED, Status.ESTIMATED], Status.NOT_ESTIMABLE
        ),
        believed_effect=False,
        overridden=False,
        used_for_calibration=(usable & sound).astype("boolean").where(control),
        outcome_concept_id=rows.outcome_id.where(rows.true_rr == 1),
    )
    # Where the fit has no finite peak, HADES leaves the number at which it stopped.
    estimates.loc[blinded | ~usable, list(EFFECTS.values())] = np.nan
    estimates.loc[blinded, [name for name in COUNTS if "subjects" not in name]] = pd.NA
    return estimates.assign(reason=reasons(estimates))


def _diagnostics(rows: pd.DataFrame, *, by_us: bool) -> pd.DataFrame:
    ours = {theirs: status for status, theirs in STATUSES.items()}
    rows, parts = rows.sort_values(_FLAGS[1], ascending=False, kind="stable"), []
    for name, column in DIAGNOSTICS.items():
        status = rows[f"{name}_diagnostic"].fillna(STATUSES[Check.NOT_EVALUATED]).map(ours)
        if by_us and name not in (POWER, "generalizability"):
            # We never flag a result for pooling if one of these was not evaluated.
            flagged = (status == Check.NOT_EVALUATED) & rows[_FLAGS[1]].fillna(0).eq(1)
            status = status.mask(flagged, Check.INCONCLUSIVE.value)
        part = rows[_OUR_KEY].assign(name=name, value=rows[column], status=status)
        if name in _SHARED:
            part = part.drop_duplicates(_OUR_KEY[:2]).drop(columns="question_id")
        if name == "generalizability":  # as at a site, it is judged only if the study sets a limit
            part = part[part.status != Check.NOT_EVALUATED]
        parts.append(part[rows.true_rr.isna()] if name == "ease" else part)
    return pd.concat(parts, ignore_index=True)


def _profiles(points: pd.DataFrame, rows: pd.DataFrame) -> pd.DataFrame:
    allowed = rows.loc[rows.verdict != Verdict.SEALED, KEY + _OUR_KEY]
    points = points[np.isfinite(points.log_likelihood)].merge(allowed, on=KEY)
    peak = points.groupby(KEY).log_likelihood.transform("max")
    points = points.assign(log_likelihood=points.log_likelihood - peak, slope=points.gradient)
    return points.sort_values([*KEY, "log_rr"])


def _outcome_model(definition: str) -> str | None:
    try:
        settings = json.loads(definition)
        return str(settings.get("outcome_model") or settings["fitOutcomeModelArgs"]["modelType"])
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise damaged("cm_analysis.csv does not give an analysis's outcome model") from None
