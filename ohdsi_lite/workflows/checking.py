"""Finding every fault of a study and its CDM before any work is done."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import pandas as pd

from ohdsi_lite.cdm.checks import data_findings, describe
from ohdsi_lite.cdm.cohorts import build_cohorts, definition_faults
from ohdsi_lite.cdm.definitions import CohortDefinition
from ohdsi_lite.cdm.source import Cdm
from ohdsi_lite.cdm.vocabulary import descendants, look_up
from ohdsi_lite.errors import InputError
from ohdsi_lite.progress import Progress
from ohdsi_lite.stats.calibration.fit import MIN_CONTROLS
from ohdsi_lite.store.tables import Tables
from ohdsi_lite.study.model import Study
from ohdsi_lite.study.plan import Plan
from ohdsi_lite.study.reading import Draft, read_study
from ohdsi_lite.workflows.sites import Place, briefly_open, locate


@dataclass(frozen=True)
class Checked:
    """A sound study, and what its CDM says about it."""

    study: Study
    tables: Tables

    @property
    def concept_names(self) -> dict[int, str]:
        concepts = self.tables["concepts"]
        return dict(zip(concepts.concept_id.tolist(), concepts.concept_name, strict=True))

    def plan(self) -> Plan:
        return Plan(self.study, self.concept_names, set(self.tables["overlaps"].concept_id))

    def notices(self) -> list[str]:
        names = self.concept_names
        notices = [
            f"The negative control {names[row.concept_id]} ({row.concept_id}) is left out: "
            f"it shares concepts with the cohort {row.cohort}."
            for row in self.tables["overlaps"].itertuples()
        ]
        return notices + control_notices(self.study)


def control_notices(study: Study) -> list[str]:
    if (count := len(study.controls.negative_outcomes)) >= MIN_CONTROLS:
        return []
    return [
        f"The study has {count} negative controls. Calibration takes at least {MIN_CONTROLS}, "
        "and 50 to 100 are usual; without it no question passes its diagnostics."
    ]


def check(draft: Draft, place: Place) -> Checked:
    try:
        with briefly_open(place.source, place.threads) as cdm:
            return Checked(tables=examine(cdm, draft), study=draft.finish())
    except InputError as error:
        raise InputError([*draft.faults, *error.faults]) from None


def read_inputs(
    study: Path,
    cdm: str | PathLike[str] | None,
    site: str | PathLike[str] | None,
    threads: int | None,
    progress: Progress,
) -> tuple[Draft, Place]:
    """A sound study file and its place. If it has faults, those of the CDM are raised with them."""
    draft = read_study(study)
    try:
        place = locate(cdm, site, threads)
    except InputError as error:
        raise InputError([*draft.faults, *error.faults]) from None
    if draft.faults:
        with progress.stage("Looking for further faults"):
            check(draft, place)
    return draft, place


def examine(cdm: Cdm, draft: Draft) -> Tables:
    """Raises the faults that only the CDM can show."""
    named, outcomes, controls, excluded = draft.concepts()
    mentioned = [*(d.concept_ids() for d in named.values()), controls, excluded]
    concepts = look_up(cdm, sorted(set().union(*mentioned)))

    faults = definition_faults(cdm, {f"cohorts.{name}": d for name, d in named.items()})
    sound = {
        n: d for n, d in named.items() if not any(f.startswith(f"cohorts.{n}:") for f in faults)
    }
    sizes = _sizes(cdm, sound)
    faults += [
        f"cohorts.{name}: nobody in this CDM is in the cohort. Check its concepts, or remove it."
        for name in sizes.cohort[sizes.persons == 0]
    ]
    if controls:
        as_one = {"controls.negative_outcomes": CohortDefinition(concepts=controls)}
        faults += definition_faults(cdm, as_one)
    faults += [
        f"covariates.exclude: concept {concept} is not in this CDM's vocabulary. Check the id."
        for concept in sorted(set(excluded).difference(concepts.concept_id))
    ]
    if faults:
        raise InputError(faults)
    return {
        "cdm": describe(cdm),
        "findings": data_findings(cdm),
        "concepts": concepts,
        "sizes": sizes,
        "overlaps": _overlaps(cdm, controls, {name: named[name] for name in outcomes}),
    }


def _sizes(cdm: Cdm, named: dict[str, CohortDefinition]) -> pd.DataFrame:
    if not named:
        return pd.DataFrame(columns=["cohort", "entries", "persons"])
    size = build_cohorts(cdm, dict(enumerate(named.values())), of_people_in=[])["size"]
    return size.sort_values("cohort_definition_id").assign(cohort=list(named))


def _overlaps(cdm: Cdm, controls: list[int], outcomes: dict[str, CohortDefinition]) -> pd.DataFrame:
    """A control that counts an outcome's events is not negative, and would reveal the effect."""
    mentioned = set(controls).union(*(outcome.concept_ids() for outcome in outcomes.values()))
    tree = descendants(cdm, sorted(mentioned))

    def below(concepts: list[int]) -> set[int]:
        return set(tree.descendant_concept_id[tree.ancestor_concept_id.isin(concepts)])

    of_controls = tree[tree.ancestor_concept_id.isin(controls)]
    rows = []
    for name, outcome in outcomes.items():
        entering = [concept for ids in outcome.entry_concepts().values() for concept in ids]
        shared = of_controls.descendant_concept_id.isin(below(entering) - below(outcome.exclude))
        rows += [(concept, name) for concept in of_controls.ancestor_concept_id[shared].unique()]
    return pd.DataFrame(rows, columns=["concept_id", "cohort"])
