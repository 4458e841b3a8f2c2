"""The windows that an analysis looks at, around its day 0, as its design declares them."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from ohdsi_lite.cdm.covariates.catalogue import TERMS
from ohdsi_lite.cdm.covariates.settings import CovariateSettings
from ohdsi_lite.designs.settings import OBSERVATION_END, Moment
from ohdsi_lite.designs.words import StoredSettings
from ohdsi_lite.io.settings import MAX_DAYS

# Anchors beside those of the settings. The second is a day before day 0 that differs by person.
OBSERVATION_START, VARYING = "observation_start", "varying"
FIRST_OBSERVED, LAST_OBSERVED = Moment(OBSERVATION_START, 0), Moment(OBSERVATION_END, 0)
FIRST_EXPOSURE_DAY = "the first day of exposure"

Purpose = Literal["eligibility", "covariates", "reference", "at risk", "other"]
_TERM_NAMES = {
    "AnyTimePrior": "any time before",
    "LongTerm": "long term",
    "MediumTerm": "medium term",
    "ShortTerm": "short term",
    "Overlapping": "in progress",
}


class Stretch(NamedTuple):
    purpose: Purpose
    name: str
    first: Moment
    last: Moment


class Timeline(NamedTuple):
    day_zero: str  # such as "the first day of exposure"
    stretches: list[Stretch]


def day(number: int) -> Moment:
    return FIRST_OBSERVED if number <= -MAX_DAYS else Moment("start", number)


def between_ends(purpose: Purpose, name: str, ends: StoredSettings) -> Stretch:
    """`ends` is a window of the settings."""
    return Stretch(purpose, name, Moment.parse(ends["start"]), Moment.parse(ends["end"]))


def washout(days: int) -> list[Stretch]:
    return [Stretch("eligibility", "Continuously observed", day(-days), day(0))] * bool(days)


def first_only(settings: StoredSettings, what: str) -> list[Stretch]:
    earlier = Stretch("eligibility", f"No earlier {what}", FIRST_OBSERVED, day(-1))
    return [earlier] * settings[f"first_{what}_only"]


def look_backs(stored: StoredSettings) -> Iterator[Stretch]:
    """Of an analysis's `covariates`."""
    settings = CovariateSettings.model_validate(stored)
    if settings.columns is not None:  # Plain tables do not say when theirs were measured.
        return
    used = {TERMS[each] for each in settings.built & TERMS.keys()}
    for term in sorted(used, key=lambda each: (-settings.days(each), each)):
        ends = day(-settings.days(term)), day(-settings.gap_days)
        yield Stretch("covariates", f"Covariates, {_TERM_NAMES[term]}", *ends)
    for first, last in sorted({(-each.days, -each.gap_days) for each in settings.cohorts}):
        yield Stretch("covariates", "Covariates from cohorts", day(first), day(last))
    for first, last in sorted({(-each.days, -each.gap_days) for each in settings.values.values()}):
        yield Stretch("covariates", "Measurements' values", day(first), day(last))
