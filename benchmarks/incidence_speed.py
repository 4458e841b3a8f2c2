"""CPU seconds to count, and to protect, incidence at the size of the largest published study.

    python -m benchmarks.incidence_speed [--people 1000000]

That is 443 targets, 11 outcomes and 2 times at risk, by age, sex and year. A target has 2% of the
people, and an outcome 3%.
"""

import argparse
import time

import numpy as np
import pandas as pd

from ohdsi_lite.core import Cohort, Exposure, Question
from ohdsi_lite.designs.inputs import StudyData
from ohdsi_lite.incidence.blinding import Blindfold
from ohdsi_lite.incidence.rates import incidence_tables
from ohdsi_lite.incidence.settings import IncidenceSettings
from ohdsi_lite.incidence.view import IncidenceView
from ohdsi_lite.network.export.descriptive import masked_descriptions
from ohdsi_lite.network.export.noise import Noise
from ohdsi_lite.network.typed_csv import as_results
from ohdsi_lite.report.lookup import Lookup

TARGETS, OUTCOMES, COMPARISONS = 443, 11, 36


def made_up(people):
    rng, entries = np.random.default_rng(1), []
    for number in range(TARGETS + OUTCOMES):
        size = int(people * (0.02 if number < TARGETS else 0.03))
        start = rng.integers(16500, 20000, size, np.int32)
        days = {"start_day": start, "end_day": start + rng.integers(0, 500, size, np.int32)}
        who = np.sort(rng.choice(people, size, replace=False))
        entries.append(pd.DataFrame({"cohort_definition_id": number, "subject_id": who, **days}))
    periods = pd.DataFrame({"person_id": np.arange(people), "start_day": 16000, "end_day": 20100})
    periods["birth_day"] = rng.integers(-15000, 10000, people)
    periods["gender_concept_id"] = rng.choice([8507, 8532], people)
    return StudyData.of({"cohort": pd.concat(entries), "observation": periods}, {})


def timed(what, work):
    started = time.process_time()
    done = work()
    print(f"{what}: {time.process_time() - started:.1f} s")
    return done


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--people", type=int, default=1_000_000)
    data = made_up(parser.parse_args().people)
    cohorts = [Cohort(number, str(number), "") for number in range(TARGETS + OUTCOMES)]
    names = [cohort.name for cohort in cohorts]
    settings = IncidenceSettings(
        targets=names[:TARGETS],
        outcomes=[{"cohort": name, "clean_window_days": 365} for name in names[TARGETS:]],
        times_at_risk=[{"start": "cohort_start + 1"}, {"end": "cohort_start + 365"}],
        strata=["age", "sex", "year"],
    )
    questions = [
        Question("", Exposure("", *cohorts[2 * n : 2 * n + 2]), outcome, "")
        for n in range(COMPARISONS)
        for outcome in cohorts[TARGETS:]
    ]
    hides = Blindfold(questions, data, dict(enumerate(names))).hides
    timed("Blinding", lambda: [hides([t, o]) for t in cohorts[:TARGETS] for o in cohorts[TARGETS:]])
    by_name = dict(zip(names, cohorts, strict=True))
    tables = timed("Counting", lambda: incidence_tables({"a": settings}, by_name, data))
    print(f"{settings.combinations:,} combinations, {len(tables['incidence']):,} rows")
    tables["study"] = pd.DataFrame({"protocol": ['{"analyses": {}}']})
    stored = as_results({name: rows.assign(site="a") for name, rows in tables.items()})
    timed("Arranging the report", lambda: IncidenceView(Lookup(stored)))
    noise = Noise(b"0" * 32, pd.DataFrame({"cohort": ["x"], "subject_id": [1], "day": [1]}))
    timed("Protecting", lambda: masked_descriptions(stored, noise, 5))


if __name__ == "__main__":
    main()
