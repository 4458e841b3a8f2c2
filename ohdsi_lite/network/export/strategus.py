"""A site's masked results as a Strategus results folder."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa

from ohdsi_lite.errors import InputError
from ohdsi_lite.incidence.rates import IDS, STRATA
from ohdsi_lite.io.zips import Members
from ohdsi_lite.network.export import hades
from ohdsi_lite.network.export.descriptive import DESCRIPTIVE_TABLES
from ohdsi_lite.network.export.evidence import EVIDENCE_TABLES, WHEN
from ohdsi_lite.network.export.hades import Numbered, shaped
from ohdsi_lite.network.export.masking import ARMS
from ohdsi_lite.network.export.policy import EXPORT_POLICY
from ohdsi_lite.network.hades.model import (
    COMPARING,
    FOLLOW_UP,
    SUBFOLDERS,
    SURVIVAL,
    columns_of,
    types_of,
)
from ohdsi_lite.network.typed_csv import as_results, to_csv
from ohdsi_lite.results.schema import UNCOUNTED
from ohdsi_lite.store.tables import TableBuilder, Tables

# The model requires three dates. One is from a record, and the others would help name the database.
WITHHELD_DATE = "1900-01-01"
_ROLES = ("target", "outcome", "excluded")
_LONGEST_NAME = 255  # in the tables of incidence
DISCLOSES = hades.DISCLOSES | {
    "ci_incidence_summary": DESCRIPTIVE_TABLES["incidence"].discloses,
    "cm_shared_covariate_balance": EVIDENCE_TABLES["covariate_balance"].discloses
    + " Also the lines of Table 1.",
    "cm_covariate": "The names of those covariates.",
    "cm_preference_score_dist": EVIDENCE_TABLES["preference_score"].discloses,
    "cm_follow_up_dist": EVIDENCE_TABLES["follow_up"].discloses,
    "cm_kaplan_meier_dist": EVIDENCE_TABLES["kaplan_meier"].discloses,
    "database_meta_data": "The site's name, and the versions of the CDM and the vocabulary.",
    "cg_cohort_count": EXPORT_POLICY["cohort"].discloses,
    "cg_cohort_count_neg_ctrl": EXPORT_POLICY["cohort"].discloses,
}


def strategus_tables(tables: Tables, minimum: int) -> tuple[Tables, int]:
    """Every table of each module that has results, and the version of CohortMethod they follow."""
    site = Numbered(as_results(tables), minimum)
    written = site.comparison_tables() | site.series_tables()
    written |= (_evidence(site) if "cm_result" in written else {}) | _incidence(site)
    if not written:
        raise InputError(
            "--format strategus needs a cohort_method or sccs analysis, or incidence. Leave out "
            "--format."
        )
    written |= _cohorts(site, minimum) | {"database_meta_data": _database(site)}
    for name in written.keys() & {"cm_result", "sccs_result"}:  # HADES leaves an open end empty
        ends = written[name].filter(like="ci_95_ub").astype(float)
        written[name] = written[name].assign(**ends.where(np.isfinite(ends)))
    version, folders = site.specification.version, {SUBFOLDERS[name] for name in written}
    return {
        name: shaped(name, written.get(name, pd.DataFrame()), version)
        for name, folder in SUBFOLDERS.items()
        if folder in folders and (version == 6 or name != "cm_target_comparator")
    }, version


def strategus_members(written: Tables, version: int) -> Members:
    """Each subfolder also describes its tables, and HADES's loader goes by that."""
    members = {
        f"{SUBFOLDERS[name]}/{name}.csv": to_csv(rows, types_of(name, version))
        for name, rows in written.items()
    }
    words = {True: "Yes", False: "No"}
    described = pd.DataFrame(
        {
            "table_name": name,
            "column_name": column.name,
            "data_type": column.kind,
            "is_required": words[column.required],
            "primary_key": words[column.key],
        }
        for name in written
        for column in columns_of(name, version)
    )
    for folder, rows in described.groupby(described.table_name.map(SUBFOLDERS)):
        text = dict.fromkeys(rows, pa.string())
        members[f"{folder}/resultsDataModelSpecification.csv"] = to_csv(rows, text)
    return members


def _database(site: Numbered) -> pd.DataFrame:
    names = ("cdm_source_name", "cdm_source_abbreviation", "cdm_holder", "database_id")
    dates = ("source_release_date", "cdm_release_date", "max_obs_period_end_date")
    row = dict.fromkeys(names, site.study.site) | dict.fromkeys(dates, WITHHELD_DATE)
    vocabulary = site.study.vocabulary_version
    row["vocabulary_version"] = vocabulary if pd.notna(vocabulary) else "unknown"
    return pd.DataFrame([row | {"cdm_version": site.study.cdm_version}])


def _cohorts(site: Numbered, minimum: int) -> Tables:
    built, named = site.tables["cohort"], site.protocol["cohorts"]
    built = built.assign(
        cohort_id=built.cohort.map(site.cohort_ids),
        cohort_name=[named.get(name, {}).get("label", name) for name in built.cohort],
        cohort_entries=built.entries,
        cohort_subjects=built.persons,
        generation_status="COMPLETE",
        database_id=site.study.site,
    ).drop_duplicates("cohort_id")
    if site.specification:
        defined = site.specification.cohort_tables()
    else:
        # The viewer names outcomes from this table alone, so controls are in it too.
        own = built.assign(cohort_definition_id=built.cohort_id, is_subset=0)
        own["json"] = [json.dumps(named[name]) if name in named else None for name in own.cohort]
        defined = {"cg_cohort_definition": own.assign(subset_parent=own.cohort_id)}
    controls = defined.get("cg_cohort_definition_neg_ctrl", pd.DataFrame()).get("cohort_id", [])
    # A bundle leaves a cohort's size empty if it is under twice the minimum.
    counted = built.fillna(dict.fromkeys(["cohort_entries", "cohort_subjects"], -2 * minimum))
    counted = counted[~counted.description.str.endswith(UNCOUNTED, na=False)]
    is_control = counted.cohort_id.isin(controls)
    return defined | {
        "cg_cohort_generation": built,
        "cg_cohort_count": counted[~is_control],
        "cg_cohort_count_neg_ctrl": counted[is_control],
    }


def _evidence(site: Numbered) -> Tables:
    tables, rows = site.tables, site.comparisons
    ids = site.ids(COMPARING, rows).assign(exposure_id=rows.exposure_id)
    of_interest = ids[rows.verdict.notna()]
    shared = ids.drop(columns=["question_id", "outcome_id"]).drop_duplicates()
    means = {f"{arm}_{when}": f"{arm}_mean_{when}" for arm in ARMS for when in WHEN}
    lines = tables["table_one"].rename(columns=means | {"analysis_id": "covariate_analysis_id"})
    # The viewer shows what follows a name's last colon.
    lines["covariate_name"] = (lines.heading + ": ").fillna("") + lines.characteristic
    both = TableBuilder()
    for part in (tables["covariate_balance"], lines):
        both.add({"balance": part.drop(columns="question_id").merge(shared)})
    written = {}
    if (balance := both.build().get("balance")) is not None:
        balance = balance.drop_duplicates([*COMPARING.key[:2], "covariate_id"])
        covariates = balance.drop_duplicates(["analysis_id", "covariate_id"])
        kinds = covariates.drop_duplicates(["analysis_id", "covariate_analysis_id"])
        written = {
            "cm_shared_covariate_balance": balance.assign(
                **{f"std_diff_{when}": balance[f"sdm_{when}"] for when in WHEN},
                std_diff_var_after=balance.get("se_after", pd.Series(dtype=float)) ** 2,
            ),
            "cm_covariate": covariates,
            "cm_covariate_analysis": kinds.assign(
                covariate_analysis_name=kinds.covariate_name.str.partition(": ")[0]
            ),
        }
    scores = tables["preference_score"].drop(columns="question_id").merge(shared)
    days = _side_by_side(tables["follow_up"], FOLLOW_UP, ["analysis", "exposure_id"])
    curves = _side_by_side(tables["kaplan_meier"], SURVIVAL, ["analysis", "question_id", "day"])
    start = curves.drop_duplicates(["analysis", "question_id"])
    start = start.assign(day=0, **dict.fromkeys(start.filter(like="survival"), 1.0))
    return written | {
        "cm_preference_score_dist": scores.assign(
            preference_score=scores.preference, **scores.filter(like="density").fillna(0)
        ),
        "cm_follow_up_dist": days.merge(of_interest),
        "cm_kaplan_meier_dist": pd.concat([start, curves])
        .merge(of_interest)
        .rename(columns={"day": "time_day"}),
    }


def _side_by_side(rows: pd.DataFrame, columns: dict[str, str], keys: list[str]) -> pd.DataFrame:
    target, comparator = (
        rows.loc[rows.arm == arm, [*keys, *columns]].rename(
            columns={ours: f"{arm}_{theirs}" for ours, theirs in columns.items()}
        )
        for arm in ARMS
    )
    return target.merge(comparator, "outer", keys)


def _incidence(site: Numbered) -> Tables:
    defined, rates, name = (
        site.tables["incidence_definition"],
        site.tables["incidence"],
        site.study.site,
    )
    if defined.empty:
        return {}
    # Where the study file gives a cohort no id, the run's own need not be the folder's.
    ids = {
        role: defined[column].map(site.cohort_ids).fillna(0).astype("Int64")
        for role, column in zip(_ROLES, ("target", "outcome", "excluded_cohort"), strict=True)
    }
    targets = dict(zip(defined.target_cohort_definition_id, ids["target"], strict=True))
    rates = rates.assign(target_cohort_definition_id=rates.target_cohort_definition_id.map(targets))
    defined = defined.assign(
        **{f"{role}_cohort_definition_id": ids[role] for role in _ROLES},
        target_cohort_id=ids["target"],
        outcome_cohort_id=ids["outcome"],
        **{c: defined[c].str[:_LONGEST_NAME] for c in defined.filter(regex="_name$")},
    )
    parts = ("target_def", "outcome_def", "tar_def", "subgroup_def", "target_outcome_ref")
    return {f"ci_{part}": shaped(f"ci_{part}", defined).drop_duplicates() for part in parts} | {
        "ci_age_group_def": site.tables["incidence_age_group"],
        "ci_incidence_summary": rates.drop_duplicates(IDS + STRATA).assign(
            database_id=name, source_name=name
        ),
    }
