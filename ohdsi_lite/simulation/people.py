"""Who the people are, and when the database can see them."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.random import Generator

from ohdsi_lite.core import Flags, Floats, Integers
from ohdsi_lite.simulation.spans import YEAR, day_number
from ohdsi_lite.simulation.world import Risk, World

REFERENCE_AGE = 60
PERIOD_DAYS = (900, 2400)
GAP_DAYS = (60, 500)  # longer than an era can bridge
RETURN_SHARE = 0.15


@dataclass(frozen=True)
class People:
    """Arrays with an entry for each person; a `person` elsewhere is a position in them."""

    birth: Integers
    female: Flags
    frailty: Floats
    illnesses: dict[str, Flags]
    first_day: Integers
    last_day: Integers
    periods: pd.DataFrame  # as they would be if nobody died

    def __len__(self) -> int:
        return len(self.birth)

    def ratio(self, risk: Risk, day: Integers) -> Floats:
        """Each person's multiple of a rate or odds, at their age on that day."""
        decades = ((day - self.birth) / YEAR - REFERENCE_AGE) / 10
        ratio = risk.age**decades * risk.female**self.female * risk.frailty**self.frailty
        for illness, factor in risk.illnesses.items():
            ratio[self.illnesses[illness]] *= factor
        return ratio


def draw_flags(share: float, odds_ratio: Floats, rng: Generator) -> Flags:
    weighted = share * odds_ratio
    return rng.random(len(weighted)) < weighted / (weighted + 1 - share)


def draw_people(world: World, size: int, rng: Generator) -> People:
    closing = day_number(world.last_day)
    first_day = rng.integers(day_number(world.first_day), closing - PERIOD_DAYS[0], size)
    periods = _draw_periods(first_day, closing, rng)
    age = 25 + 60 * rng.beta(3, 2.5, size)
    people = People(
        birth=first_day - (age * YEAR).astype(np.int64),
        female=rng.random(size) < 0.55,
        frailty=rng.standard_normal(size),
        illnesses={},
        first_day=first_day,
        last_day=periods.groupby("person").end.max().to_numpy(),
        periods=periods,
    )
    for illness in world.illnesses:
        odds_ratio = people.ratio(illness.risk, first_day)
        people.illnesses[illness.name] = draw_flags(illness.prevalence, odds_ratio, rng)
    return people


def draw_natural_deaths(world: World, people: People, rng: Generator) -> Integers:
    """Each person's day of death, or the day after they were last seen if they live so long."""
    yearly = world.yearly_mortality * people.ratio(world.mortality_risk, people.first_day)
    death = people.first_day + rng.exponential(YEAR / yearly)
    return np.minimum(death, people.last_day + 1).astype(np.int64)


def _draw_periods(start: Integers, closing: int, rng: Generator) -> pd.DataFrame:
    person = np.arange(len(start))
    rounds = []
    while len(person):
        end = np.minimum(start + rng.integers(*PERIOD_DAYS, len(person)), closing)
        rounds.append(pd.DataFrame({"person": person, "start": start, "end": end}))
        start = end + rng.integers(*GAP_DAYS, len(person))
        returns = (rng.random(len(person)) < RETURN_SHARE) & (start <= closing)
        person, start = person[returns], start[returns]
    return pd.concat(rounds).sort_values(["person", "start"], ignore_index=True)
