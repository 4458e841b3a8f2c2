"""How balance, preference scores, follow-up and survival curves leave a site.

Every figure is worked out from counts that are rounded as in Table 1 and the estimates, so
setting one table against another tells nothing finer.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from ohdsi_lite.core import Z_95, Status
from ohdsi_lite.io.zips import damaged
from ohdsi_lite.network.export.descriptive import capped_people, coarse_shares
from ohdsi_lite.network.export.masking import ARMS
from ohdsi_lite.network.export.predictions import BANDS_IN_A_SUMMARY
from ohdsi_lite.store.columns import TablePolicy
from ohdsi_lite.store.tables import Record, Tables

WHEN = ("before", "after")
PERCENTILES = ["p10", "p25", "p50", "p75", "p90"]
CURVE_DAYS = np.array([7, 14, 30, 60, 90, 180, 270, 365, 545, *range(730, 7301, 365)])
MAX_BALANCE_ROWS = 400_000
RAREST_SHARE = 0.005  # below it in both arms, no difference can reach 0.1
_COMPARISON = ["site", "protocol_hash", "analysis", "exposure_id"]
_DAYS_STEP = 5
_BANDS_FOR_FINE_BINS = 200
_LARGE_ARMS = f"arms with at least {BANDS_IN_A_SUMMARY} times the minimum of people"

EVIDENCE_TABLES = {
    "covariate_balance": TablePolicy(
        f"The common yes-or-no covariates of {_LARGE_ARMS}: shares of rounded counts, and their "
        "differences.",
        as_stored="analysis exposure_id covariate_id covariate_name covariate_analysis_id",
        rewritten=" ".join(
            [
                "se_after",
                *(f"{c}_{w}" for w in WHEN for c in ("target_mean", "comparator_mean", "sdm")),
            ]
        ),
    ),
    "preference_score": TablePolicy(
        f"The preference scores of {_LARGE_ARMS}, as rounded shares in 10 or 20 bins.",
        as_stored="analysis exposure_id",
        rewritten="preference target_density comparator_density",
    ),
    "follow_up": TablePolicy(
        f"Percentiles of the days at risk in {_LARGE_ARMS}, to the nearest {_DAYS_STEP} days.",
        as_stored="analysis exposure_id arm",
        rewritten=" ".join(PERCENTILES),
    ),
    "kaplan_meier": TablePolicy(
        "For an unblinded question whose estimate is exact, the risk on a few round days, from "
        "rounded counts.",
        as_stored="analysis exposure_id question_id arm",
        rewritten="day survival lb ub",
    ),
}


def masked_evidence(results: Tables, shared: Tables, minimum: int) -> Tables:
    """`results` include `arm_size`, and `shared` has the estimates as they leave."""
    sizes = results["arm_size"]
    sizes = sizes.assign(**capped_people(sizes, results, minimum)).drop(columns="question_id")
    tables = {
        "covariate_balance": coarse_balance(results["covariate_balance"].merge(sizes), minimum),
        "preference_score": pd.DataFrame(_preferences(results["preference_score"], sizes, minimum)),
        "follow_up": _follow_up(results["follow_up"].merge(sizes), minimum),
        "kaplan_meier": pd.DataFrame(_curves(results["kaplan_meier"], shared["estimate"], minimum)),
    }
    return {name: rows[EVIDENCE_TABLES[name].columns] for name, rows in tables.items() if len(rows)}


def check_evidence(tables: Tables) -> None:
    """Of a bundle that is read."""
    for name, keys in (
        ("covariate_balance", ["covariate_id"]),
        ("preference_score", ["preference"]),
        ("follow_up", ["arm"]),
        ("kaplan_meier", ["question_id", "arm", "day"]),
    ):
        rows = tables[name]
        ids = rows[["analysis", "exposure_id", *keys]]
        if ids.isna().any(axis=None) or ids.duplicated().any():
            raise damaged(f"the table {name} has a row twice, or one without its keys")
        figures = rows.select_dtypes("float").filter(regex="^(?!sdm_)")
        if ((figures < 0) | (figures > 1e9)).any(axis=None):
            raise damaged(f"the table {name} has a figure that is negative or infinite")


def coarse_balance(exact: pd.DataFrame, minimum: int) -> pd.DataFrame:
    """What is kept goes by the rounded figures, and by both arms together: going by either arm
    would keep a rare covariate just where chance has made it differ."""
    rows = exact[exact.is_binary.eq(True) & exact.is_judged.eq(True)].copy()
    for when in WHEN:
        shares, sizes = [], []
        for arm in ARMS:
            people = rows[f"{arm}_people_{when}"].astype(float)
            people = people.where(people >= BANDS_IN_A_SUMMARY * minimum)
            share = coarse_shares(rows[f"{arm}_mean_{when}"], people, minimum)
            # A heavy weight, or many entries, can make a few people a large share.
            share = share.where(rows[f"{arm}_having_{when}"].astype(float) >= minimum)
            rows[f"{arm}_mean_{when}"] = share
            shares.append(share.fillna((minimum - 1) / 2 / people))
            sizes.append(people)
        (target, comparator), (n, m) = shares, sizes
        variance = (target * (1 - target) + comparator * (1 - comparator)) / 2
        both = (target * n + comparator * m) / (n + m)
        rarer = np.minimum(both, 1 - both)
        # Any rarer, and what stands in for a small count would bias a pool of many sites.
        told = (rarer * np.minimum(n, m) >= 2 * minimum) & (variance > 0)
        rows[f"sdm_{when}"] = ((target - comparator) / np.sqrt(variance)).round(3).where(told)
    rounding = (minimum**2 - 1) / 12 * (n**-2 + m**-2) / variance
    spread = rows.design_effect.round(1).clip(lower=1) * (1 / n + 1 / m)
    rows["se_after"] = np.sqrt(spread + rounding).round(4).where(told)
    rows = rows.assign(rarer=rarer)[told & (np.maximum(target, comparator) >= RAREST_SHARE)]
    place = rows.groupby(_COMPARISON).rarer.rank(method="first", ascending=False)
    means = rows.filter(like="_mean_").round(5)
    rows = rows.assign(**means)[place.rank(method="first") <= MAX_BALANCE_ROWS]
    # The order of the site's covariates could follow their frequency.
    return rows.sort_values([*_COMPARISON, "covariate_id"])


def _preferences(densities: pd.DataFrame, sizes: pd.DataFrame, minimum: int) -> Iterator[Record]:
    for key, rows in densities.merge(sizes).groupby(_COMPARISON, sort=False):
        people = {arm: rows[f"{arm}_people_scored"].iloc[0] for arm in ARMS}
        if (fewer := min(people.values())) < BANDS_IN_A_SUMMARY * minimum:
            continue
        bins = 20 if fewer >= _BANDS_FOR_FINE_BINS * minimum else 10
        binned = rows.groupby((rows.preference * bins).astype(int))
        table = pd.DataFrame({"preference": (np.arange(bins) + 0.5) / bins})
        for arm in ARMS:
            shares = binned[f"{arm}_density"].mean() / bins
            whole = pd.Series(people[arm] // minimum * minimum, shares.index)
            table[f"{arm}_density"] = (coarse_shares(shares, whole, minimum) * bins).round(4)
        yield from table.assign(**dict(zip(_COMPARISON, key, strict=True))).to_dict("records")


def _follow_up(rows: pd.DataFrame, minimum: int) -> pd.DataFrame:
    people = rows.target_people_after.where(rows.arm == ARMS[0], rows.comparator_people_after)
    days = ((rows[PERCENTILES] / _DAYS_STEP).round() * _DAYS_STEP).clip(lower=1)
    return rows.assign(**days)[people.astype(float) >= BANDS_IN_A_SUMMARY * minimum]


def _curves(points: pd.DataFrame, estimates: pd.DataFrame, minimum: int) -> Iterator[Record]:
    """The numbers at risk stay home: with the exact events, they would give the exact people."""
    keys = [*_COMPARISON, "question_id"]
    shown = estimates[(estimates.status == Status.ESTIMATED) & ~estimates.protected.eq(True)]
    totals = shown.set_index(keys)[[f"{arm}_outcomes" for arm in ARMS]].dropna()
    for key, rows in points.dropna(subset="events").groupby(keys, sort=False):
        if key not in totals.index:
            continue
        days = CURVE_DAYS[rows.day.max() >= CURVE_DAYS]
        arms = [_on_days(rows[rows.arm == arm], days, minimum) for arm in ARMS]
        events = np.array([arm.events for arm in arms])
        total = totals.loc[key].to_numpy(float)
        rounded, last = events // minimum * minimum, np.zeros(2)
        for place, day in enumerate(days):
            # Two bands apart, the true counts are at least the minimum apart.
            step = rounded[:, place] - last >= 2 * minimum - (minimum == 1)
            rest = total // minimum * minimum - rounded[:, place] >= 2 * minimum - (minimum == 1)
            known = all(arm.survival.notna().iloc[place] for arm in arms)
            if known and step.all() and (rest | (events[:, place] == total)).all():
                last = rounded[:, place]
                for name, arm in zip(ARMS, arms, strict=True):
                    figures = arm.iloc[place][["survival", "lb", "ub"]].to_dict()
                    yield dict(zip(keys, key, strict=True)) | {"arm": name, "day": day} | figures


def _on_days(curve: pd.DataFrame, days: np.ndarray, minimum: int) -> pd.DataFrame:
    """The risk is the events over the people that it implies, each at the middle of its band."""
    curve = curve.sort_values("day")
    events, survival, lower, upper = (
        pd.Series(np.interp(days, curve.day.to_numpy(float), curve[name].to_numpy(float)))
        for name in ("events", "survival", "lb", "ub")
    )

    def middle(counts: pd.Series) -> pd.Series:
        return (counts + 1e-6) // minimum * minimum + (minimum - 1) / 2

    risk = (1 - survival).where(lambda each: each > 0)
    with np.errstate(divide="ignore", invalid="ignore"):
        # The stored band is on the log of the cumulative hazard.
        se = np.log(np.log(lower) / np.log(upper)) / (2 * Z_95) * survival * -np.log(survival)
        inflation = (2 * se**2 / (risk**2 * survival / events)).round().clip(lower=2) / 2
        people = middle(events / risk)
        left = (1 - middle(events) / people).where(people - middle(events) >= 2 * minimum)
        se = (1 - left) * np.sqrt(inflation * left / middle(events))
        power = np.exp(Z_95 * se / (left * -np.log(left)))
    table = pd.DataFrame({"survival": left, "lb": left**power, "ub": left ** (1 / power)})
    return table.where(power.notna()).round(6).assign(events=np.floor(events + 1e-6))
