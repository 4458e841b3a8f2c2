"""Every fault of a study and its CDM, and warnings about a sound one, before any work is done."""

from dataclasses import dataclass
from os import PathLike

import pandas as pd

from ohdsi_lite.cdm.checks import data_findings, describe
from ohdsi_lite.cdm.cohorts.build import build_cohorts
from ohdsi_lite.cdm.cohorts.checks import EMERGENCY_AND_INPATIENT, Gap, definition_faults, remarks
from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.cdm.source import Cdm
from ohdsi_lite.cdm.vocabulary import look_up
from ohdsi_lite.controls import checks as control_checks
from ohdsi_lite.controls.hierarchy import overlaps
from ohdsi_lite.designs import DESIGNS
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.progress import Progress
from ohdsi_lite.run.sites import Site, locate
from ohdsi_lite.stats.calibration.fit import MIN_CONTROLS
from ohdsi_lite.store.tables import Tables
from ohdsi_lite.study.model import Benchmark, Study
from ohdsi_lite.study.plan import Plan
from ohdsi_lite.study.reading import CheckInputs, Draft


@dataclass(frozen=True)
class CdmChecks:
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
            self.study,
            self.concept_names,
            left_out,
            control_checks.clusters(self.tables["controls"]),
        )

    def enough_controls(self) -> tuple[bool, str]:
        of_exposures = self.study.calibrates_on_exposures
        return control_checks.sufficiency(self.tables["controls"], of_exposures=of_exposures)


def site_for(
    draft: Draft,
    cdm: str | PathLike[str] | None,
    site: str | PathLike[str] | None,
    threads: int | None,
    progress: Progress,
) -> Site:
    """Where a sound study runs. If it has faults, they are raised with those that the CDM shows."""
    try:
        place = locate(cdm, site, threads)
    except InputError as error:
        raise InputError([*draft.faults, *error.faults]) from None
    if draft.faults:
        with progress.stage("Looking for further faults"):
            check(draft, place)
    return place


def check(draft: Draft, place: Site) -> CdmChecks:
    try:
        with place.open_briefly() as cdm:
            return CdmChecks(tables=examine(cdm, draft.check_inputs()), study=draft.finish())
    except InputError as error:
        raise InputError([*draft.faults, *error.faults]) from None


OUTCOME_DOMAINS = ("Condition", "Observation", "Procedure", "Measurement", "Device", "Drug")


def examine(cdm: Cdm, asked: CheckInputs) -> Tables:
    """Raises the faults that only the CDM can show."""
    controls = _control_definitions(asked)
    definitions = [*asked.cohorts.values(), *controls.values()]
    mentioned = set(asked.excluded).union(*(each.concept_ids() for each in definitions))
    if asked.benchmark:
        mentioned |= reference_concepts(asked.benchmark)
    concepts = look_up(cdm, sorted(mentioned))
    if EMERGENCY_AND_INPATIENT in mentioned.difference(concepts.concept_id):
        name = "Emergency Room and Inpatient Visit"
        concepts.loc[len(concepts)] = [EMERGENCY_AND_INPATIENT, name, "Visit", "S"]

    labelled = {f"cohorts.{name}": cohort for name, cohort in asked.cohorts.items()}
    faults = [
        Gap(fault) if fault.startswith(tuple(controls)) else fault
        for fault in definition_faults(cdm, labelled | controls)
    ]
    faulty = {name for name in asked.cohorts for f in faults if f.startswith(f"cohorts.{name}:")}
    sizes, steps = _sizes(
        cdm, {n: cohort for n, cohort in asked.cohorts.items() if n not in faulty}
    )
    faults += [
        Gap(
            f"cohorts.{name}: nobody in this CDM is in the cohort. "
            "Check its concepts, or remove it."
        )
        for name in sizes.cohort[sizes.persons == 0]
    ]
    faults += [
        Gap(f"covariates.exclude: concept {concept} is not in this CDM's vocabulary. Check the id.")
        for concept in sorted(set(asked.excluded).difference(concepts.concept_id))
    ]
    if asked.benchmark:
        faults += _reference_set_faults(asked.benchmark, concepts)
    # A site may not edit a package, so what its data merely lack does not stop one.
    gaps = [fault for fault in faults if asked.packaged and isinstance(fault, Gap)]
    if faults := [fault for fault in faults if fault not in gaps]:
        raise InputError(faults)
    drugs = [c for control in asked.exposure_controls for c in control.target + control.comparator]
    shared = [
        *overlaps(cdm, asked.outcome_controls, {n: asked.cohorts[n] for n in asked.outcomes}),
        *overlaps(cdm, drugs, {n: asked.cohorts[n] for n in asked.targets + asked.comparators}),
    ]
    said = [f"The cohort {n} {r}" for n, each in asked.cohorts.items() for r in remarks(cdm, each)]
    return {
        "remarks": pd.DataFrame({"remark": said}, dtype=object),
        "gaps": pd.DataFrame({"gap": [gap.rsplit(". ", 1)[0] for gap in gaps]}, dtype=object),
        "cdm": describe(cdm),
        "findings": data_findings(cdm),
        "concepts": concepts,
        "sizes": sizes,
        "cohort_steps": steps,
        "overlaps": pd.DataFrame(shared, columns=["concept_id", "cohort"]),
        "controls": control_checks.inspect_controls(
            cdm,
            asked.outcome_controls,
            asked.exposure_controls,
            arms=[asked.cohorts[name] for name in sorted({*asked.targets, *asked.comparators})],
            study_outcomes=[asked.cohorts[name] for name in asked.outcomes],
            left_out={concept for concept, _ in shared},
        ),
    }


def _control_definitions(asked: CheckInputs) -> dict[str, CohortDefinition]:
    """All controls of a kind as one cohort, since only their concepts are checked."""
    definitions = {}
    if asked.outcome_controls:
        definitions["controls.negative_outcomes"] = CohortDefinition(
            concepts=asked.outcome_controls
        )
    if controls := asked.exposure_controls:
        definitions["controls.negative_exposures"] = CohortDefinition(
            drugs=[c for control in controls for c in control.target + control.comparator],
            concepts=[c for control in controls for c in control.nesting],
        )
    return definitions


def _sizes(cdm: Cdm, named: dict[str, CohortDefinition]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Each cohort's size, and for an imported one what is left after each of its own rules."""
    if not named:
        nothing = pd.DataFrame(columns=["cohort", "entries", "persons"])
        return nothing, nothing
    names, labels = list(named), {n: f"cohorts.{name}" for n, name in enumerate(named)}
    built = build_cohorts(cdm, dict(enumerate(named.values())), of_people_in=[], labels=labels)
    size, steps = built["size"].sort_values("cohort_definition_id"), built["steps"]
    owners = pd.Series([names[number] for number in steps.cohort_definition_id], dtype=object)
    return size.assign(cohort=names), steps.assign(cohort=owners)


def reference_concepts(benchmark: Benchmark) -> set[int]:
    pairs = benchmark.reference_set
    outcomes = {pair.outcome_id for pair in pairs if not benchmark.outcome_cohort(pair)}
    return outcomes.union(*(pair.concept_ids() for pair in pairs))


def _reference_set_faults(benchmark: Benchmark, concepts: pd.DataFrame) -> list[str]:
    """A site may lack some of a set's concepts, but not an outcome that many controls share."""
    if concepts.concept_id.isin([c for p in benchmark.reference_set for c in p.target]).sum() == 0:
        return ["benchmark.reference_set: none of its exposures is in this CDM's vocabulary."]
    events = set(concepts.concept_id[concepts.domain_id.isin(OUTCOME_DOMAINS)])
    unknown = pd.DataFrame(
        [
            (pair.outcome_id, pair.outcome_name or "unnamed")
            for pair in benchmark.reference_set
            if pair.outcome_id not in events and not benchmark.outcome_cohort(pair)
        ],
        columns=["id", "name"],
    )
    return [
        f"benchmark.reference_set: outcome {outcome} ({name}) is not a clinical concept here. "
        f'Define a cohort for it, and add {outcome} = "its_name" under [benchmark.outcomes].'
        for (outcome, name), pairs in unknown.groupby(["id", "name"]).size().items()
        if pairs >= MIN_CONTROLS
    ]


def run_notices(checked: CdmChecks, plan: Plan, tables: Tables) -> list[str]:
    """Each message once, with the analyses that it is about."""
    notices = study_notices(checked)
    if "notice" in tables and not checked.study.benchmark:  # there, they are reasons of controls
        labels = {task.exposure.id: task.exposure.label for task in plan.tasks}
        for (exposure, message), rows in tables["notice"].groupby(["exposure_id", "message"]):
            notices.append(f"{labels[exposure]} ({', '.join(rows.analysis)}): {message}")
    return notices


def study_notices(checked: CdmChecks) -> list[str]:
    names = checked.concept_names
    notices = [
        f"The negative control {names[row.concept_id]} ({row.concept_id}) is left out: "
        f"it shares concepts with the cohort {row.cohort}."
        for row in checked.tables["overlaps"].itertuples()
    ]
    notices += [
        f"{gap}. The packaged study runs all the same." for gap in checked.tables["gaps"].gap
    ]
    notices += list(checked.tables["remarks"].remark)
    benchmark = checked.study.benchmark
    if benchmark and (unknown := sorted(reference_concepts(benchmark).difference(names))):
        notices.append(
            f"{len(unknown):,} concepts of the reference set are not in this CDM's vocabulary, "
            f"so their controls cannot be estimated: {_first_of(unknown)}."
        )
    for name in checked.tables["sizes"].cohort:
        # A list with an unknown concept is a fault. Concept sets are written for many sites.
        if absent := sorted(set(checked.study.cohorts[name].concept_ids()).difference(names)):
            notices.append(
                f"The cohort {name} names concepts that are not in this CDM's vocabulary, "
                f"and so find nothing: {_first_of(absent)}."
            )
    notices += control_checks.warnings(checked.tables["controls"], names)
    enough, verdict = checked.enough_controls()
    if not enough and _calibrating(checked.study) >= MIN_CONTROLS:
        notices.append(verdict)
    return notices + control_notices(checked.study)


def control_notices(study: Study) -> list[str]:
    controls, notices = study.controls, []
    exposures = study.benchmark.reference_set if study.benchmark else controls.negative_exposures
    alone = sum(not control.comparator for control in exposures)
    if alone and any(DESIGNS[a.design].needs_comparator for a in study.analyses.values()):
        notices.append(
            f"{alone:,} controls have no comparator, so analyses that need one skip them."
        )
    count = _calibrating(study)
    if count < MIN_CONTROLS and study.questions:
        notices.append(
            f"The study has {count} negative controls. Calibration takes at least {MIN_CONTROLS}, "
            "and 50 to 100 are usual; without it no question passes its diagnostics."
        )
    return notices


def _calibrating(study: Study) -> int:
    controls = study.controls
    of_exposures = study.calibrates_on_exposures
    return len(controls.negative_exposures if of_exposures else controls.negative_outcomes)


def _first_of(ids: list[int]) -> str:
    return ", ".join(map(str, ids[:10])) + " and more" * (len(ids) > 10)
