"""Cohorts written out day by day, with no CDM behind them."""

import numpy as np
import pandas as pd

from ohdsi_lite.stats.events import Events
from testbed.case_worlds import study_data

MALE, FEMALE = 8507, 8532


def person(*eras, observed=((0, 2000),), born=-10_000, sex=FEMALE, diagnosed=None):
    return {"eras": eras, "observed": observed, "born": born, "sex": sex, "diagnosed": diagnosed}


def data_of(*people):
    """People are numbered in the order given."""
    periods, entries = [], []
    for number, each in enumerate(people):
        periods += [(number, *span, each["born"], each["sex"]) for span in each["observed"]]
        entries += [(1, number, *era) for era in each["eras"]]
        if each["diagnosed"] is not None:
            entries.append((2, number, each["diagnosed"], each["diagnosed"]))
    days = ["start_day", "end_day"]
    return study_data(
        pd.DataFrame(periods, columns=["person_id", *days, "birth_day", "gender_concept_id"]),
        pd.DataFrame(entries, columns=["cohort_definition_id", "subject_id", *days], dtype=int),
    )


def events(*pairs):
    return Events.of(*np.array(pairs, int).reshape(-1, 2).T)


def counts(prepared, *pairs):
    return prepared.sample(events(*pairs)).estimate(detailed=False).counts
