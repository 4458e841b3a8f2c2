"""Suggests negative controls, without a look at any association with the exposure."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import pandas as pd

from ohdsi_lite.cdm.cohorts.checks import definition_faults
from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.cdm.cohorts.members import named_entering
from ohdsi_lite.cdm.reading_ahead import read_ahead
from ohdsi_lite.cdm.source import Cdm
from ohdsi_lite.cdm.vocabulary import about, concept_names, concepts, ingredients
from ohdsi_lite.controls.checks import (
    DRUG_TABLES,
    EVENT_TABLES,
    USUAL_CONTROLS,
    persons_with,
    pooled_people,
)
from ohdsi_lite.controls.evidence import (
    BEST_FIRST,
    COUNTS,
    FOUND,
    NOT_SCREENED,
    ON_DESCENDANT,
    SOURCES,
    EvidenceFile,
    screen,
)
from ohdsi_lite.controls.hierarchy import ConceptHierarchy, Relatives, named_concepts, overlaps
from ohdsi_lite.errors import InputError

Kind = Literal["outcomes", "exposures"]
Cohorts = Mapping[str, CohortDefinition]

INDICATION_DAYS, INDICATION_SHARE = 30, 0.1
RULES = {
    "not_standard": "not a standard concept, or a drug with no known ingredient",
    "too_broad": "too broad to mean anything",
    "related_to_outcome": "an outcome, or its ancestor, descendant or sibling",
    "related_to_exposure": "an exposure of the study, or its ancestor, descendant or sibling",
    "nesting_cohort": "an indication: part of a nesting cohort",
    "indication_in_vocabulary": "an indication: the vocabulary says so",
    "common_before_start": (
        f"an indication: {INDICATION_SHARE:.0%} or more of the people have it "
        f"in the {INDICATION_DAYS} days up to their start"
    ),
    "treats_outcome": "treats or prevents an outcome, by the vocabulary",
    "ruled_out_by_atlas": "ruled out in ATLAS: indicated, broad, drug-induced, pregnancy or user",
    "related_to_candidate": "an ancestor, descendant or sibling of a better candidate",
}


@dataclass(frozen=True)
class Roles:
    """A study's cohorts, by what its questions use them for."""

    arms: Cohorts
    outcomes: Cohorts
    nesting: Cohorts

    @property
    def cohorts(self) -> Cohorts:
        return {**self.arms, **self.outcomes, **self.nesting}


@dataclass(frozen=True)
class RankedCandidates:
    """The counts are not masked."""

    persons: int
    records: int
    unmapped_records: int
    # How many concepts each of the RULES dropped, of those that the earlier ones left.
    dropped: dict[str, int]
    # The best first, by concept id.
    candidates: pd.DataFrame
    knows_indications: bool


@dataclass(frozen=True)
class Suggestion:
    """A masked count is minus the minimum cell count."""

    persons: int
    # The share of the people's records that have concept 0.
    unmapped_share: float | None
    considered: int
    dropped: dict[str, int]
    beyond_top: int
    evidence: dict[str, int]
    warnings: list[str]
    candidates: pd.DataFrame


class _Pool:
    def __init__(self, concept_ids: set[int], not_standard: int) -> None:
        self.left, self.dropped = concept_ids, {"not_standard": not_standard}

    def drop(self, rule: str, applies: Callable[[int], object]) -> None:
        gone = set(filter(applies, self.left))
        self.left, self.dropped[rule] = self.left - gone, len(gone)


def suggest(
    cdm: Cdm, roles: Roles, kind: Kind, files: Sequence[EvidenceFile], top: int, min_cell_count: int
) -> Suggestion:
    """The best `top` candidates as a sheet to review, with what could not be checked."""
    cohorts = [each.root for each in roles.cohorts.values()]
    named = set[int]().union(*(each.concept_ids() for each in cohorts))
    read_ahead(cdm, named, cohorts)
    if faults := definition_faults(cdm, {f"cohorts.{n}": c.root for n, c in roles.cohorts.items()}):
        raise InputError(faults)
    ranking = rank_candidates(cdm, roles, kind, files)
    sheet = _sheet(cdm, ranking, kind, top, min_cell_count)
    warnings = [*_blind_spots(cdm, roles, ranking), *_screening(files, sheet)]
    if len(sheet) < USUAL_CONTROLS:
        warnings.append(f"Candidates: only {len(sheet)}, and 50 to 100 controls are usual.")
    standing, unmapped = Counter(sheet.evidence), _masked(ranking.unmapped_records, min_cell_count)
    return Suggestion(
        persons=_masked(ranking.persons, min_cell_count),
        unmapped_share=unmapped / ranking.records if ranking.records and unmapped >= 0 else None,
        considered=len(ranking.candidates) + sum(ranking.dropped.values()),
        dropped=ranking.dropped,
        beyond_top=len(ranking.candidates) - len(sheet),
        evidence={status: standing[status] for status in BEST_FIRST if standing[status]},
        warnings=warnings,
        candidates=sheet,
    )


def rank_candidates(
    cdm: Cdm, roles: Roles, kind: Kind, files: Sequence[EvidenceFile]
) -> RankedCandidates:
    of_drugs = kind == "exposures"
    with pooled_people(cdm, list(roles.arms.values())) as people:
        if not people:
            raise InputError(
                f"Nobody in this CDM enters {' or '.join(roles.arms)} while observed. "
                "Check the cohorts' concepts."
            )
        pool = _recorded_drugs(cdm) if of_drugs else _recorded_conditions(cdm)
        outcomes, arms, nesting = (
            named_concepts(cdm, list(cohorts.values()))
            for cohorts in (roles.outcomes, roles.arms, roles.nesting)
        )
        treats = about(cdm, "controls/indications", pool.left if of_drugs else arms)
        listed = [file.counts.index for file in files]
        hierarchy = ConceptHierarchy(
            cdm, pool.left.union(outcomes, arms, nesting, treats.indication_id, *listed)
        )
        treats = treats[~treats.indication_id.isin(hierarchy.broad)]

        pool.drop("too_broad", hierarchy.broad.__contains__)
        for rule, cohorts, defining in (
            ("related_to_outcome", roles.outcomes, outcomes),
            ("related_to_exposure", roles.arms, arms),
        ):
            pool.drop(rule, _related(cdm, pool.left, cohorts, Relatives(hierarchy, defining)))
        if of_drugs:
            is_outcome = treats.indication_id.map(
                Relatives(hierarchy, outcomes).in_line_with
            ).notna()
            pool.drop("treats_outcome", set(treats.ingredient_id[is_outcome]).__contains__)
        else:
            pool.drop("nesting_cohort", Relatives(hierarchy, nesting).in_line_with)
            pool.drop(
                "indication_in_vocabulary", Relatives(hierarchy, treats.indication_id).in_line_with
            )
            before = persons_with(cdm, pool.left, EVENT_TABLES, days_before=INDICATION_DAYS)
            common = [c for c, persons in before.items() if persons / people >= INDICATION_SHARE]
            pool.drop("common_before_start", Relatives(hierarchy, common).in_line_with)
        if ruled_out := set[int]().union(*(file.ruled_out for file in files)):
            pool.drop("ruled_out_by_atlas", ruled_out.__contains__)

        persons = persons_with(cdm, pool.left, DRUG_TABLES if of_drugs else EVENT_TABLES)
        ranked = _ranked(screen(files, pool.left, hierarchy), persons)
        chosen = _unrelated(ranked.index, hierarchy)
        pool.drop("related_to_candidate", lambda concept: concept not in chosen)
        candidates = ranked[ranked.index.isin(chosen)]
        if of_drugs:
            candidates = _with_proposals(cdm, candidates, ranked, treats, hierarchy)
        table = "drug_exposure" if of_drugs else "condition_occurrence"
        records, unmapped = cdm.fetch("controls/unmapped", table=table).to_pylist()[0].values()
    return RankedCandidates(people, records, unmapped, pool.dropped, candidates, not treats.empty)


def _recorded_conditions(cdm: Cdm) -> _Pool:
    own = ["condition_occurrence"]
    others = [table for table in EVENT_TABLES if table in cdm.filled and table not in own]
    found = cdm.fetch("controls/recorded", own=own, others=others, domain="Condition")
    known = concepts(cdm, found["concept_id"].to_pylist())
    standard = set(known.concept_id[known.standard_concept == "S"])
    return _Pool(standard, len(found) - len(standard))


def _recorded_drugs(cdm: Cdm) -> _Pool:
    found = cdm.fetch("controls/recorded", own=DRUG_TABLES, others=[])
    made_of = ingredients(cdm, found["concept_id"].to_pylist())
    return _Pool(set(made_of.ingredient_concept_id), len(found) - made_of.concept_id.nunique())


def _related(
    cdm: Cdm, pool: Collection[int], cohorts: Cohorts, relatives: Relatives
) -> Callable[[int], object]:
    """Also those with a descendant in a cohort, since the study would leave them out."""
    sharing = {concept for concept, _ in overlaps(cdm, pool, cohorts)}
    return lambda concept: concept in sharing or relatives.relative_of(concept)


def _ranked(screened: pd.DataFrame, persons: Counter[int]) -> pd.DataFrame:
    standing = screened.evidence.map(BEST_FIRST.index).to_dict()
    order = sorted(screened.index, key=lambda each: (standing[each], -persons[each], each))
    ranked = screened.reindex(order)
    ranked.insert(0, "persons", pd.Series([persons[each] for each in order], order, "int64"))
    return ranked


def _unrelated(best_first: Collection[int], hierarchy: ConceptHierarchy) -> set[int]:
    relatives, chosen = Relatives(hierarchy), set()
    for concept in best_first:
        if not relatives.relative_of(concept):
            relatives.add(concept)
            chosen.add(concept)
    return chosen


def _with_proposals(
    cdm: Cdm,
    candidates: pd.DataFrame,
    ranked: pd.DataFrame,
    treats: pd.DataFrame,
    hierarchy: ConceptHierarchy,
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
            for groups in (hierarchy.parents, hierarchy.wider_classes, uses)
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


def _masked(count: int, minimum: int) -> int:
    return -minimum if 0 < count < minimum else count


def _sheet(
    cdm: Cdm, ranking: RankedCandidates, kind: Kind, top: int, min_cell_count: int
) -> pd.DataFrame:
    role = "concept" if kind == "outcomes" else "target"
    rows = ranking.candidates.rename_axis(f"{role}_id").reset_index()
    rows["persons"] = rows.persons.map(lambda count: _masked(count, min_cell_count))
    # Masked rows go by id, since their order by count would give the counts away.
    rows = rows.assign(standing=rows.evidence.map(BEST_FIRST.index))
    rows = rows.sort_values(["standing", "persons", f"{role}_id"], ascending=[True, False, True])
    rows = rows.head(top).drop(columns="standing")
    percent = (100 * rows.persons / ranking.persons).round(2).where(rows.persons > 0)

    ids = rows.filter(regex="_id$")
    names = concept_names(cdm, ids.melt().value.dropna())
    columns: dict[str, Any] = {"rank": range(1, len(rows) + 1)}
    for column in [*rows.columns.drop(COUNTS), *COUNTS]:
        columns[column] = rows[column]
        if column in ids:
            columns[column.removesuffix("_id") + "_name"] = rows[column].map(names)
        if column == f"{role}_id":
            columns |= {"decision": "", "notes": ""}
        if column == "persons":
            columns["percent"] = percent
    return pd.DataFrame(columns)


def _blind_spots(cdm: Cdm, roles: Roles, ranking: RankedCandidates) -> Iterator[str]:
    if unknown := [name for name, each in roles.cohorts.items() if not named_entering(each)]:
        yield (
            f"The concepts of {', '.join(unknown)} are not known, so they and their relatives "
            "may be among the candidates. List them under defined_by, or reject them in the review."
        )
    if "concept_ancestor" not in cdm.filled:
        yield "concept_ancestor is empty, so no related or broad concept could be dropped."
    if not ranking.knows_indications:
        yield "This vocabulary gives no indications for these drugs. Look for them in the review."


def _screening(files: Sequence[EvidenceFile], sheet: pd.DataFrame) -> Iterator[str]:
    if not files:
        yield (
            "No candidate has been screened against the literature, product labels or spontaneous "
            "reports, so any of them may be a real effect. Give --evidence."
        )
        return
    if unlisted := int((sheet.evidence == NOT_SCREENED).sum()):
        yield (
            f"Not screened, as the evidence has no count for them: {unlisted:,} of the "
            "candidates. That is not the same as having no evidence."
        )
    for column in (f"{source}_count" for source in SOURCES):
        if not any(column in file.counts for file in files):
            yield f"No evidence file has a {column}, so that source has not been screened."
