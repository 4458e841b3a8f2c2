"""Which concepts are ancestors, descendants or siblings of each other."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping

from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.cdm.cohorts.members import Members, named_entering
from ohdsi_lite.cdm.source import Cdm
from ohdsi_lite.cdm.vocabulary import (
    ancestors,
    concepts,
    depths,
    descendants,
    ingredients,
    mapped_to,
)

CLINICAL_FINDING = 441840
BROAD_LEVELS = 2
MAX_DESCENDANTS = 500
# The lengths of the codes of ATC's fourth and third levels.
CHEMICAL_SUBGROUP, PHARMACOLOGICAL_SUBGROUP = 5, 4


class ConceptHierarchy:
    """The hierarchy above some concepts.

    Siblings have a parent in common that is not too broad. An ingredient has parents of many kinds
    and endless products, so it is never too broad, and its siblings are those of its ATC subgroup.
    """

    def __init__(self, cdm: Cdm, concept_ids: Collection[int]) -> None:
        lineage = ancestors(cdm, concept_ids)[["concept_id", "ancestor_id", "levels", "atc_length"]]
        lineage = lineage[lineage.concept_id != lineage.ancestor_id].fillna(0).astype("int64")
        mentioned = {*concept_ids, *lineage.ancestor_id}
        known = concepts(cdm, mentioned)
        # Classifications such as MedDRA put very different conditions side by side.
        classes = set(known.concept_id[known.standard_concept != "S"])
        drugs = set(known.concept_id[known.domain_id == "Drug"])
        self.broad = _broad(cdm, mentioned - drugs, set(lineage.ancestor_id))
        self.ancestors: dict[int, set[int]] = defaultdict(set)
        self.parents: dict[int, set[int]] = defaultdict(set)
        self._any_parents: dict[int, set[int]] = defaultdict(set)  # the broad ones too
        self.wider_classes: dict[int, set[int]] = defaultdict(set)
        for concept, ancestor, levels, atc_length in lineage.to_numpy().tolist():
            self.ancestors[concept].add(ancestor)
            if concept in drugs:
                is_parent = atc_length == CHEMICAL_SUBGROUP
            else:
                is_parent = levels == 1 and ancestor not in classes
            if is_parent and ancestor not in self.broad:
                self.parents[concept].add(ancestor)
            if is_parent and ancestor != CLINICAL_FINDING:
                self._any_parents[concept].add(ancestor)
            if atc_length == PHARMACOLOGICAL_SUBGROUP:
                self.wider_classes[concept].add(ancestor)

    def clusters(self, controls: Collection[int]) -> dict[int, int]:
        """For each control with relatives among these, the lowest id of all that they link it to.

        A broad parent counts too, as calibration measures how much bias relatives share. One that
        every control has sets none apart, and counts only if it is narrow and nothing else does.
        """
        ids = sorted(set(controls))
        kin = [self._any_parents[c] | self.ancestors[c].intersection(ids) | {c} for c in ids]
        common = set.intersection(*kin) if kin else set()
        groups: list[tuple[set[int], list[int]]] = []
        for concept, own in zip(ids, kin, strict=True):
            links, members = own - common, [concept]
            for group in [group for group in groups if group[0] & links]:
                groups.remove(group)
                links, members = links | group[0], members + group[1]
            groups.append((links, members))
        if len(groups) == len(ids) and common - self.broad:
            groups = [(common, ids)]
        return {c: min(members) for _, members in groups if len(members) > 1 for c in members}


def _broad(cdm: Cdm, concept_ids: set[int], parents: set[int]) -> set[int]:
    """Those with very many descendants, or with some, as `parents` have, and near the root."""
    levels = depths(cdm, CLINICAL_FINDING)
    high = concept_ids.intersection([CLINICAL_FINDING, *levels.index[levels <= BROAD_LEVELS]])
    found = cdm.look_up("breadth", concept_ids - (high & parents))
    is_broad = found.concept_id.isin(high) | (found.descendants > MAX_DESCENDANTS)
    return (high & parents).union(found.concept_id[is_broad].tolist())


class Relatives:
    """Some concepts of a `ConceptHierarchy`, which tell at once whether another is related."""

    def __init__(self, hierarchy: ConceptHierarchy, members: Iterable[int] = ()) -> None:
        self._hierarchy = hierarchy
        self._members: set[int] = set()
        # Each ancestor and each parent, with the first member under it.
        self._above: dict[int, int] = {}
        self._parents: dict[int, int] = {}
        for member in sorted(members):
            self.add(member)

    def add(self, member: int) -> None:
        self._members.add(member)
        for ancestor in self._hierarchy.ancestors[member]:
            self._above.setdefault(ancestor, member)
        for parent in self._hierarchy.parents[member]:
            self._parents.setdefault(parent, member)

    def in_line_with(self, concept: int) -> int | None:
        """A member that is the concept, its ancestor or its descendant."""
        if concept in self._members:
            return concept
        return min(
            self._hierarchy.ancestors[concept] & self._members, default=self._above.get(concept)
        )

    def relative_of(self, concept: int) -> int | None:
        """As `in_line_with`, or a sibling."""
        shared = self._hierarchy.parents[concept] & self._parents.keys()
        return self.in_line_with(concept) or min((self._parents[p] for p in shared), default=None)


def named_concepts(cdm: Cdm, cohorts: Collection[CohortDefinition]) -> set[int]:
    """What the cohorts name, with drugs as ingredients too."""
    members = Members(cdm, cohorts)
    named = {concept for cohort in cohorts for concept in named_entering(cohort)}
    entering = concepts(cdm, named.union(*map(members.entering, cohorts)))
    in_classes = entering.concept_id[entering.concept_class_id == "Ingredient"]
    mapped = mapped_to(cdm, named)
    return named.union(in_classes, mapped, ingredients(cdm, named).ingredient_concept_id)


def overlaps(
    cdm: Cdm, controls: Collection[int], cohorts: Mapping[str, CohortDefinition]
) -> Iterator[tuple[int, str]]:
    """A control that counts a cohort's own records is not negative, and would reveal the effect."""
    if not controls:
        return
    members, below = Members(cdm, cohorts.values()), descendants(cdm, controls)
    for name, cohort in cohorts.items():
        sharing = below[below.descendant_concept_id.isin(members.entering(cohort))]
        yield from ((concept, name) for concept in sharing.ancestor_concept_id.unique().tolist())


def overlapping_cohorts(
    cdm: Cdm, controls: Mapping[str, CohortDefinition], cohorts: Mapping[str, CohortDefinition]
) -> Iterator[tuple[str, str]]:
    """As `overlaps`, for controls that are cohorts of the study."""
    if not controls:
        return
    members = Members(cdm, [*controls.values(), *cohorts.values()])
    counted = {name: (each.root.identity, members.entering(each)) for name, each in cohorts.items()}
    for control, definition in controls.items():
        own, root = members.entering(definition), definition.root.identity
        for name, (other_root, theirs) in counted.items():
            if root == other_root or not own.isdisjoint(theirs):
                yield control, name
