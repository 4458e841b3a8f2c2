"""A site's masked results as a Strategus results folder."""

import json

import pandas as pd
import pyarrow as pa

from ohdsi_lite.errors import InputError
from ohdsi_lite.io.zips import Members
from ohdsi_lite.network.export import hades
from ohdsi_lite.network.export.hades import Numbered, shaped
from ohdsi_lite.network.export.policy import ALLOWED
from ohdsi_lite.network.hades.model import (
    SUBFOLDERS,
    columns_of,
    types_of,
)
from ohdsi_lite.network.typed_csv import to_csv
from ohdsi_lite.results.schema import UNCOUNTED
from ohdsi_lite.store.tables import Tables

# The model requires three dates. One is from a record, and the others would help name the database.
WITHHELD_DATE = "1900-01-01"
DISCLOSES = hades.DISCLOSES | {
    "database_meta_data": "The site's name, and the versions of the CDM and the vocabulary.",
    "cg_cohort_count": ALLOWED["cohort"].discloses,
    "cg_cohort_count_neg_ctrl": ALLOWED["cohort"].discloses,
}


def strategus_tables(tables: Tables, minimum: int) -> tuple[Tables, int]:
    """Every table of each module that has results, and the version of CohortMethod they follow."""
    site = Numbered(tables, minimum)
    written = site.comparison_tables() | site.series_tables()
    if not written:
        raise InputError(
            "--format strategus needs a cohort_method or sccs analysis, or incidence. Leave out "
            "--format."
        )
    written |= _cohorts(site, minimum) | {"database_meta_data": _database(site)}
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
