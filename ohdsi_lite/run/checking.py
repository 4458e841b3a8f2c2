"""Finding every fault of a study and its CDM before any work is done."""

from dataclasses import dataclass
from os import PathLike

from ohdsi_lite.controls import checks as soundness
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.progress import Progress
from ohdsi_lite.run.examining import examine
from ohdsi_lite.run.sites import Place, locate
from ohdsi_lite.store.tables import Tables
from ohdsi_lite.study.model import Study
from ohdsi_lite.study.plan import Plan
from ohdsi_lite.study.reading import Draft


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
        left_out = set(self.tables["overlaps"].concept_id)
        return Plan(
            self.study, self.concept_names, left_out, soundness.clusters(self.tables["controls"])
        )

    def enough_controls(self) -> tuple[bool, str]:
        of_exposures = self.study.calibrates_on_exposures
        return soundness.sufficiency(self.tables["controls"], of_exposures=of_exposures)


def place_for(
    draft: Draft,
    cdm: str | PathLike[str] | None,
    site: str | PathLike[str] | None,
    threads: int | None,
    progress: Progress,
) -> Place:
    """Where a sound study runs. If it has faults, they are raised with those that the CDM shows."""
    try:
        place = locate(cdm, site, threads)
    except InputError as error:
        raise InputError([*draft.faults, *error.faults]) from None
    if draft.faults:
        with progress.stage("Looking for further faults"):
            check(draft, place)
    return place


def check(draft: Draft, place: Place) -> Checked:
    try:
        with place.open_briefly() as cdm:
            return Checked(tables=examine(cdm, draft.concepts()), study=draft.finish())
    except InputError as error:
        raise InputError([*draft.faults, *error.faults]) from None
