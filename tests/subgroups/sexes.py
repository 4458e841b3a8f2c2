"""A CDM in which lisinopril quadruples angioedema in women alone, and a study of it."""

import numpy as np

from testbed import timelines as t

CONTROLS = list(range(1000, 1008))
ASTHMA_COVARIATE = t.ASTHMA * 1000 + 210
SUBGROUPS = {
    "women": {"sex": "female", "label": "The women"},
    "men": {"sex": "male"},
    "old": {"min_age": 75},
    "asthma": {"covariate": ASTHMA_COVARIATE},
    "no_asthma": {"without_covariate": ASTHMA_COVARIATE},
    "diagnosed": {"cohort": "asthma"},
}


def study(subgroups=SUBGROUPS, **more):
    return {
        "cohorts": {
            "ace": {"drugs": [t.ACE_INHIBITORS]},
            "thiazide": {"drugs": [t.THIAZIDE]},
            "angioedema": {"conditions": [t.ANGIOEDEMA]},
            "asthma": {"conditions": [t.ASTHMA]},
        },
        "questions": [{"target": "ace", "comparator": "thiazide", "outcomes": ["angioedema"]}],
        "controls": {"negative_outcomes": CONTROLS, "positive_effect_sizes": []},
        "analyses": {"cm": {"design": "cohort_method", "adjustment": {"method": "stratify"}}},
        "subgroups": subgroups,
    } | more


def cdm(folder, seed=0, people=2400, *, opposed=False):
    """Asthma leads to lisinopril, but if `opposed` in men away from it. Thirty people are old."""
    rng, timelines = np.random.default_rng(seed), t.Timelines()
    for concept in CONTROLS:
        timelines.concept(concept, f"Control {concept}", "Condition", 291)
    for number in range(1, people + 1):
        female, asthma = rng.random() < 0.5, rng.random() < 0.4
        born = 1920 if number <= 30 else 1960
        person = timelines.person(number, born=born, sex=t.FEMALE if female else t.MALE)
        on_ace = rng.random() < (0.65 if asthma == (female or not opposed) else 0.35)
        start = int(rng.integers(-200, 200))
        person.drug(t.LISINOPRIL_TABLET if on_ace else t.THIAZIDE_TABLET, start, start + 300)
        if asthma:
            person.condition(t.ASTHMA, start - 20)
        for concept in (t.ANGIOEDEMA, *CONTROLS):
            raised = concept == t.ANGIOEDEMA and on_ace and female
            if rng.random() < 0.06 * (1 + asthma) * (4 if raised else 1):
                person.condition(concept, start + int(rng.integers(1, 300)))
            elif rng.random() < 0.1:
                person.condition(concept, start + int(rng.integers(400, 700)))
    return timelines.write(folder)
