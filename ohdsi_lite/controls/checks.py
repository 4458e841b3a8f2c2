"""Control checks: whether negative controls are related, absent or rare, and are enough.

The arms are pooled before anything is counted.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import pandas as pd
import pyarrow as pa

from ohdsi_lite.cdm.cohorts.build import build_cohorts
from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.cdm.schema import EVENTS
from ohdsi_lite.cdm.source import Cdm
from ohdsi_lite.cdm.vocabulary import descendants
from ohdsi_lite.controls.hierarchy import ConceptHierarchy, Relatives, named_concepts
from ohdsi_lite.controls.settings import ControlExposure
from ohdsi_lite.stats.calibration.fit import MIN_CONTROLS

USUAL_CONTROLS = 50
# The fewest events that show a doubling in equal arms, at the 5% level with 80% power.
EVENTS_FOR_A_DOUBLING = 66
EXAMPLES = 3

_COLUMNS = {
    "kind": "object",
    "concept_id": "int64",
    "absent": "bool",
    "rare": "bool",
    # A related concept, or 0.
    "control_relative": "int64",
    "study_relative": "int64",
    "cluster": "int64",  # the first of a group of related controls, or 0
}
Row = tuple[str, int, bool, bool, int, int, int]

EVENT_TABLES = tuple(EVENTS)
DRUG_TABLES = ("drug_exposure", "drug_era")


def inspect_controls(
    cdm: Cdm,
    outcomes: Sequence[int],
    exposures: Sequence[ControlExposure],
    *,
    arms: Sequence[CohortDefinition],
    study_outcomes: Sequence[CohortDefinition],
    left_out: Collection[int],
    other_outcomes: int = 0,
) -> pd.DataFrame:
    """A row for each control in use. It holds no count, and nothing by arm or by time.

    `other_outcomes` is the number of cohorts with entries that are controls, but of no one concept.
    """
    rows: list[Row] = [("outcomes", 0, False, False, 0, 0, 0)] * other_outcomes
    if arms and (outcomes := [concept for concept in outcomes if concept not in left_out]):
        with pooled_people(cdm, arms):
            persons = persons_with(cdm, outcomes, EVENT_TABLES)
        counted = [(concept, persons[concept]) for concept in outcomes]
        rows += _rows(cdm, "outcomes", counted, study_outcomes)
    if used := [c for c in exposures if set(c.target + c.comparator).isdisjoint(left_out)]:
        # These controls have people of their own, drawn from the whole CDM.
        drugs = {drug for control in used for drug in control.target + control.comparator}
        persons = persons_with(cdm, drugs, DRUG_TABLES, everyone=True)
        counted = []
        for control in used:
            sizes = [sum(persons[d] for d in arm) for arm in (control.target, control.comparator)]
            counted.append((control.target[0], min(sizes) if control.comparator else sizes[0]))
        rows += _rows(cdm, "exposures", counted, arms)
    return pd.DataFrame(rows, columns=list(_COLUMNS)).astype(_COLUMNS)


def inspect_named(persons: Iterable[int]) -> pd.DataFrame:
    """Of outcomes without a vocabulary, which are numbered from 1."""
    rows = [
        ("outcomes", number, not count, 0 < count < EVENTS_FOR_A_DOUBLING, 0, 0, 0)
        for number, count in enumerate(persons, 1)
    ]
    return pd.DataFrame(rows, columns=list(_COLUMNS)).astype(_COLUMNS)


def _rows(
    cdm: Cdm, kind: str, counted: list[tuple[int, int]], cohorts: Sequence[CohortDefinition]
) -> Iterator[Row]:
    studied = named_concepts(cdm, cohorts)
    hierarchy = ConceptHierarchy(cdm, studied.union(concept for concept, _ in counted))
    study, earlier, relatives = Relatives(hierarchy, studied), Relatives(hierarchy), {}
    for concept in sorted({concept for concept, _ in counted}):
        relatives[concept] = earlier.relative_of(concept) or 0
        earlier.add(concept)
    first = hierarchy.clusters(relatives)
    for concept, persons in sorted(counted):
        rare = 0 < persons < EVENTS_FOR_A_DOUBLING
        related = relatives[concept], study.relative_of(concept) or 0, first.get(concept, 0)
        yield kind, concept, not persons, rare, *related


def clusters(inspected: pd.DataFrame) -> dict[int, str]:
    """By concept, the label that related controls share."""
    related = inspected[inspected.cluster > 0]
    return {row.concept_id: f"c{row.cluster}" for row in related.itertuples()}


def warnings(inspected: pd.DataFrame, names: Mapping[int, str]) -> Iterator[str]:
    for kind, rows in inspected.groupby("kind"):
        whose, studied = (
            ("the study's people", "an outcome")
            if kind == "outcomes"
            else ("the CDM's people", "a drug of the study")
        )
        either = ", or their comparator is" * (kind == "exposures")
        named = rows.concept_id.map(lambda each: names.get(each, f"concept {each}"))
        pairs = named + " and " + rows.control_relative.map(lambda each: names.get(each, ""))
        findings = [
            (
                named[rows.study_relative > 0],
                f"Close relatives of {studied}, which may share its effect",
            ),
            (
                pairs[rows.control_relative > 0],
                "Close relatives of another control, so they add less to the calibration",
            ),
            (named[rows.absent], f"Absent, as they are recorded in none of {whose}{either}"),
            (
                named[rows.rare],
                "Rare controls, which add less to the calibration and say nothing of your own "
                f"questions' power. They are recorded in fewer than {EVENTS_FOR_A_DOUBLING} of "
                f"{whose}{either}",
            ),
        ]
        for found, finding in findings:
            if len(found):
                examples = "; ".join(found.head(EXAMPLES)) + "; ..." * (len(found) > EXAMPLES)
                yield f"{finding}: {len(found):,} of {len(rows):,} negative {kind} ({examples})."


def sufficiency(inspected: pd.DataFrame, *, of_exposures: bool) -> tuple[bool, str]:
    """Whether enough controls of the kind that calibrates have any record, and that in words."""
    kind = "exposures" if of_exposures else "outcomes"
    present = int(((inspected.kind == kind) & ~inspected.absent).sum())
    if present >= USUAL_CONTROLS:
        verdict = "That is enough"
    elif present >= MIN_CONTROLS:
        verdict = "That is few, and will widen the calibrated intervals"
    else:
        verdict = (
            f"Calibration takes {MIN_CONTROLS}, and no question passes its diagnostics without"
        )
    return present >= USUAL_CONTROLS, (
        f"Negative {kind} with records here: {present:,}. {verdict}; 50 to 100 are usual."
    )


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
    family = descendants(cdm, concept_ids).to_numpy().T
    with cdm.uploaded("family", pa.table(list(family), names=["concept_id", "member_id"])):
        counted = cdm.fetch(
            "controls/persons", tables=tables, everyone=everyone, days_before=days_before
        )
    return Counter(dict(counted.to_pandas().to_numpy().tolist()))
