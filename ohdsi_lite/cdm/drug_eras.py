"""Everybody's drugs over time, for designs that adjust for other exposures."""

from collections.abc import Sequence

import pandas as pd

from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.cdm.covariates.extract import defining_concepts
from ohdsi_lite.cdm.source import Cdm
from ohdsi_lite.cdm.vocabulary import Families


def drug_eras(cdm: Cdm) -> pd.DataFrame:
    """Sorted rows of person_id, the ingredient's concept_id, start_day and end_day."""
    return cdm.fetch("sccs/drug_eras", without_eras=cdm.ingredients_without_eras()).to_pandas()


def drugs_left_out(cdm: Cdm, target: CohortDefinition, exclude: Sequence[int]) -> list[int]:
    """The target's own ingredients, and the concepts under `exclude`."""
    return sorted(defining_concepts(cdm, target) | Families(cdm, exclude).of(exclude))
