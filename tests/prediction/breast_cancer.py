"""The Rotterdam and GBSG data, prepared from their raw columns, and the two published models."""

import numpy as np
import pandas as pd

BASIC = {
    "size": {"cuts": [20, 50]},
    "nodes": {"cap_centile": 99, "knots": [0, 1, 9], "plot_knots": [0, 1, 3, 12]},
    "grade": {"cuts": [2]},
}
PGR = {"cap_centile": 99, "knots": [0, 41, 486], "plot_knots": [1, 4, 38, 174, 769]}
PLANS = {
    name: {"name": name, "horizon": 5, "describe": ["age", "pgr"], "predictors": predictors}
    for name, predictors in {"basic": BASIC, "extended": BASIC | {"pgr": PGR}}.items()
}


def rotterdam(folder):
    raw = pd.read_csv(folder / "rotterdam.csv")
    died_later = (raw.recur == 0) & (raw.death == 1) & (raw.rtime < raw.dtime)
    return raw.assign(
        time=np.where(died_later, raw.dtime, raw.rtime) / 365.25,
        event=raw.recur | raw.death,
        size=raw["size"].map({"<=20": 10, "20-50": 35, ">50": 60}),
        died_later=died_later,
    )


def gbsg(folder):
    raw = pd.read_csv(folder / "gbsg.csv")
    return raw.assign(time=raw.rfstime / 365.25, event=raw.status)
