"""Whether an effect differs between two subgroups by more than their controls do."""

import math
from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from ohdsi_lite.core import Z_95, Flags, Status, for_everyone
from ohdsi_lite.designs.words import StoredSettings
from ohdsi_lite.errors import NotEstimableError
from ohdsi_lite.results.multiplicity import step_up
from ohdsi_lite.stats.calibration import Method, fit_calibration
from ohdsi_lite.stats.calibration.controls import is_usable, numbers
from ohdsi_lite.stats.metrics import wald_p
from ohdsi_lite.store.tables import Record, Tables
from ohdsi_lite.study.subgroups import references

_IDS = ["analysis", "exposure_id", "question_id", "subgroup"]


def contrasts(own: pd.DataFrame, reference: pd.DataFrame) -> pd.DataFrame:
    """Row by row, the log of one ratio over the other. The two share no events."""
    first, second = ((numbers(each.log_rr), numbers(each.se_log_rr)) for each in (own, reference))
    usable = is_usable(*first) & is_usable(*second)
    log_rr = np.subtract(first[0], second[0], where=usable, out=np.full(usable.size, math.nan))
    se = np.where(usable, np.hypot(first[1], second[1]), math.nan)
    return pd.DataFrame({"log_rr": log_rr, "se_log_rr": se})


def tested(asked: pd.DataFrame, controls: pd.DataFrame, method: Method) -> pd.DataFrame:
    """Both are `contrasts`, and `controls` may have a `cluster`.

    Bias that two subgroups share cancels in a contrast, so their own error models would count it
    twice. The controls' contrasts hold just what is left.
    """
    log_rr, se = asked.log_rr.to_numpy(), asked.se_log_rr.to_numpy()
    rows = asked.assign(
        rr=np.exp(log_rr),
        ci_95_lb=np.exp(log_rr - Z_95 * se),
        ci_95_ub=np.exp(log_rr + Z_95 * se),
        p=wald_p(log_rr, se),
    )
    try:
        fitted = fit_calibration(controls.assign(true_log_rr=0.0, family=None), method=method)
    except NotEstimableError:
        return rows.assign(reason="Under five controls have an estimate in both subgroups.")
    calibrated = fitted.apply(asked.log_rr, asked.se_log_rr)
    return rows.assign(
        cal_rr=np.exp(calibrated.cal_log_rr),
        cal_ci_95_lb=np.exp(calibrated.cal_log_lb),
        cal_ci_95_ub=np.exp(calibrated.cal_log_ub),
        cal_p=calibrated.cal_p,
        n_negative=fitted.n_negative,
        null_mean=fitted.null.mean,
        null_sd=fitted.null.sd,
    )


def paired(
    estimates: pd.DataFrame, subgroups: Mapping[str, StoredSettings]
) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
    """For each set of controls of a subgroup, its rows and those of its reference, in one order."""
    if not (pairs := references(subgroups)) or "subgroup" not in estimates:
        return
    rows = estimates[estimates.subgroup.notna()]
    whole = rows.question_id.map(for_everyone)
    places = pd.MultiIndex.from_arrays([rows.analysis, whole, rows.subgroup])
    wanted = pd.MultiIndex.from_arrays([rows.analysis, whole, rows.subgroup.map(pairs)])
    own = rows.assign(other=places.get_indexer(wanted))
    for _, each in own[own.other >= 0].groupby(["analysis", "control_set"], sort=False):
        yield each, rows.iloc[each.other]


def interaction_rows(own: pd.DataFrame, reference: pd.DataFrame, method: Method) -> list[Record]:
    """A row for each question. Both sides have the columns of `estimate`."""

    def on_both(column: str, value: object) -> Flags:
        sides = (each.reindex(columns=[column])[column] for each in (own, reference))
        return np.logical_and(*(side.isin([value]).to_numpy() for side in sides))

    asked, is_open = own.true_rr.isna().to_numpy(), on_both("status", Status.ESTIMATED.value)
    every = contrasts(own, reference).assign(cluster=own.cluster.to_numpy())
    shown = asked & is_open & every.log_rr.notna().to_numpy()
    controls = every[on_both("true_rr", 1.0) & on_both("used_for_calibration", True)]
    found = tested(every[shown].drop(columns="cluster"), controls, method) if shown.any() else None
    figures = {} if found is None else found.to_dict("index")
    rows = []
    for place in np.flatnonzero(asked).tolist():
        sides = own.iloc[place], reference.iloc[place]
        row = sides[0][_IDS].to_dict() | {"reference": sides[1].subgroup}
        if place in figures:
            forced = any(pd.notna(side.overridden) and side.overridden for side in sides)
            row |= figures[place] | {"status": Status.ESTIMATED.value, "overridden": forced}
        elif any(side.status == Status.BLINDED for side in sides):
            row |= {"status": Status.BLINDED.value, "reason": "A side is blinded."}
        else:
            row |= {"status": Status.NOT_ESTIMABLE.value, "reason": "A side has no estimate."}
        rows.append(row)
    return rows


def interaction_table(rows: list[Record]) -> Tables:
    """With q-values over the calibrated tests. One opened by override counts for none."""
    tests = [row for row in rows if pd.notna(row.get("cal_p")) and not row["overridden"]]
    for row, q in zip(tests, step_up(np.array([row["cal_p"] for row in tests])), strict=True):
        row["cal_q"] = q
    return {"interaction": pd.DataFrame(rows)} if rows else {}


def interactions(estimates: pd.DataFrame, protocol: StoredSettings) -> Tables:
    """Of one site. A blinded row has no estimate, so no contrast with it can be computed."""
    method = protocol["calibration"]["method"]
    pairs = paired(estimates, protocol.get("subgroups", {}))
    return interaction_table([row for pair in pairs for row in interaction_rows(*pair, method)])
