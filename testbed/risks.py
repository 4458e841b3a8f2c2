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


def simulate_deaths(people=3000, *, seed=1, death_rate=0.125, loss_by_x=0.0, loss_by_z=0.0):
    """Columns x, z, time, event (2 is death), outcome (were nobody lost) and three risks.

    Rates are constant. At the defaults 43% die first and 15% have the event by the horizon.
    `risk` is true given x and z, `risk_by_x` given x alone, and `ignoring_death` would be true
    given both if nobody died. Loss may depend on either.
    """
    random = np.random.default_rng(seed)
    x, z = random.normal(size=people), random.integers(2, size=people)

    def rates(z):
        return 0.022 * np.exp(0.8 * x + z), death_rate * np.exp(0.4 * x)

    def risk(event, death):
        return event / (event + death) * -np.expm1(-(event + death) * HORIZON)

    event, death = rates(z)
    ends = random.exponential(1 / (event + death))
    kind = np.where(random.random(people) < event / (event + death), 1, 2)
    lost = np.minimum(random.exponential(12 / np.exp(loss_by_x * x + loss_by_z * z)), 8)
    return pd.DataFrame(
        {
            "x": x,
            "z": z,
            "time": np.minimum(ends, lost),
            "event": kind * (ends <= lost),
            "outcome": (kind == 1) & (ends <= HORIZON),
            "risk": risk(event, death),
            "risk_by_x": (risk(*rates(0)) + risk(*rates(1))) / 2,
            "ignoring_death": -np.expm1(-event * HORIZON),
        }
    )
