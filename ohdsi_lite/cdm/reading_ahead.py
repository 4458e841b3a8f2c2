"""Reads at once the part of the vocabulary that a CDM and a study use.

A scan costs much the same for one concept as for all. No result depends on what is read here.
"""

from collections.abc import Collection

import numpy as np

from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.cdm.cohorts.members import Members, named_entering, read_sets_ahead
from ohdsi_lite.cdm.covariates.extract import scored_roots, unexplained
from ohdsi_lite.cdm.kept import distinct_ids
from ohdsi_lite.cdm.schema import ERA_SOURCES, RECORDS
from ohdsi_lite.cdm.source import Cdm


def read_ahead(cdm: Cdm, named: Collection[int], cohorts: Collection[CohortDefinition]) -> None:
    """`named` has all the concepts that the study mentions."""
    ids, tables = distinct_ids(named), [table for table in RECORDS if table in cdm.filled]
    recorded = {table: cdm.recorded(table).concept_id for table in tables}
    grouped = [recorded[t] for t in tables if t in {*ERA_SOURCES, *ERA_SOURCES.values()}]
    above = cdm.look_up("ancestors", np.concatenate([ids, *grouped])).ancestor_id
    attributes = cdm.fetch("checks/attributes")["concept_id"].to_numpy()
    cdm.look_up("concepts", np.concatenate([above, attributes, *recorded.values()]))
    cdm.look_up("descendants", [*named, *scored_roots()])
    read_sets_ahead(cdm, cohorts)
    members = Members(cdm, [])
    entering = [members.in_entry_sets(each.atlas) for each in cohorts if each.atlas]
    cdm.look_up("mapped_to", set(named).union(*entering))


def read_exposures_ahead(cdm: Cdm, exposures: Collection[CohortDefinition]) -> None:
    """Their ingredients are left out of the covariates."""
    members = Members(cdm, exposures)
    others = (unexplained(cdm, named_entering(each), members.entering(each)) for each in exposures)
    cdm.ingredients(set().union(*others))
