"""Warnings about a study that is sound enough to run."""

from ohdsi_lite.controls import checks as soundness
from ohdsi_lite.designs import DESIGNS
from ohdsi_lite.run.checking import Checked
from ohdsi_lite.run.examining import reference_concepts
from ohdsi_lite.stats.calibration.fit import MIN_CONTROLS
from ohdsi_lite.store.tables import Tables
from ohdsi_lite.study.model import Study
from ohdsi_lite.study.plan import Plan


def run_notices(checked: Checked, plan: Plan, tables: Tables) -> list[str]:
    """Each message once, with the analyses that it is about."""
    notices = study_notices(checked)
    if "notice" in tables and not checked.study.benchmark:  # there, they are reasons of controls
        labels = {task.exposure.id: task.exposure.label for task in plan.tasks}
        for (exposure, message), rows in tables["notice"].groupby(["exposure_id", "message"]):
            notices.append(f"{labels[exposure]} ({', '.join(rows.analysis)}): {message}")
    return notices


def study_notices(checked: Checked) -> list[str]:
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
    notices += soundness.warnings(checked.tables["controls"], names)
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
