"""How incidence and Table 1 leave a site. A bundle has these tables only if its study has them.

Strata, times at risk and the estimates' exact events overlap in so many ways that rounding alone
would let a small count be squeezed out between them. So cases also get noise, which has no bound.
"""

import hashlib
import struct

import numpy as np
import pandas as pd
from scipy.special import ndtri

from ohdsi_lite.core import Floats, Integers
from ohdsi_lite.incidence.rates import BLINDED, COMPUTED, IDS, STRATA, with_rates
from ohdsi_lite.io.zips import damaged
from ohdsi_lite.network.export.masking import ARMS, banded, cap_matches
from ohdsi_lite.network.export.noise import Cell, Noise
from ohdsi_lite.network.export.predictions import BANDS_IN_A_SUMMARY
from ohdsi_lite.stats.protection import NOISE_SD
from ohdsi_lite.store.columns import TablePolicy
from ohdsi_lite.store.tables import Tables

_KEYS = ["incidence", *IDS]
_WHEN = ("before", "after")
_USUAL_MINIMUM = 5  # A higher one brings more noise.
_BANDS_FOR_A_THIRD_DIGIT = 1000
_AGE_STEPS = np.array([0.1, 0.2, 0.5, 1, 2])
_MEAN_AGE = 1002
_AGE_SPREAD = 20  # years by which one person may well differ from the mean

DESCRIPTIVE_TABLES = {
    "incidence_definition": TablePolicy(
        "Which rates were asked for, and whether each is blinded. Nothing about patients.",
        as_stored=f"{' '.join(_KEYS)} target time_at_risk tar_start_with tar_start_offset "
        "tar_end_with tar_end_offset subgroup_name outcome outcome_name "
        "outcome_cohort_definition_id clean_window excluded_cohort excluded_cohort_definition_id "
        "target_name status",
    ),
    "incidence_age_group": TablePolicy(
        "The age groups of the rates. Nothing about patients.",
        as_stored="ref_id age_group_id age_group_name min_age max_age",
    ),
    "incidence": TablePolicy(
        "Rounded people; cases and days with noise, rounded; and the rates of just those figures. "
        "Only for strata with twice the minimum of people.",
        as_stored=" ".join([*_KEYS, *STRATA, "gender_name"]),
        counts="persons_at_risk_pe persons_at_risk",
        rewritten="person_days_pe person_days person_outcomes_pe person_outcomes outcomes_pe "
        "outcomes incidence_proportion_p100p proportion_lb proportion_ub incidence_rate_p100py "
        "rate_lb rate_ub",
    ),
    "table_one": TablePolicy(
        f"Table 1 of arms with at least {BANDS_IN_A_SUMMARY} times the minimum of people: shares "
        "of rounded counts, their differences, and the rounded mean age.",
        as_stored="analysis exposure_id heading characteristic covariate_id analysis_id is_binary",
        counts=" ".join(f"{arm}_people_{when}" for when in _WHEN for arm in ARMS),
        rewritten=" ".join(["line", *(f"{c}_{when}" for when in _WHEN for c in (*ARMS, "sdm"))]),
    ),
}


def masked_descriptions(results: Tables, noise: Noise | None, minimum: int) -> Tables:
    """A site that allows exact profiles has no `noise`, and its counts are only rounded."""
    tables = {}
    if len(results["incidence_definition"]):
        tables = {name: results[name] for name in ("incidence_definition", "incidence_age_group")}
        tables["incidence"] = _incidence(results, noise, minimum)
    if len(rows := _table_one(results, minimum)):
        tables["table_one"] = rows
    return {name: rows[DESCRIPTIVE_TABLES[name].columns] for name, rows in tables.items()}


def check_descriptions(tables: Tables) -> None:
    """Of a bundle that is read."""
    defined, rates, ages = (tables[f"incidence{n}"] for n in ("_definition", "", "_age_group"))
    named = [*_KEYS, "target_name", "outcome_name", "time_at_risk", "subgroup_name", "clean_window"]
    figures = rates.filter(regex="^(incidence_|rate_|proportion_)").astype(float)
    lines = tables["table_one"][["analysis", "exposure_id", "line", "characteristic", "is_binary"]]
    requirements = {
        "a rate does not say what it is of": defined[named].notna().all(axis=None)
        and defined.status.isin([BLINDED, COMPUTED]).all()
        and ages[["ref_id", "age_group_id", "age_group_name"]].notna().all(axis=None),
        "a rate is there twice": not defined.duplicated(_KEYS).any()
        and not rates.duplicated([*_KEYS, *STRATA]).any()
        and not ages.duplicated(["ref_id", "age_group_id"]).any(),
        "a rate is negative or infinite": not ((figures < 0) | np.isinf(figures)).any(axis=None),
        "a rate has no interval": (rates.incidence_rate_p100py.isna() | (rates.rate_ub > 0)).all()
        and (rates.incidence_proportion_p100p.isna() | (rates.proportion_ub > 0)).all(),
        "a line of Table 1 does not say what it is of": lines.notna().all(axis=None),
    }
    for fault, holds in requirements.items():
        if not holds:
            raise damaged(fault)


def _incidence(results: Tables, noise: Noise | None, minimum: int) -> pd.DataFrame:
    rows = results["incidence"]
    if minimum == 1:
        return rows
    # That a stratum has a row would tell of its few people, so it has none.
    rows = rows[(rows.persons_at_risk_pe >= 2 * minimum) | rows[STRATA].isna().all(axis=1)]
    cells = rows[_KEYS].merge(results["incidence_definition"], "left", _KEYS)
    draws = _Draws(noise, cells, minimum)
    people = rows.persons_at_risk_pe.to_numpy(float)
    enough, shown = people >= 2 * minimum, {}
    for when in ("_pe", ""):
        at_risk = banded(rows[f"persons_at_risk{when}"], minimum).to_numpy(float)
        cases, events = (
            rows[name + when].to_numpy(float) for name in ("person_outcomes", "outcomes")
        )
        told = _nearest(cases + draws.of(cases, "cases"), minimum)
        # Where cases are few, their events would tell how often those few people had it.
        few = (cases < minimum) | (told < minimum)
        all_told = np.maximum(_nearest(events + draws.of(events, "cases"), minimum), told)
        shown[f"persons_at_risk{when}"] = at_risk
        shown[f"person_outcomes{when}"] = np.where(few, -minimum, np.minimum(told, at_risk))
        shown[f"outcomes{when}"] = np.where(few, np.nan, all_told)

    # A fixed time at risk would count people, and a clean window cases. So days are told in
    # people's worth, and those after removal only where the cases are.
    mean = rows.person_days_pe.to_numpy(float) / np.maximum(people, 1)
    fine = people >= _BANDS_FOR_A_THIRD_DIGIT * minimum
    unit = 10 ** (np.floor(np.log10(np.maximum(mean, 1))) - np.where(fine, 2, 1))
    typical = np.round(mean / unit) * unit
    blur = draws.of(people, "days")
    for when in ("_pe", ""):
        worth = rows[f"person_days{when}"].to_numpy(float) / np.maximum(mean, 1)
        days = np.round(typical * _nearest(worth + blur, minimum))
        shown[f"person_days{when}"] = np.where(days > 0, days, np.nan)
    shown["person_days"][np.isnan(shown["outcomes"])] = np.nan
    counts = {name: pd.array(np.where(enough, n, np.nan), "Int64") for name, n in shown.items()}
    return with_rates(rows.assign(**counts), slack=(minimum + 1) // 2)


def _nearest(counts: Floats, minimum: int) -> Floats:
    """Not down, which would bias every rate."""
    return np.floor(counts / minimum + 0.5) * minimum


class _Draws:
    """The same count of the same cohorts gets the same noise, so repeats cannot be averaged."""

    def __init__(self, noise: Noise | None, rows: pd.DataFrame, minimum: int) -> None:
        self._sd = NOISE_SD * max(minimum / _USUAL_MINIMUM, 1) if noise else 0
        groups = rows.groupby(["target", "outcome"], sort=False)
        self._cell: Integers = groups.ngroup().to_numpy()
        pairs = [Cell(*pair) for pair in groups.size().index]
        cells = {"cases": pairs, "days": [Cell(cell.cohort, cell.cohort) for cell in pairs]}
        self._keys: dict[str, list[bytes]] = {}
        for kind, listed in cells.items() if noise else ():
            keys = {
                cell: struct.pack("3d", *(noise.draw(cell, "incidence", kind, n) for n in range(3)))
                for cell in set(listed)
                if noise
            }
            self._keys[kind] = [keys[cell] for cell in listed]

    def of(self, counts: Floats, kind: str) -> Floats:
        if not self._sd:
            return np.zeros(counts.size)
        distinct, place = np.unique(self._cell << 40 | counts.astype(np.int64), return_inverse=True)
        keys, bits = self._keys[kind], np.empty(distinct.size)
        for number, both in enumerate(distinct.tolist()):
            count = (both % 2**40).to_bytes(5)
            mixed = hashlib.blake2b(count, key=keys[both >> 40], digest_size=6)
            bits[number] = int.from_bytes(mixed.digest())
        return self._sd * ndtri((bits + 0.5) / 2**48)[place]


def capped_people(rows: pd.DataFrame, tables: Tables, minimum: int) -> pd.DataFrame:
    """The rounded people of rows of `table_one`. Matches follow the rounded target."""
    columns = DESCRIPTIVE_TABLES["table_one"].counts.split()
    people = rows[["analysis"]].assign(**{c: banded(rows[c], minimum) for c in columns})
    cap_matches(people, "people_after", tables)
    return people[columns]


def coarse_shares(shares: pd.Series, people: pd.Series, minimum: int) -> pd.Series:
    """A rounded count over the rounded people. It is missing if either is small."""
    whole = people.astype(float) // minimum * minimum
    enough = (shares * people.astype(float) > minimum - 1e-6) & (
        whole >= BANDS_IN_A_SUMMARY * minimum
    )
    # Of the rounded people, and to the nearest band, so that 100% does not say that none lack it.
    return (_nearest(shares.to_numpy(float) * whole.to_numpy(), minimum) / whole).where(enough)


def _table_one(results: Tables, minimum: int) -> pd.DataFrame:
    exact = results["table_one"]
    # A mean of any other number has no known spread, and so may be nearly one person's value.
    exact = exact[exact.is_binary.astype(bool) | (exact.covariate_id == _MEAN_AGE)]
    people = capped_people(exact, results, minimum)
    rows, binary = exact.assign(**people), exact.is_binary.astype(bool)
    for when in _WHEN:
        for arm in ARMS:
            mean, size = exact[f"{arm}_{when}"], people[f"{arm}_people_{when}"].astype(float)
            share = coarse_shares(mean, size, minimum)
            # A heavy weight, or many entries, can make a few people a large share.
            having = exact[f"{arm}_having_{when}"].astype(float)
            # That nearly all lack a value, say, would tell that a few have one.
            others = exact[f"{arm}_people_{when}"].astype(float) - having
            share = share.where((having >= minimum) & ((others >= minimum) | (minimum == 1)))
            least = _AGE_SPREAD * minimum / size.where(size >= BANDS_IN_A_SUMMARY * minimum)
            step = _AGE_STEPS[np.searchsorted(_AGE_STEPS[:-1], least.fillna(0))]
            age = ((mean / step).round() * step).round(1).where(least.notna())
            rows[mean.name] = share.where(binary, age)
        target, comparator = (rows[f"{arm}_{when}"].where(binary) for arm in ARMS)
        spread = np.sqrt((target * (1 - target) + comparator * (1 - comparator)) / 2)
        rows[f"sdm_{when}"] = ((target - comparator) / spread).mask(target == comparator, 0)
    # That a characteristic has a line, or a number, would tell that somebody has it.
    rows = rows[rows[[f"{arm}_before" for arm in ARMS]].notna().any(axis=1)]
    return rows.assign(line=rows.groupby(["analysis", "exposure_id"]).cumcount() + 1)
