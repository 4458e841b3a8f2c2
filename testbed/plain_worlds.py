"""People and events as plain tables, where kidney function leads to both treatment and outcome."""

import numpy as np
import pandas as pd
from scipy.special import expit

from testbed import timelines as t

DAY_0 = pd.Timestamp(t.DAY_ZERO)
CONTROLS = [f"control {number}" for number in range(8)]
EGFR, ML_A_MINUTE = 3049187, 8795


def kidney_people(rng, people, missing=0.0):
    """`risk` is how many times the outcome's rate is raised. Both curves bend."""
    egfr = rng.normal(75, 20, people).clip(8).round(1)
    low = (75 - egfr) / 20
    chance = expit(0.6 * low + 0.15 * low**2 - 0.3)
    days = rng.integers(0, 700, people)
    table = pd.DataFrame(
        {
            "person_id": np.arange(1, people + 1),
            "exposure": np.where(rng.random(people) < chance, "new", "old"),
            "start": DAY_0 + pd.to_timedelta(days, "D"),
            "end": DAY_0 + pd.to_timedelta(days + rng.integers(200, 500, people), "D"),
            "age": rng.integers(40, 90, people),
            "sex": rng.choice(["F", "M"], people),
            "smoking": rng.choice(["never", "former", "current", None], people),
            "diabetes": rng.random(people) < 0.3,
            "egfr": np.where(rng.random(people) < missing, np.nan, egfr),
        }
    )
    return table, np.exp(0.7 * low + 0.1 * low**2), chance


def events_of(rng, people, rates):
    """`rates` are by outcome, each a day. A person has the first event after start, if by end."""
    found = []
    for outcome, rate in rates.items():
        wait = np.floor(rng.exponential(size=len(people)) / rate)
        had = wait <= (people.end - people.start).dt.days
        dates = people.start[had] + pd.to_timedelta(wait[had], "D")
        found.append(
            pd.DataFrame({"person_id": people.person_id[had], "outcome": outcome, "date": dates})
        )
    return pd.concat(found, ignore_index=True)


def kidney_tables(people=3000, seed=0, missing=0.0):
    """The drug does nothing. eGFR confounds the outcome, and none of the controls."""
    rng = np.random.default_rng(seed)
    table, risk, _ = kidney_people(rng, people, missing)
    return table, events_of(rng, table, {"injury": 3e-4 * risk} | dict.fromkeys(CONTROLS, 4e-4))


def kidney_study(**analysis):
    settings = {"design": "cohort_method", "adjustment": {"method": "weight"}} | analysis
    return {
        "questions": [{"target": "new", "comparator": "old", "outcomes": ["injury"]}],
        "controls": {"negative_outcomes": CONTROLS, "positive_effect_sizes": []},
        "analyses": {"main": settings},
    }


def as_cdm(people, events):
    """The same people as a CDM, and the cohorts that find them in it."""
    timelines, concepts = t.Timelines(), {}
    timelines.concept(EGFR, "eGFR", "Measurement")
    timelines.concept(ML_A_MINUTE, "milliliter per minute", "Unit")
    for number, name in enumerate(events.outcome.unique(), 1000):
        timelines.concept(number, name, "Condition", 291)
        concepts[name] = number
    for row in people.itertuples():
        start, end = ((each - DAY_0).days for each in (row.start, row.end))
        sex, born = t.FEMALE if row.sex == "F" else t.MALE, DAY_0.year - row.age
        person = timelines.person(row.person_id, born=born, sex=sex, observed=[(start - 400, end)])
        person.drug(t.LISINOPRIL_TABLET if row.exposure == "new" else t.THIAZIDE_TABLET, start, end)
        if row.diabetes:
            person.condition(t.ASTHMA, start - 50)
        if not np.isnan(row.egfr):
            person.measurement(
                EGFR, start - 9, value_as_number=row.egfr, unit_concept_id=ML_A_MINUTE
            )
    days = (events.date - DAY_0).dt.days
    for person_id, outcome, day in zip(events.person_id, events.outcome, days, strict=True):
        t.Person(timelines, person_id).condition(concepts[outcome], day)
    cohorts = {"new": {"drugs": [t.LISINOPRIL]}, "old": {"drugs": [t.THIAZIDE]}}
    return timelines, cohorts | {name: {"conditions": [n]} for name, n in concepts.items()}
