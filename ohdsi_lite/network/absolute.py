"""The absolute effects in all of a network's people on the target.

Each arm's figure is the sites' average, weighted by their people on the target. The negative
controls are averaged likewise over the same sites, and calibrate the result.
"""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd

from ohdsi_lite.calibration.absolute import KEY, contrasts, proportions, whole_of
from ohdsi_lite.core import ARM_NAMES, Verdict
from ohdsi_lite.results.schema import JOINING, POOLED
from ohdsi_lite.stats.absolute import Proportion
from ohdsi_lite.stats.calibration import Method
from ohdsi_lite.store.tables import Record, Tables

# A site withholds a horizon for having few events, so a pool without many such would be biased.
LEAST_SHARE = 0.8
_TOO_FEW = (
    f"The sites that give it have under {LEAST_SHARE:.0%} of the people. The others have too few "
    "events by then, or too short a follow-up."
)
_ABOUT = ["control_set", "true_rr", "used_for_calibration", "cluster", "target_subjects"]


def pooled_absolute_effects(sites: Sequence[Tables], pooled: Tables, method: Method) -> Tables:
    given = [tables["absolute_effect"] for tables in sites if len(tables["absolute_effect"])]
    if not given:
        return {}
    columns = ["site", *KEY, *_ABOUT]
    estimates = pd.concat([tables["estimate"][columns] for tables in sites], ignore_index=True)
    estimates["target_subjects"] = estimates.target_subjects.astype(float).fillna(0).clip(lower=0)
    rows = pd.concat(given).merge(estimates, on=["site", *KEY])
    joining = pooled["pool_member"].loc[lambda m: m.role.isin(JOINING), ["site", *KEY]]
    answers = pooled["estimate"]
    not_withheld = answers.loc[answers.verdict == Verdict.OPEN, KEY]
    joining = joining.merge(not_withheld)
    people = estimates.merge(joining).groupby(KEY).target_subjects.sum()
    kinds = ["analysis", "control_set", "day", "measure"]
    controls = dict(iter(rows[rows.used_for_calibration.eq(True)].groupby(kinds)))
    records = []
    for kind, alike in rows.merge(joining).groupby(kinds):
        by_sites: dict[frozenset[str], list[Record]] = {}
        for question, own in alike.groupby("question_id", sort=False):
            record = own.iloc[0][[*KEY, "exposure_id", "day", "measure"]].to_dict()
            record |= {"site": POOLED, "n_sites": len(own)}
            if own.target_subjects.sum() < LEAST_SHARE * people[kind[0], question]:
                records.append(record | {"reason": _TOO_FEW})
            else:
                by_sites.setdefault(frozenset(own.site), []).append(record | _averaged(own))
        for names, asked in by_sites.items():
            offered = controls.get(kind, rows[:0])
            size = alike[alike.site.isin(names)].groupby("site").target_subjects.max()
            averages = [
                _averaged(own) | {"cluster": own.cluster.iloc[0]}
                for _, own in offered[offered.site.isin(names)].groupby("question_id")
                if size[own.site].sum() >= LEAST_SHARE * size.sum()
            ]
            wanted, known = ([SimpleNamespace(**r) for r in each] for each in (asked, averages))
            found = contrasts(wanted, known, method)
            records += [record | more for record, more in zip(asked, found, strict=True)]
    return {"absolute_effect": pd.DataFrame(records)} if records else {}


def _averaged(rows: pd.DataFrame) -> Record:
    sites: list[Any] = list(rows.itertuples())
    record: Record = {}
    weights = np.array([row.target_subjects for row in sites])
    for arm, parts in zip(ARM_NAMES, zip(*map(proportions, sites), strict=True), strict=True):
        mean = Proportion.averaged(parts, weights)
        record |= {f"{arm}_value": mean.value * whole_of(sites[0]), f"{arm}_size": mean.size}
    return record
