"""People with high blood pressure whose risk of a heart attack is known, as a table or a CDM."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq

from ohdsi_lite.simulation.spans import YEAR
from ohdsi_lite.simulation.tables import as_table

HYPERTENSION, DIABETES, INFARCTION, PRESSURE = 320128, 201826, 4329847, 3004249
MM_HG = 8876
CONCEPTS = {
    HYPERTENSION: ("Essential hypertension", "Condition"),
    DIABETES: ("Type 2 diabetes mellitus", "Condition"),
    INFARCTION: ("Myocardial infarction", "Condition"),
    PRESSURE: ("Systolic blood pressure", "Measurement"),
    MM_HG: ("millimeter mercury column", "Unit"),
}
# The hazard in a year is constant: YEARLY_HAZARD times exp(the sum of these, less CENTER).
COEFFICIENTS = {"age": 0.05, "male": 0.4, "diabetes": 0.6, "pressure": 0.02}
CENTER, YEARLY_HAZARD = 6.0, 0.02
UNMEASURED_SHARE = 0.1
_FIRST_ENTRY = 14_610  # 2010-01-01


def draw_people(
    count: int, seed: int, *, mean_age: float = 60, hazard_ratio: float = 1
) -> pd.DataFrame:
    """The predictors, the years of follow-up as `time`, and `event`."""
    random = np.random.default_rng(seed)
    people = pd.DataFrame(
        {
            "age": random.normal(mean_age, 9, count).clip(25, 95).round(),
            "male": random.binomial(1, 0.5, count),
            "diabetes": random.binomial(1, 0.2, count),
            "pressure": random.normal(145, 16, count).round(),
        }
    )
    lp = sum(people[name] * coefficient for name, coefficient in COEFFICIENTS.items())
    to_event = random.exponential(size=count) / (hazard_ratio * YEARLY_HAZARD * np.exp(lp - CENTER))
    followed = random.uniform(1, 12, count)
    days = np.ceil(np.minimum(to_event, followed) * YEAR)
    return people.assign(time=days / YEAR, event=(to_event <= followed).astype(int))


def write_risk_cdm(people: pd.DataFrame, folder: Path, seed: int) -> None:
    """Each enters with a diagnosis of hypertension. Some have no blood pressure on record."""
    random, count = np.random.default_rng([seed, 1]), len(people)
    entry = pd.Series(_FIRST_ENTRY + random.integers(0, 1000, count))
    end = entry + (people.time * YEAR).round().astype(int)
    born = pd.to_datetime(entry - ((people.age + 0.5) * YEAR).astype(int), unit="D").dt
    ids = pd.DataFrame({"person_id": np.arange(1, count + 1)})

    def diagnosed(concept: int, day: pd.Series) -> pd.DataFrame:
        return ids.assign(condition_concept_id=concept, condition_start_date=day)

    def measured(day: pd.Series, value: pd.Series) -> pd.DataFrame:
        return ids.assign(
            measurement_concept_id=PRESSURE,
            measurement_date=day,
            value_as_number=value,
            unit_concept_id=MM_HG,
        )

    on_record = random.random(count) >= UNMEASURED_SHARE
    concepts = pd.DataFrame(
        [(concept, *words) for concept, words in CONCEPTS.items()],
        columns=["concept_id", "concept_name", "domain_id"],
    )
    tables = {
        "person": ids.assign(
            gender_concept_id=np.where(people.male, 8507, 8532),
            year_of_birth=born.year,
            month_of_birth=born.month,
            day_of_birth=born.day,
        ),
        "observation_period": ids.assign(
            observation_period_start_date=entry - random.integers(300, 2000, count),
            observation_period_end_date=end + 200 * people.event,
        ),
        "condition_occurrence": pd.concat(
            [
                diagnosed(HYPERTENSION, entry),
                diagnosed(DIABETES, entry - random.integers(0, 300, count))[people.diabetes == 1],
                diagnosed(INFARCTION, end)[people.event == 1],
            ]
        ),
        # A reading after entry, as treatment lowers it, is one that a model must not be given.
        "measurement": pd.concat(
            [
                measured(entry - random.integers(0, 90, count), people.pressure)[on_record],
                measured(entry + 30, people.pressure - 15),
            ]
        ),
        "concept": concepts.assign(
            vocabulary_id="Simulated",
            concept_class_id=concepts.domain_id,
            standard_concept="S",
            concept_code=concepts.concept_id.astype(str),
        ),
        "concept_ancestor": concepts.assign(
            ancestor_concept_id=concepts.concept_id,
            descendant_concept_id=concepts.concept_id,
            min_levels_of_separation=0,
        ),
        "cdm_source": pd.DataFrame([{"cdm_source_name": "Simulated clinic", "cdm_version": "5.4"}]),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in tables.items():
        pq.write_table(as_table(name, rows), folder / f"{name}.parquet")
