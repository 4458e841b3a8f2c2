"""A small CDM with known effects, and study files for it that run in a moment."""

import numpy as np

from testbed.timelines import ANGIOEDEMA, ASTHMA, LISINOPRIL_TABLET, THIAZIDE_TABLET, Timelines

CONTROLS = list(range(1000, 1012))
RARE_CONTROL = 1099
OTHER_DRUGS = list(range(2000, 2012))

# Test data have long eras and few people, for which a vaccine's four weeks would be too short.
LONG_ERAS = {
    "historical_comparator": {"time_at_risk": {"end": "cohort_end"}},
    "self_controlled_risk_interval": {
        "time_at_risk": {"end": "cohort_end"},
        "control_window": {"start": "cohort_end + 100", "end": "cohort_end + 500"},
    },
}

STUDY = f"""
title = "A small study"

[cohorts]
ace = {{ drugs = [100] }}
thiazide = {{ drugs = [200] }}
angioedema = {{ conditions = [310] }}

[[questions]]
target = "ace"
comparator = "thiazide"
outcomes = ["angioedema"]

[controls]
negative_outcomes = {[*CONTROLS, RARE_CONTROL]}

[analyses.crude]
design = "cohort_method"
time_at_risk = {{ start = "cohort_start + 1" }}
adjustment = {{ method = "none" }}

[analyses.stratified]
same_as = "crude"
adjustment = {{ method = "stratify", strata = 5 }}
"""


def small_cdm(people=2400, seed=0):
    """Asthma leads to lisinopril and doubles every outcome; lisinopril triples angioedema."""
    rng, timelines = np.random.default_rng(seed), Timelines()
    for concept in [*CONTROLS, RARE_CONTROL]:
        timelines.concept(concept, f"Control {concept}", "Condition", 291)
    for concept in OTHER_DRUGS:
        timelines.ingredient(concept, f"drug {concept}")
    for person_id in range(1, people + 1):
        person = timelines.person(person_id, born=int(rng.integers(1940, 1980)))
        asthma = rng.random() < 0.4
        on_ace = rng.random() < (0.65 if asthma else 0.35)
        start = int(rng.integers(-200, 200))
        end = start + int(rng.integers(100, 500))
        person.drug(LISINOPRIL_TABLET if on_ace else THIAZIDE_TABLET, start, end)
        other = int(rng.integers(-500, 600))
        person.drug(int(rng.choice(OTHER_DRUGS)), other, other + 300)
        if asthma:
            person.condition(ASTHMA, start - 20)
        rates = dict.fromkeys([ANGIOEDEMA, *CONTROLS], 0.00016) | {RARE_CONTROL: 0.000002}
        for concept, rate in rates.items():
            daily = np.full(2001, rate * (1 + asthma))
            if concept == ANGIOEDEMA and on_ace:
                daily[start + 1000 : end + 1001] *= 3
            for when in np.flatnonzero(rng.random(daily.size) < daily) - 1000:
                person.condition(concept, when)
    return timelines


def write_study(folder, *edits, text=STUDY):
    """Each edit is a pair: a piece of the text, and what takes its place."""
    for old, new in edits:
        assert old in text
        text = text.replace(old, new, 1)
    path = folder / "study.toml"
    path.write_text(text, encoding="utf-8")
    return path
