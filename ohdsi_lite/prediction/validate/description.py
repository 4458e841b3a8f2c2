"""Table 1, and the curves of survival and censoring."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from ohdsi_lite.core import Floats
from ohdsi_lite.prediction.stats.follow_up import FollowUp

COLUMNS = ["variable", "level", "people", "mean", "sd", "median", "min", "max"]
CURVE_STEPS = 200


def table_one(values: Mapping[str, Floats], classes: Mapping[str, Sequence[str]]) -> pd.DataFrame:
    """A row for each class, and one for each number, before capping and without missing values."""
    rows: list[dict[str, object]] = []
    for variable, column in values.items():
        known = pd.Series(np.sort(column)).dropna()
        if names := classes.get(variable):
            counts = np.bincount(known.astype(int), minlength=len(names))
            rows += [
                {"variable": variable, "level": name, "people": count}
                for name, count in zip(names, counts, strict=True)
            ]
        elif known.isin([0, 1]).all():
            rows.append({"variable": variable, "level": "yes", "people": int(known.sum())})
        else:
            spread = known.agg(["mean", "std", "median", "min", "max"]).rename({"std": "sd"})
            rows.append({"variable": variable, "level": "", "people": known.size, **spread})
    return pd.DataFrame(rows, columns=COLUMNS)


def survival_curves(follow_up: FollowUp) -> pd.DataFrame:
    """On a grid of round times, whose every 25th is fit to be a tick."""
    longest = follow_up.times[-1]
    power = 10 ** np.floor(np.log10(longest / CURVE_STEPS))
    step = min(s for s in power * np.array([1, 2, 4, 8, 10]) if s * CURVE_STEPS >= longest * 0.999)
    times = np.round(np.arange(CURVE_STEPS + 1) * (step / power)) * power
    times = times[times <= longest]
    censoring = follow_up.reverse().kaplan_meier(times).survival
    died = 1 - follow_up.of_death().kaplan_meier(times).survival if follow_up.death.any() else 0.0
    return follow_up.kaplan_meier(times).assign(uncensored=censoring, died=died)
