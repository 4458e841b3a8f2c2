"""What a CDM says about a study's concepts, cohorts and controls."""

import pandas as pd

from ohdsi_lite.cdm.checks import data_findings, describe
from ohdsi_lite.cdm.cohorts.build import build_cohorts
from ohdsi_lite.cdm.cohorts.checks import EMERGENCY_AND_INPATIENT, Gap, definition_faults, remarks
from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.cdm.source import Cdm
from ohdsi_lite.cdm.vocabulary import look_up
from ohdsi_lite.controls import checks as soundness
from ohdsi_lite.controls.hierarchy import overlaps
from ohdsi_lite.errors import InputError
from ohdsi_lite.stats.calibration.fit import MIN_CONTROLS
from ohdsi_lite.store.tables import Tables
from ohdsi_lite.study.model import Benchmark
from ohdsi_lite.study.reading import Concepts

OUTCOME_DOMAINS = ("Condition", "Observation", "Procedure", "Measurement", "Device", "Drug")


def examine(cdm: Cdm, asked: Concepts) -> Tables:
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
        "controls": soundness.inspect_controls(
            cdm,
            asked.outcome_controls,
            asked.exposure_controls,
            arms=[asked.cohorts[name] for name in sorted({*asked.targets, *asked.comparators})],
            study_outcomes=[asked.cohorts[name] for name in asked.outcomes],
            left_out={concept for concept, _ in shared},
        ),
    }


def _control_definitions(asked: Concepts) -> dict[str, CohortDefinition]:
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
