"""Copying what studies need of a warehouse, and refusing a copy that was cut for another."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.cdm.engines.address import Schemas
from ohdsi_lite.cdm.files.loading import Loaded
from ohdsi_lite.cdm.source import Cdm
from ohdsi_lite.cdm.warehouse.copying import copy_warehouse
from ohdsi_lite.cdm.warehouse.extent import Demand, extent_of
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.progress import Progress
from ohdsi_lite.study.model import Study
from ohdsi_lite.study.plan import Plan
from ohdsi_lite.study.reading import Draft, GivenStudy, read_study


class NeedsEveryoneError(Exception):
    """Says why a study cannot keep to the people with its drugs."""


def copy_for(
    studies: Sequence[GivenStudy],
    url: str,
    schemas: Schemas,
    out: Path,
    progress: Progress,
    *,
    exposed_only: bool,
) -> Loaded:
    drafts, drugs = list(map(read_study, studies)), set[int]()
    for study in map(Draft.finish, drafts):
        if study.is_plain:
            raise InputError(f"The study “{study.title}” is on plain tables, and needs no CDM.")
        try:
            drugs.update(drugs_of(study) if exposed_only else ())
        except NeedsEveryoneError as reason:
            raise InputError(
                f"The study “{study.title}” needs everyone, since {reason}. "
                "Leave out --exposed-only."
            ) from None
    needs = Demand.of(each for draft in drafts for each in draft.definitions())
    return copy_warehouse(url, schemas, needs, sorted(drugs) or None, out, progress)


def drugs_of(study: Study) -> set[int]:
    """Concepts of which, with their descendants, everyone whose records the study reads has one."""
    if study.benchmark or study.controls.negative_exposures:
        raise NeedsEveryoneError("its controls are about other drugs")
    plan = Plan(study, defaultdict(str), ())
    if (people := plan.people_needed()) is None:
        raise NeedsEveryoneError("it has an analysis without a comparator")
    names = {cohort.id: cohort.name for cohort in plan.cohorts}
    for number, definition in plan.definitions.items():
        if definition.sql is not None:
            raise NeedsEveryoneError(f"the query of the cohort {names[number]} may compare people")
    drugs = set()
    for number in (*people, *sorted(plan.whole)):
        if not (own := _entry_drugs(plan.definitions[number].root)):
            raise NeedsEveryoneError(f"the cohort {names[number]} is not defined by drugs alone")
        drugs.update(own)
    if not drugs:
        raise NeedsEveryoneError("it names no drug")
    return drugs


def _entry_drugs(cohort: CohortDefinition) -> list[int]:
    is_mapped = any(item.mapped for item in cohort.sets.get("drugs", ()))
    return [] if is_mapped or set(cohort.entry_concepts()) != {"drugs"} else cohort.named("drugs")


def require_enough(cdm: Cdm, draft: Draft, *, everyone: str | None = None) -> None:
    """`everyone` says why the caller needs all people, whatever the study does."""
    if (extent := extent_of(cdm)) is None:
        return
    lacking = list(extent.lacks(Demand.of(draft.definitions())))
    if extent.drugs and draft.study:
        try:
            if others := sorted(drugs_of(draft.study).difference(extent.drugs)):
                lacking.append(f"the people with the drugs {', '.join(map(str, others))}")
        except NeedsEveryoneError as reason:
            everyone = str(reason)
        if everyone:
            lacking.append(f"the people without certain drugs, who are needed since {everyone}")
    if lacking:
        raise InputError(
            f"{cdm.name} is a copy that was made without {'; '.join(lacking)}. "
            "Copy the CDM again, and give `ohdsi-lite load` this study with --study."
        )
