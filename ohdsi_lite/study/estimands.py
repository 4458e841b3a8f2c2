"""What an analysis estimates: in whom, against what, and over which days.

Analyses that differ only in how they adjust or model have one estimand, and answer together. It is
read from the stored protocol, so that reports and pools need no design's code.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ohdsi_lite.io.settings import MAX_DAYS

Settings = Mapping[str, Any]  # a table of the stored protocol, without the keys that are unset

_OWN_TIME = "the same people's unexposed time"
_COMPARED_WITH = {
    "cohort_method": "the comparator",
    "sccs": _OWN_TIME,
    "self_controlled_cohort": _OWN_TIME,
    "case_crossover": _OWN_TIME,
    "case_control": "people who are not exposed",
}


@dataclass(frozen=True)
class Estimand:
    """In plain words, so two analyses have one estimand just when it reads the same."""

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
        named = rivals and self.comparator not in ("", _COMPARED_WITH["cohort_method"])
        return ", ".join([*self.restrictions, *[f"against {self.comparator}"] * named, *own])

    @property
    def _terms(self) -> list[str]:
        return [term for term in (*self.eligibility, self.time_at_risk) if term]


def estimand_of(name: str, analyses: Mapping[str, Settings]) -> Estimand:
    try:
        settings = analyses[name]
        return Estimand(
            tuple(_restrictions(settings)),
            tuple(_eligibility(settings)),
            _COMPARED_WITH[settings["design"]],
            _time_at_risk(settings["time_at_risk"]),
        )
    except (AttributeError, LookupError, TypeError, ValueError):
        # An export of HADES, or a bundle with settings that we lack, votes with no other.
        return Estimand((f"as analysis “{name}” defines it",))


def is_primary(name: str, analyses: Mapping[str, Settings]) -> bool:
    return isinstance(settings := analyses.get(name), Mapping) and settings.get("primary") is True


def window(ends: Settings) -> str:
    return f"from {_moment(ends['start'])} to {_moment(ends['end'])}"


def between(settings: Settings, low: str, high: str, lead: str, unit: str = "") -> str:
    ends = [
        f"{word} {settings[key]}"
        for word, key in (("from", low), ("up to", high))
        if key in settings
    ]
    return f"{lead} {' '.join(ends)}{unit}" if ends else ""


def _restrictions(settings: Settings) -> Iterator[str]:
    sex = {"male": "men only", "female": "women only"}.get(settings.get("sex", ""))
    ages = between(settings, "min_age", "max_age", "aged")
    return filter(None, (sex, ages, between(settings, "study_start", "study_end", "dated")))


def _eligibility(settings: Settings) -> Iterator[str]:
    yield f"observed for {_days(settings['washout_days'])} before"
    yield f"{'first' if settings.get('first_exposure_only') else 'all'} exposures"
    if "first_outcome_only" in settings:
        yield f"{'first' if settings['first_outcome_only'] else 'all'} outcomes"
    elif not settings["remove_prior_outcomes"]:
        yield "with or without the outcome before"
    elif (days := settings["prior_outcome_days"]) < MAX_DAYS:
        yield f"without the outcome in the past {_days(days)}"
    else:
        yield "without the outcome before"


def _time_at_risk(ends: Settings) -> str:
    least, most = ends.get("min_days", 1), ends.get("max_days", MAX_DAYS)
    return (
        f"at risk {window(ends)}"
        + f" and for at least {_days(least)}" * (least > 1)
        + f" and for at most {_days(most)}" * (most < MAX_DAYS)
    )


def _moment(text: str) -> str:
    """Such as "cohort_end + 30"."""
    anchor, *offset = text.split()
    day = f"the {'first' if anchor == 'cohort_start' else 'last'} day of exposure"
    if not offset:
        return day
    return f"{_days(int(offset[1]))} {'after' if offset[0] == '+' else 'before'} {day}"


def _days(n: int) -> str:
    return f"{n:,} day{'s' * (n != 1)}"
