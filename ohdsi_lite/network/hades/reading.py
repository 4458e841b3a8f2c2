"""A results folder's estimates, diagnostics and profiles, as the tables of a bundle."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd

from ohdsi_lite.core import POWER, Z_95, Check, Status, Verdict
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.zips import damaged
from ohdsi_lite.network.export.masking import ARMS, reasons
from ohdsi_lite.network.hades import describing
from ohdsi_lite.network.hades.folder import ResultsFolder
from ohdsi_lite.network.hades.model import (
    CASE_SERIES,
    COMPARING,
    COMPARISON,
    EFFECTS,
    FLAGS,
    MODULES,
    STATUSES,
    Module,
)
from ohdsi_lite.network.hades.sameness import parsed
from ohdsi_lite.stats.meta.sites import LARGEST_LOG_RR
from ohdsi_lite.stats.metrics import wald_p
from ohdsi_lite.store.tables import TableBuilder, Tables

ControlKind = Literal["outcome", "exposure"]
OUR_KEY = ["analysis", "exposure_id", "question_id"]
_SHARED = ("shared_balance", "equipoise")
_NOUNS = dict.fromkeys((*ARMS, "nesting"), "cohort ") | {"outcome": "outcome "}
_SET = CASE_SERIES.key[1]


def cohort_names(folders: Sequence[ResultsFolder]) -> dict[int, str]:
    """One name for each id, whichever site gives it. A name that two ids have is told apart."""
    names: dict[int, str] = {}
    for folder in sorted(folders, key=lambda each: (each.by_us, each.database_id)):
        for table, key in (("", "cohort_definition_id"), ("_neg_ctrl", "cohort_id")):
            rows = folder.rows(f"cg_cohort_definition{table}").dropna(subset="cohort_name")
            names = dict(zip(rows[key].tolist(), rows.cohort_name, strict=True)) | names
    uses = Counter(names.values())
    return {key: f"{name} ({key})" if uses[name] > 1 else name for key, name in names.items()}


def site_name(folder: ResultsFolder) -> str:
    """Strategus's id of a database is a hash, which tells a reader nothing."""
    names = folder.rows("database_meta_data").cdm_source_abbreviation.dropna()
    name = " ".join(names.iloc[0].split())[:60] if len(names) else ""
    known = name and not folder.by_us and name != folder.database_id
    return f"{name} ({folder.database_id})" if known else folder.database_id


def bundle_tables(folder: ResultsFolder, names: Mapping[int, str]) -> Tables:
    """Without the site and the protocol's hash."""
    built = TableBuilder()
    settings: dict[str, Any] = {}
    blinded: set[tuple[int, int]] = set()
    for module in modules_of(folder):
        for table in ("analysis", "diagnostics_summary"):
            _require(folder, f"{module.prefix}_{table}")
        rows = question_rows(folder, module, names)
        analyses = rows[["analysis", "analysis_id"]].drop_duplicates()
        analyses = analyses.merge(folder.rows(f"{module.prefix}_analysis"), on="analysis_id")
        defined = {r.analysis: parsed(r.definition, r.analysis) for r in analyses.itertuples()}
        for row in analyses.itertuples():
            model = _outcome_model(defined[row.analysis])
            about = {"design": module.design, "id": int(row.analysis_id), "outcome_model": model}
            settings[row.analysis] = about
        built.add(
            {
                "analysis": analyses[["analysis", "description"]].assign(design=module.design),
                "estimate": estimate_rows(rows, module),
                "diagnostic": _diagnostics(rows, module, folder, defined),
                "likelihood_profile": _profiles(folder, rows, module),
            }
        )
        closed = rows[rows.verdict.notna() & (rows.verdict != Verdict.OPEN)]
        for arm in ARMS:
            blinded |= set(closed[[f"{arm}_id", "outcome_id"]].dropna().itertuples(index=False))
        if module is COMPARING:
            built.add(describing.comparison_tables(folder, rows))
    built.add(describing.incidence_tables(folder, names, blinded))
    for name in folder.unread:
        message = f"{site_name(folder)}: {name}.csv is too large to read, so it is not used."
        built.add({"notice": [{"message": message}]})
    about = folder.rows("database_meta_data").reindex([0])
    study = about[["cdm_version", "vocabulary_version"]].assign(
        title="A study run with HADES", protocol=json.dumps({"analyses": settings})
    )
    return built.build() | {"study": study}


def modules_of(folder: ResultsFolder) -> list[Module]:
    return [module for module in MODULES if len(folder.rows(f"{module.prefix}_result"))]


def _require(folder: ResultsFolder, table: str) -> pd.DataFrame:
    if table not in folder.tables:
        raise InputError(f"It has no {table}.csv. Give all the results that HADES wrote.")
    return folder.rows(table)


def question_rows(folder: ResultsFolder, module: Module, names: Mapping[int, str]) -> pd.DataFrame:
    """A row for each analysis and question. A result without flags counts as blinded."""
    results, checks = (
        folder.rows(f"{module.prefix}_{table}").drop(columns="database_id")
        for table in ("result", "diagnostics_summary")
    )
    every = results.merge(checks, "outer", module.key)
    rows = (_comparisons if module is COMPARING else _series)(folder, every)
    if len(rows) < len(every):
        raise damaged("it does not say what each result is of")
    named = {
        role: rows[f"{role}_id"].map(names).astype("string").fillna(noun + _text(rows, role))
        for role, noun in _NOUNS.items()
    }
    opened = rows[FLAGS[0]].fillna(0).to_numpy(int) == 1
    pooled = rows[FLAGS[1]].fillna(0).to_numpy(int) == 1
    verdict = np.select([opened, pooled], [Verdict.OPEN, Verdict.POOL_ONLY], Verdict.SEALED)
    # A database may hand back an empty true effect as 0.
    true_rr = rows.true_effect_size.mask(rows.true_effect_size == 0)
    controls = folder.rows("cg_cohort_definition_neg_ctrl").set_index("cohort_id")
    concepts = rows.outcome_id.map(controls.outcome_concept_id).astype("Int64")
    rows = rows.assign(
        **named,
        true_rr=true_rr,
        outcome_concept_id=concepts.fillna(rows.outcome_id).where(true_rr == 1),
        verdict=pd.Series(verdict, dtype=object).where(true_rr.isna(), None),
    )
    return rows.assign(control_set=control_sets(rows, _control_kind(rows)))


def _text(rows: pd.DataFrame, role: str) -> pd.Series:
    return rows[f"{role}_id"].astype("string")


def _comparisons(folder: ResultsFolder, rows: pd.DataFrame) -> pd.DataFrame:
    asked = _require(folder, "cm_target_comparator_outcome")
    rows = rows.merge(_require(folder, "cm_target_comparator"), on=COMPARISON)
    rows = rows.merge(asked, on=COMPARING.key[1:])
    rows = rows.rename(columns={"nesting_cohort_id": "nesting_id"})
    exposure_id = "e" + _text(rows, "target") + "-" + _text(rows, "comparator")
    exposure_id += ("-" + _text(rows, "nesting")).fillna("")
    return rows.assign(
        analysis=f"{COMPARING.noun} " + _text(rows, "analysis"),
        exposure_id=exposure_id,
        question_id="q" + _text(rows, "outcome") + exposure_id,
    )


def _series(folder: ResultsFolder, rows: pd.DataFrame) -> pd.DataFrame:
    """Older versions number the sets in turn, so a question goes by its cohorts alone."""
    exposures = _require(folder, "sccs_exposure")
    rows = rows.merge(_require(folder, "sccs_exposures_outcome_set"), on=_SET)
    eras = exposures.groupby(_SET).era_id
    terms = folder.rows("sccs_covariate")[[*CASE_SERIES.key, "era_id"]]
    era = rows.merge(terms, "left", CASE_SERIES.key).era_id.replace(0, pd.NA)
    # A set without cases has no covariates, and a term of several exposures names none of them.
    rows = rows.assign(era_id=era.fillna(rows[_SET].map(eras.first()).astype("Int64")))
    rows = rows.merge(exposures, on=[_SET, "era_id"])
    rows = rows.rename(columns={"era_id": "target_id", "nesting_cohort_id": "nesting_id"})
    exposure_id = "s" + _text(rows, "target") + ("-" + _text(rows, "nesting")).fillna("")
    together = eras.agg(lambda ids: "+".join(map(str, sorted(ids)))).astype("string")
    several = rows.groupby("analysis_id").covariate_id.transform("nunique") > 1
    term = (", term " + _text(rows, "covariate")).where(several, "")
    rows = rows.assign(
        analysis=f"{CASE_SERIES.noun} " + _text(rows, "analysis") + term,
        exposure_id=exposure_id,
        question_id="q" + _text(rows, "outcome") + exposure_id + "~" + rows[_SET].map(together),
        comparator_id=pd.array([None] * len(rows), "Int64"),
        target_subjects=rows.covariate_subjects,
        comparator_subjects=rows.outcome_subjects,
    )
    for ours, inside, whole in (
        ("outcomes", rows.covariate_outcomes, rows.outcome_events),
        ("days", rows.covariate_days, rows.observed_days),
    ):
        rest = (whole - inside).where(((inside >= 0) & (whole >= inside)).fillna(False))
        rows[f"target_{ours}"], rows[f"comparator_{ours}"] = inside, rest
    return rows


def _control_kind(rows: pd.DataFrame) -> ControlKind:
    """HADES's tables do not say. Outcomes are the controls, unless no question has any such."""
    asked, controls = rows[rows.true_rr.isna()], rows[rows.true_rr.notna()]
    by_outcome, by_exposure = (asked[c].isin(controls[c]).any() for c in ("exposure_id", "outcome"))
    return "exposure" if by_exposure and not by_outcome else "outcome"


def control_sets(rows: pd.DataFrame, kind: ControlKind) -> pd.Series:
    """The name of what each estimate shares with the controls that calibrate it."""
    target, comparator, nesting, outcome = (
        rows[role].astype("string") for role in (*ARMS, "nesting", "outcome")
    )
    if kind == "exposure":
        return ("other exposures and " + outcome).astype(object)
    exposure = target + (" against " + comparator).fillna("") + (" in " + nesting).fillna("")
    return exposure.astype(object)


def is_sound(rows: pd.DataFrame, module: Module) -> pd.Series:
    """Whether an estimate fails no diagnostic of its own, and so may serve as a control."""
    own = [each for name, each in module.checks.items() if name not in (POWER, "ease")]
    columns = [f"{stem}_diagnostic" for each in own for stem in each.stems]
    return ~rows[columns].eq(STATUSES[Check.FAIL]).any(axis=1)


def estimate_rows(rows: pd.DataFrame, module: Module) -> pd.DataFrame:
    control = rows.true_rr.notna()
    blinded = ~control & (rows.verdict != Verdict.OPEN)
    usable = (rows.log_rr.abs() <= LARGEST_LOG_RR) & np.isfinite(rows.se_log_rr)
    estimates = rows.rename(columns=EFFECTS).assign(
        status=np.select(
            [blinded, usable], [Status.BLINDED, Status.ESTIMATED], Status.NOT_ESTIMABLE
        ),
        believed_effect=False,
        overridden=False,
        used_for_calibration=(usable & is_sound(rows, module)).astype("boolean").where(control),
    )
    with np.errstate(all="ignore"):
        for name, sign in (("rr", 0), ("ci_95_lb", -1), ("ci_95_ub", 1)):
            estimates[name] = rows[name].fillna(np.exp(rows.log_rr + sign * Z_95 * rows.se_log_rr))
        wald = wald_p(rows.log_rr.to_numpy(), rows.se_log_rr.to_numpy())
    estimates["p"] = rows.p.where(rows.p.notna(), wald)
    # Where the fit has no finite peak, HADES leaves the number at which it stopped.
    estimates.loc[blinded | ~usable, list(EFFECTS.values())] = np.nan
    for arm in ARMS:
        days = rows[f"{arm}_days"]
        estimates[days.name] = days.mask(blinded | (days < 0).fillna(False))
        estimates.loc[blinded, f"{arm}_outcomes"] = pd.NA
    return estimates.assign(reason=reasons(estimates))


def _diagnostics(
    rows: pd.DataFrame, module: Module, folder: ResultsFolder, defined: Mapping[str, Any]
) -> pd.DataFrame:
    ours = {theirs: status for status, theirs in STATUSES.items()}
    given = folder.tables[f"{module.prefix}_diagnostics_summary"]
    rows = rows.sort_values(FLAGS[1], ascending=False, kind="stable")
    built = TableBuilder()
    for name, columns in module.checks.items():
        # An older version has no such check, or has it under another name.
        if not (found := [c for s in columns.stems if (c := f"{s}_diagnostic") in given]):
            continue
        status = rows[found[0]].map(ours).fillna(Check.NOT_EVALUATED.value)
        optional = [analysis for analysis, each in defined.items() if _is_optional(name, each)]
        asked = (status != Check.NOT_EVALUATED) | ~rows.analysis.isin(optional)
        if folder.by_us and name not in (POWER, "generalizability"):
            # We never flag a result for pooling if one of these was not evaluated.
            flagged = (status == Check.NOT_EVALUATED) & rows[FLAGS[1]].fillna(0).eq(1)
            status = status.mask(flagged, Check.INCONCLUSIVE.value)
        value = rows[columns.value] if columns.value else np.nan
        part = rows[OUR_KEY].assign(name=name, value=value, status=status)
        part = part[asked & (rows.true_rr.isna() | (name != "ease"))]
        if name in _SHARED:
            part = part.drop_duplicates(OUR_KEY[:2]).drop(columns="question_id")
        built.add({"checks": part})
    return built.build().get("checks", pd.DataFrame())


def _is_optional(check: str, analysis: Mapping[str, Any]) -> bool:
    """Whether the analysis is sound without it, as it would be at a site of ours."""
    own, shared = (analysis.get(f"compute{k}CovariateBalanceArgs") for k in ("", "Shared"))
    terms = analysis.get("createIntervalDataArgs")
    terms = terms if isinstance(terms, dict) else {}
    return {
        "generalizability": True,
        "rare_outcome": True,
        "balance": bool(shared and not own),
        "shared_balance": bool(own and not shared),
        "pre_exposure": '"preExposure": true' not in json.dumps(terms),
        "end_of_observation": not terms.get("endOfObservationEraLength")
        or terms.get("eventDependentObservation") is True,
    }.get(check, False)


def _profiles(folder: ResultsFolder, rows: pd.DataFrame, module: Module) -> pd.DataFrame:
    points, key = folder.rows(f"{module.prefix}_likelihood_profile"), module.key
    allowed = rows.loc[rows.verdict != Verdict.SEALED, key + OUR_KEY]
    points = points[np.isfinite(points.log_likelihood)].merge(allowed, on=key)
    peak = points.groupby(key).log_likelihood.transform("max")
    points = points.assign(log_likelihood=points.log_likelihood - peak, slope=points.gradient)
    return points.sort_values([*key, "log_rr"])


def _outcome_model(settings: Mapping[str, Any]) -> str | None:
    fit = settings.get("fitOutcomeModelArgs")
    model = fit.get("modelType") if isinstance(fit, dict) else settings.get("outcome_model")
    return model if isinstance(model, str) else None
