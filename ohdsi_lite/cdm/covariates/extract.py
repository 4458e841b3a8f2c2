"""Extracts the covariates of a set of cohort entries."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition, CovariateSettings
from ohdsi_lite.cdm.cohorts.members import Members, named_entering
from ohdsi_lite.cdm.covariates.demographics import demographics, people
from ohdsi_lite.cdm.covariates.history import HISTORIES, history
from ohdsi_lite.cdm.covariates.matrix import Covariates, assemble
from ohdsi_lite.cdm.covariates.scores import scores
from ohdsi_lite.cdm.source import Cdm
from ohdsi_lite.cdm.vocabulary import Families, ingredients


def extract_covariates(
    cdm: Cdm,
    entries: pd.DataFrame,
    settings: CovariateSettings,
    exposures: Sequence[CohortDefinition],
) -> Covariates:
    """A row for each person_id and index_day, without the concepts that define `exposures`."""
    defining = set().union(*(defining_concepts(cdm, exposure) for exposure in exposures))
    excluded = defining | Families(cdm, settings.exclude).of(settings.exclude)
    count = len(entries)
    rows = pa.table(
        {
            "row_id": np.arange(count, dtype=np.int32),
            "person_id": pa.array(entries["person_id"], pa.int64()),
            "index_day": pa.array(entries["index_day"], pa.int32()),
        }
    )
    blocks: list[Covariates] = []
    with cdm.uploaded("covariate_entry", rows):
        persons = people(cdm)
        if "demographics" in settings.include:
            blocks += demographics(cdm, persons, count, excluded)
        if "scores" in settings.include:
            blocks += scores(cdm, persons, count, defining)
        for kind in HISTORIES:
            if kind.group in settings.include:
                blocks += history(cdm, kind, count, settings, excluded)
    return assemble(blocks, count, settings.exclude_ids)


def defining_concepts(cdm: Cdm, exposure: CohortDefinition) -> set[int]:
    """The concepts that would give the treatment away.

    Drug covariates are by ingredient, so a product's ingredients go too. The partners of a study
    ingredient in combination products stay: they are other drugs, and often confounders.
    """
    named = named_entering(exposure)
    members = Members(cdm, [exposure]).entering(exposure)
    made_of = ingredients(cdm, members)
    explained = made_of.concept_id[made_of.ingredient_concept_id.isin(members)]
    telling = made_of[made_of.concept_id.isin(named) | ~made_of.concept_id.isin(explained)]
    added = set(telling.ingredient_concept_id) - members
    return members | Families(cdm, added).of(added)
