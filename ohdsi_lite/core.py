"""The types that every layer shares."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Integers = NDArray[np.integer[Any]]
Flags = NDArray[np.bool_]

ARM_NAMES = ("target", "comparator")
UNNAMED_SITE = "local"
Z_95 = 1.959963984540054
# With fewer informative events than this, a profile-likelihood interval can be too short.
FEW_EVENTS = 30
# In an exposure's id, it leads the digest of the settings that some outcomes have of their own.
VARIANT = "_as_"
# In the id of a question or an exposure, it leads the name of a subgroup.
WITHIN = "@"


def subgroup_of(id_: str) -> str | None:
    return id_.partition(WITHIN)[2] or None


def for_everyone(id_: str) -> str:
    """The id of the same question or exposure, without its subgroup."""
    return id_.partition(WITHIN)[0]


_Kept = TypeVar("_Kept")


class remembered(Generic[_Kept]):  # noqa: N801
    """A `cached_property` without its lock, which before Python 3.12 all instances share."""

    def __init__(self, compute: Callable[[Any], _Kept]) -> None:
        self._compute = compute

    def __get__(self, instance: object, owner: type | None = None) -> _Kept:
        if instance is None:
            raise AttributeError(self._compute.__name__)
        value = vars(instance)[self._compute.__name__] = self._compute(instance)
        return value


@dataclass(frozen=True)
class Cohort:
    id: int
    name: str
    # A digest of the definition: seeds follow it, so renaming a cohort changes no number.
    identity: str
    concept_id: int | None = None
    cluster: str | None = None  # the same for negative controls that the vocabulary relates
    label: str = ""  # what is shown in place of the name; by default the name
    named: bool = False  # whether the study file names it, and not the site's vocabulary

    def __post_init__(self) -> None:
        object.__setattr__(self, "label", self.label or self.name)


@dataclass(frozen=True)
class Subgroup:
    """Ranges include their ends. A cohort or covariate comes with whether members have it."""

    name: str
    label: str
    sex: str | None = None
    ages: tuple[float, float] = (-math.inf, math.inf)
    days: tuple[float, float] = (-math.inf, math.inf)
    covariates: tuple[tuple[int, bool], ...] = ()
    cohorts: tuple[tuple[Cohort, bool], ...] = ()


@dataclass(frozen=True)
class Exposure:
    """Who is compared with whom. All outcomes of one exposure share its preparation."""

    id: str
    target: Cohort
    comparator: Cohort | None = None
    nesting: Cohort | None = None
    subgroup: Subgroup | None = None

    @property
    def for_everyone(self) -> "Exposure":
        return replace(self, id=for_everyone(self.id), subgroup=None)

    @property
    def arms(self) -> list[Cohort]:
        return [self.target] if self.comparator is None else [self.target, self.comparator]

    @property
    def label(self) -> str:
        """By the cohorts' names. It is stored, as the name of a set of controls."""
        return self._in_words(lambda cohort: cohort.name)

    @property
    def shown(self) -> str:
        among = f", subgroup {self.subgroup.label}" if self.subgroup else ""
        return self._in_words(lambda cohort: cohort.label) + among

    def _in_words(self, called: Callable[[Cohort], str]) -> str:
        among = f" in {called(self.nesting)}" if self.nesting else ""
        return " against ".join(map(called, self.arms)) + among


@dataclass(frozen=True)
class Question:
    """An effect to estimate. `true_rr` is None if unknown, 1 for a negative control, and above 1
    for a positive control. Questions of one `control_set` are calibrated together."""

    id: str
    exposure: Exposure
    outcome: Cohort
    control_set: str
    true_rr: float | None = None
    parent_id: str | None = None
    # A reference set's real positive control: there is an effect, of unknown size.
    believed_effect: bool = False

    @property
    def of_interest(self) -> bool:
        return self.true_rr is None and not self.believed_effect


@dataclass(frozen=True)
class EstimateKey:
    """Names one estimate. A question's id stands for its comparison and its outcome."""

    analysis: str
    question_id: str
    subgroup: str | None = None  # None is everyone
    look: int | None = None  # None is all the data

    def __post_init__(self) -> None:
        object.__setattr__(self, "subgroup", self.subgroup or subgroup_of(self.question_id))

    @property
    def for_everyone(self) -> "EstimateKey":
        return replace(self, question_id=for_everyone(self.question_id), subgroup=None)

    @classmethod
    def of_rows(cls, table: Any) -> list["EstimateKey"]:
        """For each row of a table of results."""
        keys = map(cls, table["analysis"], table["question_id"])
        if "look" in table:
            return [replace(key, look=n) for key, n in zip(keys, table["look"], strict=True)]
        return list(keys)


@dataclass(frozen=True)
class LikelihoodProfile:
    """The log-likelihood less its peak, and its slope, on a grid of log effects."""

    log_rr: Floats
    log_likelihood: Floats
    slope: Floats


@dataclass(frozen=True)
class Estimate:
    """A log effect with its 95% interval, or the reason why there is none.

    With all events in one arm there is no estimate, but there is one bound and a profile.
    """

    log_rr: float = math.nan
    log_lb: float = math.nan
    log_ub: float = math.nan
    profile: LikelihoodProfile | None = None
    reason: str | None = None

    @property
    def se_log_rr(self) -> float:
        """From the width of the interval, as in HADES, so that both tell the same story."""
        return math.nan if self.reason else (self.log_ub - self.log_lb) / (2 * Z_95)

    @property
    def p(self) -> float:
        return math.erfc(abs(self.log_rr / self.se_log_rr) / math.sqrt(2))


POWER = "mdrr"


class Check(StrEnum):
    PASS = "pass"
    FAIL = "fail"
    # It did not fail, but had too little data to. It blocks nothing, and is never called a pass.
    INCONCLUSIVE = "inconclusive"
    NOT_EVALUATED = "not_evaluated"


@dataclass(frozen=True)
class Diagnostic:
    name: str
    value: float
    threshold: float
    status: Check
    detail: str

    @classmethod
    def judged(
        cls,
        name: str,
        value: float,
        threshold: float,
        passes: bool,
        detail: str,
        *,
        conclusive: bool = True,
    ) -> "Diagnostic":
        """`conclusive` is whether there were data enough for a true breach to fail the check."""
        met = Check.PASS if conclusive else Check.INCONCLUSIVE
        return cls(name, value, threshold, met if passes else Check.FAIL, detail)

    @classmethod
    def not_evaluated(cls, name: str, threshold: float, why: str) -> "Diagnostic":
        return cls(name, math.nan, threshold, Check.NOT_EVALUATED, why)

    def as_record(self) -> dict[str, Any]:
        return vars(self) | {"status": self.status.value}


class Verdict(StrEnum):
    OPEN = "open"
    POOL_ONLY = "pool_only"
    SEALED = "sealed"


class Status(StrEnum):
    ESTIMATED = "estimated"
    NOT_ESTIMABLE = "not_estimable"
    BLINDED = "blinded"
