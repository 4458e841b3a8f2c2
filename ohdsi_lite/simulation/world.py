"""A world as plain data: who falls ill, what is recorded, who gets which drug and what it does.

Parts refer to each other by name.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import date
from typing import Literal

Domain = Literal["Condition", "Drug", "Procedure", "Measurement", "Observation", "Device"]


@dataclass(frozen=True)
class Risk:
    """Ratios that multiply a rate or odds. With all at 1, everybody is alike."""

    age: float = 1.0  # for ten years above 60
    female: float = 1.0
    frailty: float = 1.0  # for one SD of a trait that is never recorded
    illnesses: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Illness:
    """A lifelong state. It shows in the data only through the events that it brings."""

    name: str
    prevalence: float  # at the reference level of `risk`, as are all rates and shares below
    risk: Risk = Risk()


@dataclass(frozen=True)
class Reading:
    """The normally distributed value of a measurement."""

    unit: str
    mean: float
    sd: float
    normal_range: tuple[float, float]
    shifts: Mapping[str, float] = field(default_factory=dict)  # by illness


@dataclass(frozen=True)
class Code:
    """A concept. A record of it carries one of its variants (subtypes, products), if it has any."""

    name: str
    domain: Domain
    group: str | None = None  # a condition's body system, or a drug's five-character ATC code
    variants: tuple[str, ...] = ()


@dataclass(frozen=True)
class Event:
    """Something that happens to each person as a Poisson process."""

    code: Code
    yearly_rate: float
    risk: Risk = Risk()
    among: str | None = None  # only people with this illness
    trend: float = 1.0  # rate ratio for each calendar year
    days: int = 1
    admitted: float = 0.0  # share that lead to a hospital stay
    fatal: float = 0.0  # share that kill on the day
    reading: Reading | None = None


@dataclass(frozen=True)
class Prescribing:
    """The odds that a prescriber starts with the target drug and not the comparator."""

    target_share: float
    risk: Risk = Risk()
    trend: float = 1.0  # odds ratio for each calendar year
    chart: Mapping[str, float] = field(default_factory=dict)  # by event recorded in the past year


@dataclass(frozen=True)
class DrugPair:
    """Two drugs for one illness, whose diagnosis is recorded on the day of the first."""

    indication: str
    target: Code
    comparator: Code
    treated_share: float
    choice: Prescribing
    days_supply: int
    mean_fills: float  # in one course
    switch_share: float  # of courses, those followed by the other drug
    restart_share: float  # and those followed, after a break, by the same drug
    # The ratio of each year's starts to those of the year before: at 1 use is steady, and some
    # people are on the drug when first seen. With None all start it in their first years here.
    uptake: float | None = None


@dataclass(frozen=True)
class Prompt:
    """An outcome, or its early symptoms, leads to a course of a target that has no effect."""

    outcome: str
    pair: DrugPair
    share: float  # of the outcome's events
    days_after: tuple[int, int]  # from the event to the first fill; negative for before it


@dataclass(frozen=True)
class DrugEffect:
    """A hazard ratio that holds on every day of an era of the drug, and on no other."""

    drug: str
    outcome: str
    ratio: float


@dataclass(frozen=True)
class World:
    name: str
    first_day: date
    last_day: date
    yearly_mortality: float
    mortality_risk: Risk
    illnesses: tuple[Illness, ...]  # each may depend on earlier ones
    drug_classes: Mapping[str, str]  # names by ATC code
    pairs: tuple[DrugPair, ...]
    chart: tuple[Event, ...]  # what prescribers can see, and no drug changes
    outcomes: tuple[Event, ...]
    negative_controls: tuple[Event, ...]
    effects: tuple[DrugEffect, ...]
    prompts: tuple[Prompt, ...] = ()

    @property
    def events(self) -> tuple[Event, ...]:
        return self.chart + self.outcomes + self.negative_controls

    @property
    def codes(self) -> tuple[Code, ...]:
        drugs = (drug for pair in self.pairs for drug in (pair.target, pair.comparator))
        return (*drugs, *(event.code for event in self.events))


def spread(position: int, prime: int) -> float:
    """A number from 0 to 1. Those of a prime spread evenly, and do not go with another prime's."""
    return float((0.5 + position * prime**0.5) % 1)
