"""Checking a study, and saying what it does."""

import json
from collections.abc import Iterator
from os import PathLike
from typing import Any

import pandas as pd

from ohdsi_lite.cdm.checks import EMPTY_TABLE
from ohdsi_lite.designs import describe_analysis, estimand_of
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.progress import Progress, watching
from ohdsi_lite.io.table import Source
from ohdsi_lite.plain.checks import examine_tables
from ohdsi_lite.report.blocks import Block, Heading, Shown
from ohdsi_lite.report.formats import listing
from ohdsi_lite.run.checking import CdmChecks, check, control_notices, site_for, study_notices
from ohdsi_lite.run.on_tables import GivenTables
from ohdsi_lite.store.tables import records
from ohdsi_lite.study.methods_text import question_particulars, with_labels
from ohdsi_lite.study.model import Study
from ohdsi_lite.study.questions import QuestionSettings
from ohdsi_lite.study.reading import Draft, GivenStudy, read_study
from ohdsi_lite.study.subgroups import as_stored, describe_subgroup, references

_MOST_LISTED = 20


class CheckedStudy(Shown):
    """A study without faults, which shows itself in plain words.

    Attributes:
        protocol_hash: Names the protocol. Any edit that could change a result changes it.
        warnings: What does not stop the study, but should be read.
        cohorts: Each cohort's name, description and, if a CDM was named, persons.

    Example:
        >>> check_study("study.toml", cdm="cdm").cohorts
    """

    def __init__(self, study: Study, checked: CdmChecks | None, about: dict[str, Any]) -> None:
        """`about` is what a specification's translation has to say."""
        words, translating = _in_words(study, checked), about.get("warnings", [])
        self._words = words = words | about | {"warnings": translating + words["warnings"]}
        # For the protocol, which may name concepts but says nothing of a site's people.
        self.study, self.concept_names = study, checked.concept_names if checked else {}
        self.file_warnings: list[str] = translating + control_notices(study)
        self.protocol_hash: str = words["protocol_hash"]
        self.warnings: list[str] = words["warnings"]
        self.cohorts = pd.DataFrame(words["cohorts"], columns=["name", "description", "persons"])

    def as_record(self) -> dict[str, Any]:
        """What `check --json` prints."""
        return self._words

    def _blocks(self) -> Iterator[Block]:
        yield Heading(self._words["title"])
        yield closing_words(self._words, "Give cdm")
        for heading, lines in sections(self._words).items():
            yield Heading(heading)
            yield from (part for line in lines for part in line.split("\n"))


def check_study(
    study: GivenStudy,
    *,
    cdm: str | PathLike[str] | None = None,
    people: Source | None = None,
    events: Source | None = None,
    codes: Source | None = None,
    site: str | PathLike[str] | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> CheckedStudy:
    """Say what a study does, or raise InputError with all its faults.

    Args:
        study: A study file, a package, a Strategus specification, or a dict with their content.
        cdm: As for `run_study`. Without it or `site`, concepts and cohorts are not checked.
        people: As for `run_study`, in place of a CDM.
        events: With `people`.
        codes: With `people`.
        site: A site file, which may name the CDM in place of `cdm`.
        threads: How many the CDM's engine may use.
        progress: Is told of each stage. By default only a notebook shows them.

    Returns:
        The study in plain words, with its warnings.

    Example:
        >>> check_study("study.toml", cdm="cdm").warnings
    """
    draft, given = read_study(study), GivenTables(people, events, codes)
    if given.are_for(draft) and (given or cdm is not None):
        asked = given.study_of(draft, cdm)
        found = examine_tables(given.read(asked), asked, packaged=draft.packaged)
        return CheckedStudy(asked, CdmChecks(asked, found), {})
    if given.are_for(draft):
        return CheckedStudy(draft.finish(), None, {})
    if not (translated := draft.translated):
        return CheckedStudy(*_checked(draft, cdm, site, threads, progress), {})
    about = translated.as_record()
    said = about | {"warnings": translated.warnings}
    try:
        if translated.is_empty and translated.not_run and not translated.faults:
            return CheckedStudy(Study(title="Strategus specification"), None, said)
        return CheckedStudy(*_checked(draft, cdm, site, threads, progress), said)
    except InputError as error:
        error.about = about
        raise


def _checked(
    draft: Draft,
    cdm: str | PathLike[str] | None,
    site: str | PathLike[str] | None,
    threads: int | None,
    progress: Progress | None,
) -> tuple[Study, CdmChecks | None]:
    if cdm is None and site is None:
        return draft.finish(), None
    with watching(progress) as shown:
        where = site_for(draft, cdm, site, threads, shown)
        with shown.stage("Checking the study against the CDM"):
            checked = check(draft, where)
    return checked.study, checked


def _in_words(study: Study, checked: CdmChecks | None) -> dict[str, Any]:
    """`checked` is None where no CDM was named."""
    names = checked.concept_names if checked else {}
    persons = checked.tables["sizes"].set_index("cohort").persons.to_dict() if checked else {}
    cdm = checked.tables["cdm"].drop(columns=["first_day", "last_day"]) if checked else None
    pairs = study.benchmark.reference_set if study.benchmark else []
    steps = records(checked.tables["cohort_steps"]) if checked else []
    for name in study.blinded_cohorts():
        persons.pop(name, None)
    enough, verdict = checked.enough_controls() if checked and study.questions else (None, None)
    stored = json.loads(study.to_json())["analyses"]
    against = references(as_stored(study.subgroups))
    return {
        "faults": [],
        "on_tables": study.is_plain,
        "title": study.title,
        "protocol_hash": study.protocol_hash,
        "cdm": None if cdm is None else records(cdm)[0],
        "cohorts": [
            {
                "name": name,
                "label": cohort.label,
                "description": cohort.describe(names),
                "persons": persons.get(name),
                "steps": [
                    {key: step[key] for key in ("description", "entries", "persons")}
                    for step in steps
                    if step["cohort"] == name and name in persons
                ],
            }
            for name, cohort in study.cohorts.items()
        ],
        "questions": [_asked(study, question) for question in study.questions],
        "negative_controls": len(study.negative_outcomes())
        + len(study.controls.negative_exposures)
        + sum(not pair.believed_effect for pair in pairs),
        "enough_controls": enough,
        "control_verdict": verdict,
        "positive_effect_sizes": study.controls.positive_effect_sizes,
        "analyses": [
            {
                "name": name,
                "label": settings.label,
                "description": describe_analysis(settings),
                "primary": settings.primary,
                "estimand": estimand_of(name, stored).describe(),
            }
            for name, settings in study.analyses.items()
        ],
        "subgroups": [
            {"name": name, "description": describe_subgroup(each), "reference": against.get(name)}
            for name, each in as_stored(study.subgroups).items()
        ],
        "surveillance": study.surveillance.in_words() if study.surveillance else None,
        "predictions": [
            {
                "name": name,
                "description": asked.describe(),
                "predictors": {key: each.describe() for key, each in asked.predictors.items()},
            }
            for name, asked in study.predictions.items()
        ],
        "incidence": [
            {"name": name, "description": asked.describe(), "combinations": asked.combinations}
            for name, asked in study.incidence.items()
        ],
        "data_findings": records(checked.tables["findings"]) if checked else [],
        "warnings": study_notices(checked) if checked else control_notices(study),
    }


def _asked(study: Study, question: QuestionSettings) -> dict[str, Any]:
    answering = [name for name, each in study.analyses.items() if question.answered_by(name, each)]
    stored = question.model_dump(exclude_none=True)
    if len(answering) < len(study.analyses):
        stored["analyses"] = answering
    particulars = " ".join(question_particulars(stored))
    return question.model_dump() | {"analyses": answering, "particulars": particulars}


def _about_question(question: dict[str, Any]) -> Iterator[str]:
    against = f", against {question['comparator']}," if question["comparator"] else ""
    opening = f"In people with {question['nesting']}, does" if question["nesting"] else "Does"
    asks = f"{opening} {question['target']}{against} change the risk of"
    if not (question["label"] or question["particulars"]):
        yield from (f"{asks} {outcome}?" for outcome in question["outcomes"])
        return
    label = f"{question['label']}: " if question["label"] else ""
    outcomes = listing(question["outcomes"] or ["the controls"])
    yield f"{label}{asks} {outcomes}? {question['particulars']}".rstrip()


def _about_cohort(cohort: dict[str, Any]) -> str:
    """A sentence, then the lines of its query and its steps, if it has any."""
    sentence, *query = cohort["description"].split("\n")
    size = "" if cohort["persons"] is None else f" {cohort['persons']:,} people."
    steps = [
        f"{step['description']}: {step['entries']:,} entries, {step['persons']:,} people."
        for step in cohort["steps"]
    ]
    label = f" ({cohort['label']})" * bool(cohort["label"])
    return "\n".join([f"{cohort['name']}{label}: {sentence}{size}", *query, *steps])


def _about_finding(finding: dict[str, Any]) -> str:
    rows = "" if finding["check"] == EMPTY_TABLE else f"; affects {finding['rows']:,} rows"
    return f"{finding['check']} ({finding['table']}{rows}). {finding['rule']}"


def _about_answers(analyses: list[dict[str, Any]]) -> list[str]:
    """Which analyses answer together, where there is more than one."""
    names: dict[str, list[str]] = {}
    for each in analyses:
        names.setdefault(each["estimand"], []).append(each["name"] + " (primary)" * each["primary"])
    return [f"From {', '.join(own)}: {text}" for text, own in names.items() if analyses[1:]]


def _about_specification(words: dict[str, Any]) -> list[str]:
    counts = (
        "Cohorts: {cohorts:,}. Subsets: {subsets:,}. Negative controls: {negative_controls:,}. "
        "Comparisons: {comparisons:,}. Their analyses: {cm_analyses:,}."
    )
    not_run = f"Not run: {', '.join(words['not_run'])}."
    return [counts.format(**words["counts"])] + [not_run] * bool(words["not_run"])


def sections(words: dict[str, Any]) -> dict[str, list[str]]:
    """Paragraphs by heading. The lines after a paragraph's first are to be shown as they are."""
    sizes = ", ".join(f"{size:g}" for size in words["positive_effect_sizes"])
    positives = f"positive controls with true ratios of {sizes}" if sizes else "no positive ones"
    labels = {each["name"]: each["label"] for each in words["cohorts"] if each["label"]}
    questions = [with_labels(each, labels) for each in words["questions"]]
    found = {
        "Data" if words["on_tables"] else "CDM": [
            f"{cdm['name']}: {cdm['persons']:,} people." for cdm in [words["cdm"]] if cdm
        ],
        "Cohorts": [_about_cohort(cohort) for cohort in words["cohorts"]],
        "Questions": [line for each in questions for line in _about_question(each)],
        "Controls": [f"{words['negative_controls']} negative controls, and {positives}."]
        + ([words["control_verdict"]] if words["enough_controls"] else []),
        "Analyses": [
            each["name"] + f" ({each['label']})" * bool(each["label"]) + f": {each['description']}"
            for each in words["analyses"]
        ],
        "Subgroups": [
            f"{each['name']}: {each['description']}."
            + f" Tested for interaction against {each['reference']}." * bool(each["reference"])
            for each in words["subgroups"]
        ],
        "Surveillance": [words["surveillance"]] if words["surveillance"] else [],
        "Answers": _about_answers(words["analyses"]),
        "Risk models": [
            line
            for each in words["predictions"]
            for line in (
                f"{each['name']}: {each['description']}",
                *(f"- {name}: {source}" for name, source in each["predictors"].items()),
            )
        ],
        "Incidence": [f"{each['name']}: {each['description']}" for each in words["incidence"]],
        "In the data": [_about_finding(each) for each in words["data_findings"]],
        "Specification": _about_specification(words) if "counts" in words else [],
        "Warnings": words["warnings"],
    }
    # A specification may have hundreds, which would bury its warnings.
    for heading in ("Cohorts", "Questions") if "counts" in words else ():
        if (more := len(found[heading]) - _MOST_LISTED) > 1:
            found[heading][_MOST_LISTED:] = [f"And {more:,} more, which check --json lists."]
    if not words["analyses"]:
        del found["Controls"]
    return {heading: lines for heading, lines in found.items() if lines}


def closing_words(words: dict[str, Any], how_to_name_cdm: str) -> str:
    if words["cdm"]:
        return "No faults."
    if words["on_tables"]:
        return (
            "No faults in the file. It is for plain tables: give people and events to check them."
        )
    return f"No faults in the file. {how_to_name_cdm} to check its concepts and cohorts."
