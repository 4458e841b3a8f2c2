"""People whose true risk is known, for developing a risk model and for validating it."""

import numpy as np
import pandas as pd

HORIZON = 5.0
WEIBULL_SHAPE = 1.3
BASELINE_HAZARD = 0.12  # cumulative, by the horizon
LONGEST_FOLLOW_UP = 12.0
STAGES = {"I": 0.0, "II": 0.4, "III": 0.9}
LOG_HR_A_YEAR_OF_AGE, LOG_HR_OF_SMOKING, LOG_HR_OF_LOG_MARKER = 0.04, 0.5, 0.6


def simulate_risks(
    people: int = 3000,
    *,
    seed: int = 1,
    hazard_ratio: float = 1.0,
    slope: float = 1.0,
    mean_age: float = 60.0,
) -> pd.DataFrame:
    """Columns age, smoker, stage, marker, time (in years), event, risk and true_risk.

    `risk` is the five-year risk by the model that is true at the defaults. Another population has
    `hazard_ratio` times its hazard and `slope` times its effects, which gives `true_risk`.
    Censoring is independent of everything else.
    """
    random = np.random.default_rng(seed)
    age = np.round(random.normal(mean_age, 10, people))
    smoker = random.random(people) < 0.25
    stage = random.choice(len(STAGES), people, p=[0.5, 0.3, 0.2])
    marker = np.round(random.lognormal(0, 0.7, people), 2).clip(0.01)
    lp = (
        LOG_HR_A_YEAR_OF_AGE * (age - 60)
        + LOG_HR_OF_SMOKING * smoker
        + np.array(list(STAGES.values()))[stage]
        + LOG_HR_OF_LOG_MARKER * np.log(marker)
    )
    hazard = BASELINE_HAZARD * hazard_ratio * np.exp(slope * lp)
    event_time = HORIZON * (random.exponential(size=people) / hazard) ** (1 / WEIBULL_SHAPE)
    leaves = np.minimum(random.exponential(14, people), LONGEST_FOLLOW_UP)
    return pd.DataFrame(
        {
            "age": age,
            "smoker": smoker.astype(int),
            "stage": np.array(list(STAGES))[stage],
            "marker": marker,
            "time": np.minimum(event_time, leaves),
            "event": (event_time <= leaves).astype(int),
            "risk": -np.expm1(-BASELINE_HAZARD * np.exp(lp)),
            "true_risk": -np.expm1(-hazard),
        }
    )
