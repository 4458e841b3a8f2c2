"""Controls that share concepts with what the study is about."""

from collections.abc import Iterator, Mapping

from ohdsi_lite.cdm.definitions import CohortDefinition
from ohdsi_lite.cdm.members import Members
from ohdsi_lite.cdm.source import Cdm
from ohdsi_lite.cdm.vocabulary import descendants


def overlaps(
    cdm: Cdm, controls: list[int], cohorts: Mapping[str, CohortDefinition]
) -> Iterator[tuple[int, str]]:
    """A control that counts a cohort's own records is not negative, and would reveal the effect."""
    if not controls:
        return
    of_controls, members = descendants(cdm, controls), Members(cdm, cohorts.values())
    for name, cohort in cohorts.items():
        shared = of_controls.descendant_concept_id.isin(members.entering(cohort))
        yield from ((concept, name) for concept in of_controls.ancestor_concept_id[shared].unique())
