"""Controls that share concepts with what the study is about."""

from collections.abc import Iterator, Mapping

from ohdsi_lite.cdm.definitions import CohortDefinition
from ohdsi_lite.cdm.source import Cdm
from ohdsi_lite.cdm.vocabulary import descendants


def overlaps(
    cdm: Cdm, controls: list[int], cohorts: Mapping[str, CohortDefinition]
) -> Iterator[tuple[int, str]]:
    """A control that counts a cohort's own records is not negative, and would reveal the effect."""
    if not controls:
        return
    mentioned = set(controls).union(*(cohort.concept_ids() for cohort in cohorts.values()))
    tree = descendants(cdm, sorted(mentioned))

    def below(concepts: list[int]) -> set[int]:
        return set(tree.descendant_concept_id[tree.ancestor_concept_id.isin(concepts)])

    of_controls = tree[tree.ancestor_concept_id.isin(controls)]
    for name, cohort in cohorts.items():
        entering = [concept for ids in cohort.entry_concepts().values() for concept in ids]
        shared = of_controls.descendant_concept_id.isin(below(entering) - below(cohort.exclude))
        yield from ((concept, name) for concept in of_controls.ancestor_concept_id[shared].unique())
