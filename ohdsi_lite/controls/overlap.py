"""Controls that share concepts with what the study is about."""

from collections.abc import Collection, Iterator, Mapping

from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.cdm.cohorts.members import Members
from ohdsi_lite.cdm.source import Cdm
from ohdsi_lite.cdm.vocabulary import about


def overlaps(
    cdm: Cdm, controls: Collection[int], cohorts: Mapping[str, CohortDefinition]
) -> Iterator[tuple[int, str]]:
    """A control that counts a cohort's own records is not negative, and would reveal the effect."""
    if not controls:
        return
    members = Members(cdm, cohorts.values())
    for name, cohort in cohorts.items():
        sharing = about(cdm, "controls/above", members.entering(cohort)).concept_id.tolist()
        yield from ((concept, name) for concept in sorted(set(controls).intersection(sharing)))
