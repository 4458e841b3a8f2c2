"""Every fault of a study and its CDM, and warnings about a sound one, before any work is done."""

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike

import pandas as pd

from ohdsi_lite.cdm.checks import data_findings, describe
from ohdsi_lite.cdm.cohorts.build import build_cohorts
from ohdsi_lite.cdm.cohorts.checks import (
    EMERGENCY_AND_INPATIENT,
    Gap,
    LeftOut,
    Unbuildable,
    definition_faults,
    remarks,
)
from ohdsi_lite.cdm.cohorts.definitions import CohortDefinition
from ohdsi_lite.cdm.cohorts.linking import with_inputs
from ohdsi_lite.cdm.covariates.values import unit_findings
from ohdsi_lite.cdm.reading_ahead import read_ahead, read_exposures_ahead
from ohdsi_lite.cdm.source import Cdm
from ohdsi_lite.cdm.vocabulary import look_up
from ohdsi_lite.cdm.warehouse.extent import cut_remarks
from ohdsi_lite.controls import checks as control_checks
from ohdsi_lite.controls.hierarchy import overlapping_cohorts, overlaps
from ohdsi_lite.designs import DESIGNS
from ohdsi_lite.errors import InputError
from ohdsi_lite.incidence.settings import incidence_notices
from ohdsi_lite.io.progress import Progress
from ohdsi_lite.run.copies import require_enough
from ohdsi_lite.run.sites import Site, locate
from ohdsi_lite.stats.calibration.fit import MIN_CONTROLS
from ohdsi_lite.store.tables import Tables
from ohdsi_lite.study.model import Benchmark, Study
from ohdsi_lite.study.plan import Plan, too_small
from ohdsi_lite.study.questions import QuestionSettings
from ohdsi_lite.study.reading import CheckInputs, Draft
from ohdsi_lite.study.subgroups import as_stored, unpaired_notices


@dataclass(frozen=True)
class CdmChecks:
    """A sound study, and what its CDM says about it."""

    study: Study
    tables: Tables

    @property
    def concept_names(self) -> dict[int, str]:
        concepts = self.tables["concepts"]
        return dict(zip(concepts.concept_id.tolist(), concepts.concept_name, strict=True))

    @property
    def persons(self) -> dict[str, int]:
        sizes = self.tables["sizes"]
        return dict(zip(sizes.cohort, sizes.persons.tolist(), strict=True))

    def skipped(self) -> list[QuestionSettings]:
        persons = self.persons
        return [question for question in self.study.questions if too_small(question, persons)]

    def plan(self) -> Plan:
        if 0 < len(self.skipped()) == len(self.study.questions):
            raise InputError(
                "questions: each has an arm with fewer people here than its min_arm_size, so there "
                "is nothing to estimate. `ohdsi-lite check` gives the size of each cohort."
            )
        left_out = {*self.tables["overlaps"].concept_id, *self.tables["named_overlaps"].control}
        return Plan(
            self.study,
            self.concept_names,
            left_out,
            control_checks.clusters(self.tables["controls"]),
            self.persons,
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
    if any(each.is_plain for each in draft.cohorts.values()):
        raise InputError([*draft.faults, "This needs a CDM, and the study is for plain tables."])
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
            require_enough(cdm, draft)
            tables = examine(cdm, draft.check_inputs()) | examine_records(cdm)
            return CdmChecks(draft.finish(), tables)
    except InputError as error:
        raise InputError([*draft.faults, *error.faults]) from None


_LISTED = 10
OUTCOME_DOMAINS = ("Condition", "Observation", "Procedure", "Measurement", "Device", "Drug")


def examine_records(cdm: Cdm) -> Tables:
    """What holds whatever the study."""
    return {"findings": data_findings(cdm)}


def examine(cdm: Cdm, asked: CheckInputs) -> Tables:
    """Raises the faults that only the CDM can show."""
    controls = _control_definitions(asked)
    definitions = [*asked.cohorts.values(), *controls.values()]
    mentioned = set(asked.excluded).union(*(each.concept_ids() for each in definitions))
    if asked.benchmark:
        mentioned |= reference_concepts(asked.benchmark)
    read_ahead(cdm, mentioned, definitions)
    concepts = look_up(cdm, sorted(mentioned))
    if EMERGENCY_AND_INPATIENT in mentioned.difference(concepts.concept_id):
        name = "Emergency Room and Inpatient Visit"
        concepts.loc[len(concepts)] = [EMERGENCY_AND_INPATIENT, name, "Visit", "S"]

    labelled = {f"cohorts.{name}": cohort for name, cohort in asked.cohorts.items()}
    of_values = [said for each in asked.values.items() for said in unit_findings(cdm, *each)]
    found = definition_faults(cdm, labelled | controls)
    faults, gaps = _sorted_out(found + [f for f in of_values if isinstance(f, Gap)], asked)
    sizes, steps = _sizes(cdm, _buildable(asked.cohorts, faults))
    faults += _partial(gaps, asked.cohorts, sizes)
    if asked.benchmark:
        faults += _reference_set_faults(asked.benchmark, concepts)
    if faults:
        raise InputError(faults)
    arms = [asked.cohorts[name] for name in sorted({*asked.targets, *asked.comparators})]
    read_exposures_ahead(cdm, arms)
    drugs = [c for control in asked.exposure_controls for c in control.target + control.comparator]
    shared = [
        *overlaps(cdm, asked.outcome_controls, {n: asked.cohorts[n] for n in asked.outcomes}),
        *overlaps(cdm, drugs, {n: asked.cohorts[n] for n in asked.targets + asked.comparators}),
    ]
    named = {name: asked.cohorts[name] for name in asked.named_controls}
    sharing = dict(overlapping_cohorts(cdm, named, {n: asked.cohorts[n] for n in asked.outcomes}))
    used = {name: each for name, each in named.items() if name not in sharing}
    of_concepts = [concept for each in used.values() if (concept := each.sole_concept)]
    recorded = set(sizes.cohort[sizes.persons > 0])
    said = [f"The cohort {n} {r}" for n, each in asked.cohorts.items() for r in remarks(cdm, each)]
    said += [each for each in of_values if not isinstance(each, Gap)] + cut_remarks(cdm)
    if absent := sorted(set(asked.excluded).difference(concepts.concept_id)):
        said.append(
            "covariates.exclude names concepts that are not in this CDM's vocabulary, "
            f"and so leave nothing out: {_first_of(absent)}."
        )
    return {
        "remarks": pd.DataFrame({"remark": said}, dtype=object),
        "gaps": pd.DataFrame({"gap": [gap.rsplit(". ", 1)[0] for gap in gaps]}, dtype=object),
        "cdm": describe(cdm),
        "concepts": concepts,
        "sizes": sizes,
        "cohort_steps": steps,
        "overlaps": pd.DataFrame(shared, columns=["concept_id", "cohort"]),
        "named_overlaps": pd.DataFrame(
            sharing.items(), columns=["control", "cohort"], dtype=object
        ),
        "controls": control_checks.inspect_controls(
            cdm,
            list(dict.fromkeys([*asked.outcome_controls, *of_concepts])),
            asked.exposure_controls,
            arms=arms,
            study_outcomes=[asked.cohorts[name] for name in asked.outcomes],
            left_out={concept for concept, _ in shared},
            other_outcomes=sum(not each.sole_concept and n in recorded for n, each in used.items()),
        ),
    }


def _sorted_out(found: list[str], asked: CheckInputs) -> tuple[list[str], list[str]]:
    """The faults that stop the study, and those that show only what this CDM lacks.

    Controls, packages and numbered cohorts are written for many sites. In any other list an
    unknown concept is more likely a slip, which would leave a cohort partial.
    """
    controls = tuple(f"cohorts.{name}:" for name in asked.named_controls)
    shared = ("controls.", *controls, *(f"cohorts.{name}:" for name in asked.numbered))
    controls += ("controls.",) * asked.packaged
    faults: list[str] = []
    gaps: list[str] = []
    for fault in found:
        if isinstance(fault, Gap | LeftOut):
            lacking = asked.packaged or fault.startswith(shared)
        else:
            lacking = fault.startswith(controls) and not isinstance(fault, Unbuildable)
        (gaps if lacking else faults).append(fault)
    return faults, gaps


def _partial(
    gaps: list[str], cohorts: dict[str, CohortDefinition], sizes: pd.DataFrame
) -> list[str]:
    """A cohort that has people without a table that it rests on may have the wrong ones."""
    left_out = [gap for gap in gaps if isinstance(gap, LeftOut)]
    if not left_out:
        return []
    needed = with_inputs(sizes.cohort[sizes.persons > 0], cohorts)
    labels = tuple(f"cohorts.{name}:" for name in needed)
    return [gap for gap in left_out if gap.startswith(labels)]


def _buildable(
    cohorts: dict[str, CohortDefinition], faults: list[str]
) -> dict[str, CohortDefinition]:
    """Those without a fault. A subset adds none of its own, so it can wait until none is left."""
    return {
        name: cohort
        for name, cohort in cohorts.items()
        if not (faults and cohort.subset_of)
        and not any(fault.startswith(f"cohorts.{name}:") for fault in faults)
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
        labels = {task.exposure.id: task.exposure.shown for task in plan.tasks}
        for (exposure, message), rows in tables["notice"].groupby(["exposure_id", "message"]):
            notices.append(f"{labels[exposure]} ({', '.join(rows.analysis)}): {message}")
    return notices


def study_notices(checked: CdmChecks) -> list[str]:
    names = checked.concept_names
    controls, fate = checked.study.controls, "is left out"
    kept = "is studied as an outcome, so it is blinded and calibrates nothing"
    fates = dict.fromkeys(
        checked.study.negative_outcomes(), kept if controls.overlapping == "as_outcome" else fate
    )
    notices = [
        f"The negative control {names[row.concept_id]} ({row.concept_id}) "
        f"{fates.get(row.concept_id, fate)}: "
        f"it shares concepts with the cohort {row.cohort}."
        for row in checked.tables["overlaps"].itertuples()
    ]
    notices += [
        f"The negative control {row.control} {fates.get(row.control, fate)}: "
        f"it shares concepts with the cohort {row.cohort}."
        for row in checked.tables["named_overlaps"].itertuples()
    ]
    notices += _at_most(
        [f"{gap}. The study runs all the same." for gap in checked.tables["gaps"].gap]
    )
    sizes, blinded = checked.tables["sizes"], checked.study.blinded_cohorts()
    if telling := sorted(blinded):
        notices.append(
            "The size of a subset that tells how often an outcome follows an exposure is not shown "
            f"until those questions are unblinded: {_first_of(telling)}."
        )
    called = {name: each.label or name for name, each in checked.study.cohorts.items()}
    unsaid = blinded.union(checked.study.named_controls())
    if empty := [called[name] for name in sizes.cohort[sizes.persons == 0] if name not in unsaid]:
        which = "the cohort" if len(empty) == 1 else f"{len(empty):,} cohorts:"
        data = "these tables" if checked.study.is_plain else "this CDM"
        notices.append(
            f"Nobody in {data} is in {which} {_first_of(empty)}. "
            "A question about an empty cohort is not estimable. Check its definition."
        )
    notices += list(checked.tables["remarks"].remark)
    if skipped := [" against ".join(question.arms) for question in checked.skipped()]:
        notices.append(
            f"Skipped, since an arm has fewer people than min_arm_size: {_first_of(skipped)}."
        )
    benchmark = checked.study.benchmark
    if benchmark and (unknown := sorted(reference_concepts(benchmark).difference(names))):
        notices.append(
            f"{len(unknown):,} concepts of the reference set are not in this CDM's vocabulary, "
            f"so their controls cannot be estimated: {_first_of(unknown)}."
        )
    partial = []
    for name in sizes.cohort:
        # What a list lacks has been said. Concept sets are written for many sites.
        cohort = checked.study.cohorts[name]
        if absent := sorted(set(cohort.concept_ids()).difference(names, cohort.listed_ids())):
            partial.append(
                f"The cohort {called[name]} names concepts that are not in this CDM's vocabulary, "
                f"and so find nothing: {_first_of(absent)}."
            )
    notices += _at_most(partial)
    notices += control_checks.warnings(checked.tables["controls"], names | _plain_controls(checked))
    enough, verdict = checked.enough_controls()
    if not enough and _calibrating(checked.study) >= MIN_CONTROLS:
        notices.append(verdict)
    return notices + control_notices(checked.study)


def _plain_controls(checked: CdmChecks) -> dict[int, str]:
    """On plain tables, controls are numbered in their order."""
    return dict(enumerate(checked.study.named_controls(), 1)) if checked.study.is_plain else {}


def control_notices(study: Study) -> list[str]:
    controls, notices = study.controls, incidence_notices(study.incidence)
    exposures = study.benchmark.reference_set if study.benchmark else controls.negative_exposures
    alone = sum(not control.comparator for control in exposures)
    if alone and any(DESIGNS[a.design].needs_comparator for a in study.analyses.values()):
        notices.append(
            f"{alone:,} controls have no comparator, so analyses that need one skip them."
        )
    count = _calibrating(study)
    if count < MIN_CONTROLS and study.questions:
        own = any(question.negative_outcomes is not None for question in study.questions)
        notices.append(
            f"{'A question' if own else 'The study'} has {count} negative controls. "
            f"Calibration takes at least {MIN_CONTROLS}, "
            "and 50 to 100 are usual; without it no question passes its diagnostics."
        )
    return notices + unpaired_notices(as_stored(study.subgroups))


def _calibrating(study: Study) -> int:
    """The number of controls of the question that has fewest."""
    if study.calibrates_on_exposures:
        return len(study.controls.negative_exposures)
    return min((len(study.controls_of(question)) for question in study.questions), default=0)


def _at_most(notices: list[str]) -> list[str]:
    """A published study can give hundreds of one kind, which would bury the others."""
    more = len(notices) - _LISTED
    return notices[:_LISTED] + [f"There are {more:,} more notices of that kind."] * (more > 0)


def _first_of(ids: Sequence[int | str]) -> str:
    return ", ".join(map(str, ids[:_LISTED])) + " and more" * (len(ids) > _LISTED)
