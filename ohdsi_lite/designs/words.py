"""The words for settings that several designs have, and for what an analysis estimates.

They are made from the stored protocol, which an earlier version or another site may have written.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ohdsi_lite.core import FEW_EVENTS
from ohdsi_lite.designs.settings import OBSERVATION_END, Moment, between
from ohdsi_lite.report.formats import counted, listing

StoredSettings = Mapping[str, Any]  # a table of the protocol, without the keys that are unset
Sentences = dict[str, str]  # by topic, so that two analyses can be told apart

COMPARATOR = "the comparator"
OWN_TIME = "the same people's unexposed time"
THIN_INTERVAL = (
    "profile-likelihood interval, widened to the exact mid-p interval where fewer than "
    f"{FEW_EVENTS} events were informative."
)
_NUMBERS = (
    "Numbers entered models as linear splines with knots at five centiles, and a missing value as "
    "a covariate of its own."
)
_COVARIATES = {"scores": "comorbidity scores"}


@dataclass(frozen=True)
class Estimand:
    """In whom, against what and over which days. Analyses answer together if it reads the same."""

    restrictions: tuple[str, ...] = ()
    eligibility: tuple[str, ...] = ()
    comparator: str = ""
    time_at_risk: str = ""

    def describe(self, comparator: str | None = None) -> str:
        """`comparator` is the cohort's name, where the design has one."""
        who = ", ".join([*(self.restrictions or ["everyone"]), *self.eligibility])
        against = comparator or self.comparator
        parts = (who, against and f"compared with {against}", self.time_at_risk)
        text = "; ".join(filter(None, parts))
        return f"{text[0].upper()}{text[1:]}."

    def among(self, others: Sequence["Estimand"]) -> str:
        """What a reader must know to tell it from the question as asked, and from `others`."""
        alike = [other._terms for other in others if other.comparator == self.comparator]
        own = [term for term in self._terms if not all(term in terms for terms in alike)]
        rivals = {other.comparator for other in others} != {self.comparator}
        named = rivals and self.comparator not in ("", COMPARATOR)
        return ", ".join([*self.restrictions, *[f"against {self.comparator}"] * named, *own])

    @property
    def _terms(self) -> list[str]:
        return [term for term in (*self.eligibility, self.time_at_risk) if term]


def estimand(
    settings: StoredSettings, against: str, outcomes: str = "", bounds: str = ""
) -> Estimand:
    """`outcomes` says which count, without `first_outcome_only`. `bounds` limit time at risk."""
    sex = {"male": "men only", "female": "women only"}.get(settings.get("sex", ""))
    ages = between(settings, "min_age", "max_age", "aged")
    dates = between(settings, "study_start", "study_end", "dated")
    eligibility = (
        f"observed for {days(settings['washout_days'])} before",
        f"{'first' if settings.get('first_exposure_only') else 'all'} exposures",
        outcomes or f"{'first' if settings['first_outcome_only'] else 'all'} outcomes",
    )
    at_risk = f"at risk {window(settings['time_at_risk'])}{bounds}"
    return Estimand(tuple(filter(None, (sex, ages, dates))), eligibility, against, at_risk)


def window(ends: StoredSettings) -> str:
    return f"from {_moment(ends['start'])} to {_moment(ends['end'])}"


def own_settings(own: StoredSettings) -> str:
    """The settings that an outcome has in place of its analysis's."""
    parts = []
    if (reach := own.get("prior_outcome_days")) is not None:
        parts.append(f"looking back {days(reach)} for the outcome")
    if ends := own.get("time_at_risk"):
        said = {"start": "from", "end": "to"}
        sides = [f"{word} {_moment(ends[side])}" for side, word in said.items() if side in ends]
        parts.append(" ".join(["at risk", *sides]))
    return ", ".join(parts)


def _moment(text: str) -> str:
    anchor, offset = Moment.parse(text)
    day = f"the {'first' if anchor == 'start' else 'last'} day of exposure"
    if anchor == OBSERVATION_END:
        day = "the last day of observation"
    return f"{days(abs(offset))} {'after' if offset > 0 else 'before'} {day}" if offset else day


def days(n: int) -> str:
    return counted(n, "day")


def share(value: float) -> str:
    return f"{100 * value:g}%"


def restrictions(settings: StoredSettings, what: str) -> str:
    """`what` is the thing whose date and age are judged, such as "exposures"."""
    sex = {"male": "in males", "female": "in females"}.get(settings.get("sex", ""))
    ages = between(settings, "min_age", "max_age", "at ages", " years")
    dates = between(settings, "study_start", "study_end", "dated")
    if limits := [limit for limit in (sex, ages, dates) if limit]:
        return f"We studied only {what} {', '.join(limits)}."
    return "There was no restriction on age, sex or date."


def washout(n: int, before: str) -> str:
    if not n:
        return f"No observation was required before {before}."
    return f"People needed {days(n)} of continuous observation before {before}."


def counting(settings: StoredSettings) -> str:
    return f"We used {which(settings, 'exposure')} and {which(settings, 'outcome')}."


def which(settings: StoredSettings, what: str) -> str:
    return f"each person's first {what}" if settings[f"first_{what}_only"] else f"all {what}s"


def covariates(settings: StoredSettings) -> str:
    if "columns" in settings:
        return f"{_plain_covariates(settings)} {_NUMBERS}"
    groups = listing(_COVARIATES.get(group, group) for group in settings["include"])
    windows = f"{settings['long_term_days']:,}"
    if analyses := settings.get("analyses"):
        groups = f"FeatureExtraction's analyses {listing(map(str, sorted(set(analyses))))}"
        windows += f", {settings['medium_term_days']:,}"
    elif analyses is not None:
        groups = "no record directly"
    windows += f" and {days(settings['short_term_days'])}"
    if gap := settings.get("gap_days"):
        windows += f" that ended {days(gap)} before the index day"
    left_out = ["the study's exposures"] * settings.get("exclude_exposures", True)
    left_out += _named(settings, "exclude")
    limited = (
        f" They were limited to {listing(only)}." if (only := _named(settings, "only")) else ""
    )
    if cohorts := settings.get("cohorts"):
        limited += f" We added {counted(len(cohorts), 'covariate')} from other cohorts."
    numbers = ["age in years"] * settings.get("age", False) + [
        f"{name} (the latest value from {each['days']:,} to {days(each['gap_days'])} before, in "
        f"the unit {listing(map(str, each['units']))})"
        for name, each in settings.get("values", {}).items()
    ]
    if numbers:
        limited += f" We added {listing(numbers)}. {_NUMBERS}"
    return (
        f"Baseline covariates covered {groups}, with look-back windows of {windows}, and left out "
        f"{listing(left_out or ['only what a question named'])}.{limited}"
    )


def _plain_covariates(settings: StoredSettings) -> str:
    chosen = f"the columns {listing(settings['columns'])}" if settings["columns"] else "the columns"
    left_out = [*settings["exclude_columns"], *_named(settings, "exclude")]
    said = f"Baseline covariates were {chosen} of the table of people, and any codes"
    said += f", without {listing(left_out)}." if left_out else "."
    if only := _named(settings, "only"):
        said += f" They were limited to {listing(only)}."
    if categories := settings["categories"]:
        said += f" We took {listing(categories)} as categories."
    if trusted := settings["trusted"]:
        said += f" We did not screen {listing(trusted)} for being an id or an outcome."
    return said


def _named(settings: StoredSettings, key: str) -> list[str]:
    named = []
    if concepts := settings.get(key):
        below = " with any descendants" * settings.get(f"{key}_descendants", True)
        named.append(counted(len(concepts), "named concept") + below)
    if ids := settings.get(f"{key}_ids"):
        named.append(counted(len(ids), "named covariate"))
    return named


def ratio_within(what: str, limit: float) -> str:
    return f"a 95% interval for {what} that reached the range {1 / limit:.2g} to {limit:g}"


def window_checks(settings: StoredSettings) -> list[str]:
    return [
        ratio_within("the rate ratio before exposure", settings["max_pre_exposure_ratio"]),
        ratio_within(
            "the rate ratio at the end of observation", settings["max_end_of_observation_ratio"]
        ),
    ]
