"""Covariates that say whether, or how often, a person was in another cohort."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.sparse import csc_array

from ohdsi_lite.cdm.covariates.history import window_words
from ohdsi_lite.cdm.covariates.matrix import Covariates, block
from ohdsi_lite.cdm.covariates.settings import CohortCovariate
from ohdsi_lite.core import Integers


@dataclass(frozen=True, eq=False)
class CovariateCohort:
    id: int
    label: str
    # Of each entry.
    person_id: Integers
    start_day: Integers
    end_day: Integers


def from_cohort(
    entries: pd.DataFrame, settings: CohortCovariate, cohort: CovariateCohort
) -> Covariates:
    """`entries` has person_id and index_day. A cohort's entries with one start count once."""
    spans = {
        "person_id": cohort.person_id,
        "start_day": cohort.start_day,
        "end_day": cohort.end_day,
    }
    pairs = entries.assign(row=np.arange(len(entries))).merge(pd.DataFrame(spans), on="person_id")
    reaches = (pairs.start_day <= pairs.index_day - settings.gap_days) & (
        pairs.end_day >= pairs.index_day - settings.days
    )
    rows = pairs[reaches].drop_duplicates(["row", "start_day"]).row
    counts = np.bincount(rows, minlength=len(entries)).astype(np.int32)[:, np.newaxis]
    what = "Entries" if settings.count else "In the cohort"
    name = f"{what} {window_words(settings.days, settings.gap_days)}: {cohort.label}"
    matrix = csc_array(counts if settings.count else counts > 0)
    numbers = np.array([cohort.id])
    return block(matrix, settings.analysis, numbers, [name], is_binary=not settings.count)
