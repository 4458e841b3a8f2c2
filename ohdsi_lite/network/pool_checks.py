"""The diagnostics of a pool itself: whether its sites agree, and are balanced taken together."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from scipy.special import ndtri

from ohdsi_lite.core import Z_95, Check, Diagnostic
from ohdsi_lite.network.rules import BALANCE, PoolRule
from ohdsi_lite.stats.meta import Pooled
from ohdsi_lite.stats.meta.sites import pool_columns

LABELS = {
    BALANCE: "balance across the network",
    "i2": "I\N{SUPERSCRIPT TWO}",
    "tau": "tau",
    "mdrr": "power",
    "ease": "systematic error",
}
_Z_POWER = float(ndtri(0.8))


def pooled_balance(sites: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """From each site's rows of `covariate_balance`, a row for each covariate that two sites have.

    Small sites pass because chance could explain their differences. It cannot if they share one.
    """
    columns = ["covariate_id", "covariate_name", "sdm_after", "se_after"]
    usable = [
        rows.loc[np.isfinite(rows.sdm_after) & (rows.se_after > 0), columns].assign(place=place)
        for place, rows in enumerate(sites)
    ]
    if len(usable := [rows for rows in usable if len(rows)]) < 2:
        return pd.DataFrame(columns=columns)
    rows = pd.concat(usable).drop_duplicates(["place", "covariate_id"])
    rows = rows[rows.duplicated("covariate_id", keep=False)]
    sdm, se = (rows.pivot(index="place", columns="covariate_id", values=c) for c in columns[2:])
    mean, error = pool_columns(sdm.to_numpy(float), se.to_numpy(float))
    names = rows.groupby("covariate_id").covariate_name.first()
    return names.reset_index().assign(sdm_after=mean, se_after=error)


def balance_check(pooled: pd.DataFrame, rule: PoolRule) -> Iterator[Diagnostic]:
    limit, size = rule.limits.get(BALANCE), pooled.sdm_after.abs()
    if pooled.empty:
        why = "Fewer than two sites give the balance of a covariate."
        yield from [Diagnostic.not_evaluated(BALANCE, limit, why)] if limit else []
        return
    if limit is None:
        why = "The sites' tables do not tell their limit."
        yield Diagnostic(BALANCE, float(size.max()), math.nan, Check.NOT_EVALUATED, why)
        return
    failing = large = size >= limit
    if rule.balance_alpha:
        z = -ndtri(rule.balance_alpha / (2 * len(pooled)))
        failing = large & (size - rule.balance_from > z * pooled.se_after)
    detail = f"{large.sum():,} of {len(pooled):,} covariates differ by {limit:g} or more"
    if failing.any():
        worst = pooled.loc[size.where(failing).idxmax()]
        name = worst.covariate_name or f"covariate {worst.covariate_id}"
        detail += f", {failing.sum():,} beyond chance" * bool(rule.balance_alpha)
        detail += f". The worst is {name}"
    elif large.any():
        detail += ", but none beyond chance"
    yield Diagnostic.judged(
        BALANCE,
        float(size.max()),
        limit,
        not failing.any(),
        f"{detail}.",
        conclusive=not large.any(),
    )


def estimate_checks(pooled: Pooled, ease: float, rule: PoolRule) -> Iterator[Diagnostic]:
    """Of the uncalibrated pool. One that cannot be made, as with one site, withholds nothing."""
    lower, upper = pooled.interval
    with np.errstate(over="ignore"):
        mdrr = float(np.exp((Z_95 + _Z_POWER) * (upper - lower) / (2 * Z_95)))
    several = pooled.n_sites > 1 and pooled.heterogeneity.df > 0
    values = {
        "i2": pooled.heterogeneity.i2 if several else math.nan,
        "tau": math.sqrt(pooled.tau2) if several and "fixed" not in pooled.method else math.nan,
        "mdrr": mdrr if pooled.bounded else math.inf,
        "ease": ease,
    }
    for name, value in values.items():
        if (limit := rule.limits.get(name)) is None:
            continue
        if math.isnan(value):
            yield Diagnostic.not_evaluated(name, limit, "This pool gives no such figure.")
        else:
            yield Diagnostic.judged(name, value, limit, value < limit or limit == math.inf, "")


def why_withheld(checks: Sequence[Diagnostic]) -> str | None:
    failed = [LABELS[each.name] for each in checks if each.status == Check.FAIL]
    return f"The pool fails its own checks: {', '.join(failed)}." if failed else None
