"""A comparator and an indication for each candidate exposure, for a clinician to judge."""

from collections import defaultdict

import pandas as pd

from ohdsi_lite.cdm.source import Cdm
from ohdsi_lite.controls.evidence import FOUND, ON_DESCENDANT
from ohdsi_lite.controls.hierarchy import Kinship
from ohdsi_lite.controls.prevalence import EVENT_TABLES, persons_with


def with_proposals(
    cdm: Cdm, candidates: pd.DataFrame, ranked: pd.DataFrame, treats: pd.DataFrame, kinship: Kinship
) -> pd.DataFrame:
    """A comparator must be negative too, so it is the best like drug of all that were `ranked`."""
    persons = persons_with(cdm, set(treats.indication_id), EVENT_TABLES)
    uses: dict[int, set[int]] = defaultdict(set)
    for drug, indication in treats.to_numpy().tolist():
        if persons[indication]:
            uses[drug].add(indication)
    eligible = ranked.index[~ranked.evidence.isin([FOUND, ON_DESCENDANT])].tolist()

    def comparator(drug: int) -> int | None:
        alike = (
            other
            for groups in (kinship.parents, kinship.wider_classes, uses)
            if groups[drug]
            for other in eligible
            if other != drug and groups[drug] & groups[other]
        )
        return next(alike, None)

    def commonest_use(drug: int, other: int | None) -> int | None:
        """Both arms are kept to the indication, so it must be one of both."""
        shared = uses[drug] & uses[other] if other else uses[drug]
        return max(sorted(shared), key=persons.__getitem__, default=None)

    comparators = list(map(comparator, candidates.index))
    indications = list(map(commonest_use, candidates.index, comparators))
    return candidates.assign(
        proposed_comparator_id=pd.array(comparators, "Int64"),
        proposed_comparator_evidence=[ranked.evidence[c] if c else None for c in comparators],
        proposed_indication_id=pd.array(indications, "Int64"),
    )
