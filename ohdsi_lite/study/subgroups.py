"""The `[subgroups]` table: who is in each, which are set against each other, and its faults."""

import math
from collections.abc import Collection, Iterator, Mapping
from datetime import date
from typing import Annotated, Self

from pydantic import Field, model_validator

from ohdsi_lite.cdm.covariates.settings import CovariateId
from ohdsi_lite.designs import DESIGNS
from ohdsi_lite.designs.settings import Age, AnalysisSettings, Sex, between, require_order
from ohdsi_lite.designs.words import StoredSettings
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.settings import Date, Label, Name, Settings, number_or_name, suggest, validated
from ohdsi_lite.report.formats import listing
from ohdsi_lite.report.labels import cohort_labels
from ohdsi_lite.study.questions import Names

MAX_SUBGROUPS = 50
# An analysis has these too, so any design can honour them.
RESTRICTIONS = ("sex", "min_age", "max_age", "study_start", "study_end")
_TRAITS = ("covariate", "without_covariate", "cohort", "without_cohort")
Covariate = Annotated[CovariateId | Name, number_or_name(CovariateId)]


class SubgroupSettings(Settings):
    sex: Sex | None = None
    """Only people of this sex."""
    min_age: Age | None = None
    """The youngest age, in whole years."""
    max_age: Age | None = None
    """The oldest age, in whole years."""
    study_start: Date | None = None
    """The first date."""
    study_end: Date | None = None
    """The last date."""
    covariate: Covariate | None = None
    """In a design with a comparator, only people who have this baseline covariate: its id, or on
    plain tables a flag or level such as "smoking: current". A missing value counts as not having
    it."""
    without_covariate: Covariate | None = None
    """Only people who lack this baseline covariate."""
    cohort: Name | None = None
    """In a design with a comparator, only people who are in this cohort on day 0, by the rule for
    nesting. A blinded outcome is refused."""
    without_cohort: Name | None = None
    """Only people who are not in this cohort on day 0."""
    analyses: Names | None = None
    """The analyses that study it; by default all."""
    label: Label | None = None
    """Text to show in place of its name. It is no part of the protocol hash."""

    @model_validator(mode="after")
    def _can_hold_somebody(self) -> Self:
        if all(getattr(self, key) is None for key in (*RESTRICTIONS, *_TRAITS)):
            raise ValueError('say who is in it, as in { sex = "female" } or { min_age = 65 }')
        require_order(self)
        for key in ("covariate", "cohort"):
            if getattr(self, key) and getattr(self, key) == getattr(self, f"without_{key}"):
                raise ValueError(f"{key} and without_{key} are the same. Remove one")
        return self

    def cohort_names(self) -> list[str]:
        return [name for name in (self.cohort, self.without_cohort) if name]

    def studied_by(self, analysis: str) -> bool:
        return self.analyses is None or analysis in self.analyses

    def narrowed(self, settings: AnalysisSettings) -> AnalysisSettings | None:
        """The analysis under its own restrictions and these, or None if they leave nobody."""
        if len({self.sex, settings.sex} - {None}) > 1:
            return None
        both = {}
        for key, tighter in zip(RESTRICTIONS, (max, max, min, max, min), strict=True):
            given = [getattr(each, key) for each in (self, settings)]
            both[key] = tighter((value for value in given if value is not None), default=None)
        narrowed = settings.model_copy(update=both)
        try:
            require_order(narrowed)
        except ValueError:
            return None
        return narrowed


class _Stored(Settings):
    subgroups: Annotated[dict[Name, SubgroupSettings], Field(max_length=MAX_SUBGROUPS)]


def subgroup_faults(
    subgroups: Mapping[str, SubgroupSettings],
    analyses: Mapping[str, AnalysisSettings],
    cohorts: Collection[str],
    blinded: Collection[str],
) -> Iterator[str]:
    """`blinded` are the cohorts whose members would count a blinded question's events."""
    firsts: dict[str, str] = {}
    for name, subgroup in subgroups.items():
        where = f"subgroups.{name}"
        if (first := firsts.setdefault(subgroup.model_dump_json(exclude={"label"}), name)) != name:
            yield f"{where}: it is the same as {first}. Keep one."
        for cohort in subgroup.cohort_names():
            if cohort not in cohorts:
                yield f"{where}: there is no cohort {cohort!r}. {suggest(cohort, cohorts)}"
            elif cohort in blinded:
                yield (
                    f"{where}: its size would count events of {cohort} by arm, which a question "
                    "keeps blinded. For a history of the outcome, use covariate."
                )
        for unknown in (each for each in subgroup.analyses or () if each not in analyses):
            yield f"{where}.analyses: there is no {unknown!r}. {suggest(unknown, analyses)}"
        advice = "Give the subgroup an `analyses` list without it."
        for analysis, settings in analyses.items():
            if not (subgroup.studied_by(analysis) and settings.design in DESIGNS):
                continue
            if subgroup.narrowed(settings) is None:
                yield f"{where}: the analysis {analysis} studies nobody in it. {advice}"
            if not DESIGNS[settings.design].of_subgroup:
                yield from (
                    f"{where}.{key}: the analysis {analysis} has no one day 0 on which to judge "
                    f"it, as its design is {settings.design}. {advice}"
                    for key in _TRAITS
                    if getattr(subgroup, key)
                )


def stored_subgroups(protocol: StoredSettings) -> dict[str, StoredSettings]:
    """Those of a protocol that another site wrote."""
    faults: list[str] = []
    if not (known := validated(_Stored, {"subgroups": protocol.get("subgroups", {})}, "", faults)):
        raise InputError(f"The bundles' subgroups cannot be read: {faults[0]} Upgrade ohdsi-lite.")
    return as_stored(known.subgroups)


def as_stored(subgroups: Mapping[str, SubgroupSettings]) -> dict[str, StoredSettings]:
    return {n: each.model_dump(mode="json", exclude_none=True) for n, each in subgroups.items()}


def references(subgroups: Mapping[str, StoredSettings]) -> dict[str, str]:
    """For each subgroup that has one, the lowest of those that differ from it in one respect and
    share nobody with it: men, the youngest, the earliest, or those without."""
    ranges = {name: _ranges(each) for name, each in subgroups.items()}
    found = {}
    for name, own in ranges.items():
        below = [
            (list(own).index(differing[0]), other[differing[0]], rival)
            for rival, other in ranges.items()
            if other.keys() == own.keys()
            and len(differing := [key for key in own if own[key] != other[key]]) == 1
            and other[differing[0]][1] < own[differing[0]][0]
        ]
        if below:
            found[name] = min(below)[2]
    return found


def _ranges(subgroup: StoredSettings) -> dict[str, tuple[float, float]]:
    ranges: dict[str, tuple[float, float]] = {}
    if sex := subgroup.get("sex"):
        ranges["sex"] = (sex == "female", sex == "female")
    for low, high in (RESTRICTIONS[1:3], RESTRICTIONS[3:]):
        ends = {
            key: date.fromisoformat(value).toordinal() if isinstance(value, str) else value
            for key in (low, high)
            if (value := subgroup.get(key)) is not None
        }
        if ends:
            ranges[low] = (ends.get(low, -math.inf), ends.get(high, math.inf))
    for key in (key for key in _TRAITS if subgroup.get(key)):
        kind = key.removeprefix("without_")
        ranges[f"{kind} {subgroup[key]}"] = (kind == key, kind == key)
    return ranges


def describe_subgroup(subgroup: StoredSettings) -> str:
    """Such as "women aged from 65"."""
    who = {"male": "men", "female": "women"}.get(subgroup.get("sex", ""), "people")
    leads = ("with covariate", "without covariate", "in the cohort", "not in the cohort")
    parts = [
        between(subgroup, "min_age", "max_age", "aged"),
        between(subgroup, "study_start", "study_end", "studied"),
        *(f"{lead} {subgroup[k]}" for k, lead in zip(_TRAITS, leads, strict=True) if k in subgroup),
    ]
    said = [part for part in parts if part]
    only = [f"“{name}”" for name in subgroup.get("analyses", ())]
    return (
        who + (f" {listing(said)}" if said else "") + (f", in {listing(only)} only" if only else "")
    )


def unpaired_notices(subgroups: Mapping[str, StoredSettings]) -> list[str]:
    paired = references(subgroups)
    if lone := [name for name in subgroups if name not in {*paired, *paired.values()}]:
        return [
            f"There is no test of interaction for the subgroup{'s' * bool(lone[1:])} "
            f"{listing(lone)}. For one, add a subgroup that differs in one respect and shares "
            "nobody, as men do from women."
        ]
    return []


def subgroup_methods(subgroups: Mapping[str, StoredSettings]) -> Iterator[str]:
    if not subgroups:
        return
    labels = cohort_labels({"subgroups": subgroups}, "subgroups")
    called = {name: f"“{labels.get(name, name)}”" for name in subgroups}
    named = "; ".join(f"{called[n]} ({describe_subgroup(each)})" for n, each in subgroups.items())
    pairs = [
        f"{called[name]} against {called[other]}" for name, other in references(subgroups).items()
    ]
    tested = (
        f" We tested for interaction ({'; '.join(pairs)}) by the ratio of the two ratios, "
        "calibrated on the same contrast of each negative control, and only where both were open."
    )
    yield (
        f"The questions were asked again in subgroups: {named}. Each was diagnosed on its own "
        "people, calibrated on its own negative controls, and opened only with the analysis of "
        "everyone. In a comparison of two cohorts, membership was judged on day 0, and people were "
        "adjusted within the subgroup by the propensity score of everyone or, where that failed "
        f"on balance, by a model of their own.{tested * bool(pairs)}"
    )
