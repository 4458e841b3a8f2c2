"""How many of a study's people have a concept. The arms are pooled before anything is counted."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa

from ohdsi_lite.cdm.cohorts.build import build_cohorts
from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.cdm.schema import EVENTS
from ohdsi_lite.cdm.source import Cdm
from ohdsi_lite.cdm.vocabulary import about

EVENT_TABLES = tuple(EVENTS)
DRUG_TABLES = ("drug_exposure", "drug_era")


@contextmanager
def pooled_people(cdm: Cdm, arms: Sequence[CohortDefinition]) -> Iterator[int]:
    """Gives templates `study_person`: all who enter an arm while observed. Yields their number."""
    built = build_cohorts(cdm, dict(enumerate(arms)), of_people_in=range(len(arms)))
    entries = built["cohort"].merge(
        built["observation"], left_on="subject_id", right_on="person_id", suffixes=("", "_observed")
    )
    observed = entries.start_day.between(entries.start_day_observed, entries.end_day_observed)
    first = entries[observed].groupby("person_id").start_day.min()
    people = {
        "person_id": pa.array(first.index.to_numpy(), pa.int64()),
        "first_day": pa.array(first.to_numpy(), pa.int32()),
    }
    with cdm.uploaded("study_person", pa.table(people)):
        yield len(first)


def persons_with(
    cdm: Cdm,
    concept_ids: Collection[int],
    tables: Sequence[str],
    *,
    everyone: bool = False,
    days_before: int | None = None,
) -> Counter[int]:
    """Descendants count. Unless it is for `everyone`, call it within `pooled_people`."""
    counted = about(
        cdm,
        "controls/persons",
        concept_ids,
        tables=tables,
        everyone=everyone,
        days_before=days_before,
    )
    return Counter(dict(counted.to_numpy().tolist()))
