"""A site's estimates as they leave: protected or rounded, and then calibrated again."""

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ohdsi_lite.calibration.control_sets import ControlSet
from ohdsi_lite.core import POWER, Check, Estimate, LikelihoodProfile, Status, Verdict, for_everyone
from ohdsi_lite.designs import DESIGNS, estimand_of
from ohdsi_lite.designs.words import Estimand
from ohdsi_lite.network.export.masking import ARMS, compare_cohorts
from ohdsi_lite.network.export.noise import Noise
from ohdsi_lite.network.export.policy import OF_SUBGROUPS
from ohdsi_lite.network.export.protection import Key, Protected, protect
from ohdsi_lite.results.multiplicity import with_q_values
from ohdsi_lite.results.rows import estimate_columns, profile_rows
from ohdsi_lite.results.schema import metadata
from ohdsi_lite.stats.meta import Curve
from ohdsi_lite.stats.power import minimum_detectable_ratio
from ohdsi_lite.stats.profile import GRID
from ohdsi_lite.store.columns import Discloses
from ohdsi_lite.store.tables import Record, TableBuilder, Tables
from ohdsi_lite.study.model import CalibrationSettings

DECIMALS = 3  # of a log ratio
_KEY = ["analysis", "question_id"]
_CALIBRATION = ("calibration", "calibration_bound", "calibration_level", "metric")
_NO_EFFECT: Record = {
    column.name: None
    for column in metadata.tables["estimate"].columns
    if column.info["discloses"] is Discloses.EFFECT
}


def released(results: Tables, pool_counts: pd.DataFrame, noise: Noise, minimum: int) -> Tables:
    """The results, with no figure left that follows from an estimate other than as released."""
    protocol = json.loads(results["study"].protocol[0])
    rows, two_cohorts = results["estimate"], compare_cohorts(results["estimate"], results)
    counted = rows.set_index(_KEY).fillna(pool_counts.set_index(_KEY)).reset_index()
    profiles = {
        key: LikelihoodProfile(*points[["log_rr", "log_likelihood", "slope"]].to_numpy(float).T)
        for key, points in results["likelihood_profile"].groupby(_KEY)
    }
    counted["kind"] = _kinds(rows, protocol["analyses"])
    protected = protect(counted, profiles, two_cohorts, noise, minimum)
    discreet = _power_would_tell(results, protected, minimum)
    shifts = _shifts_to_rounded_people(rows, protocol["analyses"], minimum)

    tables = TableBuilder()
    for row, shift, of_cohorts in zip(rows.to_dict("records"), shifts, two_cohorts, strict=True):
        key = row["analysis"], row["question_id"]
        if (row["analysis"], row["parent_id"]) in protected:
            continue  # a positive control holds its parent's events
        if key in protected:
            shown, estimate = _protected(row, protected[key], of_cohorts=of_cohorts)
        else:
            shown, estimate = _rounded(row, profiles.get(key), shift)
        # A subgroup opens no further than everyone.
        unseen = key in discreet or (key[0], for_everyone(key[1])) in discreet
        if unseen and row["verdict"] in (Verdict.OPEN, Verdict.POOL_ONLY):
            shown |= {"status": Status.BLINDED.value, "verdict": Verdict.POOL_ONLY.value}
            shown["overridden"] = False
        if Status.BLINDED in (row["status"], shown["status"]):
            shown |= _NO_EFFECT | {"status": Status.BLINDED.value}
        ids = {name: row[name] for name in (*_KEY, "exposure_id", "site", "protocol_hash")}
        tables.add({"estimate": [shown]})
        tables.add({"likelihood_profile": _points(estimate, row)}, **ids)
    built, checks = tables.build(), results["diagnostic"].copy()
    hidden = (checks.name == POWER) & checks.set_index(_KEY).index.isin(discreet)
    checks.loc[hidden, "status"] = Check.NOT_EVALUATED.value
    made = {name: built.get(name, results[name][:0]) for name in ("estimate", "likelihood_profile")}
    kept = checks.question_id.isna() | checks.question_id.isin(made["estimate"].question_id)
    return _calibrated(results | made | {"diagnostic": checks[kept]}, protocol)


def _kinds(rows: pd.DataFrame, analyses: Mapping[str, Any]) -> list[tuple[str, Estimand]]:
    """Counts of one design can add up to each other, if they are of different people or days."""
    asked = list(zip(rows.analysis, rows.own_settings, strict=True))
    kinds = {
        (name, own): (
            analyses[name]["design"] if name in analyses else name,
            estimand_of(name, analyses, own),
        )
        for name, own in set(asked)
    }
    return [kinds[each] for each in asked]


def _protected(row: Record, sent: Protected, *, of_cohorts: bool) -> tuple[Record, Estimate]:
    """Days end at an event, and a case design's people are its cases, so neither is told."""
    estimate = sent.estimate or Estimate(reason="withheld")
    shown = row | _NO_EFFECT | _figures(estimate) | {"protected": True}
    for arm, events in zip(ARMS, sent.events, strict=True):
        shown[f"{arm}_outcomes"] = events
        if not of_cohorts:
            shown[f"{arm}_subjects"] = None
    return shown, estimate


def _rounded(
    row: Record, profile: LikelihoodProfile | None, shift: float
) -> tuple[Record, Estimate]:
    """The whole curve moves with its estimate, or its peak would give the digits back."""
    counts = {name: row[name] for name in _NO_EFFECT if name.endswith(("_outcomes", "_days"))}
    shown = row | _NO_EFFECT | counts | {"protected": False}
    curve = profile and Curve.through(profile.log_rr, profile.log_likelihood, profile.slope)
    if curve:
        profile = curve.profile(GRID, round(curve.likeliest + shift, DECIMALS) - curve.likeliest)
    if math.isnan(row["log_rr"]):
        return shown, Estimate(profile=profile)
    with np.errstate(divide="ignore"):
        log_rr, lower, upper = np.log([row["rr"], row["ci_95_lb"], row["ci_95_ub"]]) + shift
    estimate = Estimate(log_rr, lower, upper, profile)
    return shown | _figures(estimate), estimate


def _figures(estimate: Estimate) -> Record:
    logs = {name: getattr(estimate, name) for name in ("log_rr", "log_lb", "log_ub")}
    # An interval narrower than the last digit keeps a width.
    decimals = DECIMALS + 2 * (estimate.se_log_rr < 0.01)
    rounded: dict[str, Any] = {name: float(np.round(x, decimals)) for name, x in logs.items()}
    return estimate_columns(replace(estimate, **rounded))


def _points(estimate: Estimate, row: Record) -> list[Record]:
    """Controls keep to the one grid on which calibration reads them."""
    return [
        {
            name: float(f"{value:.5g}" if abs(value) > 10 else f"{value:.3f}")
            for name, value in p.items()
        }
        for p in profile_rows(estimate)
        if row["verdict"] or abs(p["log_rr"]) <= GRID[-1]
    ]


def _power_would_tell(
    results: Tables, protected: Mapping[Key, Protected], minimum: int
) -> set[Key]:
    """If both counts are small, or may prove so once unblinded, their total can settle them."""
    least = minimum_detectable_ratio(2 * minimum - 1, 0.5)
    power = results["diagnostic"][results["diagnostic"].name == POWER]
    rows = results["estimate"].merge(power.loc[~(power.value <= least), _KEY])
    profiled = set(results["likelihood_profile"].set_index(_KEY).index)
    return {
        key
        for key, status in zip(rows.set_index(_KEY).index, rows.status, strict=True)
        if (
            protected[key].thin
            if key in protected
            else status == Status.BLINDED and key not in profiled and minimum > 1
        )
    }


def _shifts_to_rounded_people(
    rows: pd.DataFrame, analyses: Mapping[str, Any], minimum: int
) -> pd.Series:
    """A crude ratio with its events gives the ratio of people, and two such the few who differ."""
    crude = [name for name, a in analyses.items() if DESIGNS[a["design"]].is_crude(a)]
    shift = pd.Series(0.0, rows.index)
    for arm, sign in zip(ARMS, (1, -1), strict=True):
        people = rows[f"{arm}_subjects"].astype(float)
        for _, counts in people[rows.analysis.isin(crude) & (people >= minimum)].groupby(rows[arm]):
            sizes = np.unique(counts)
            close = np.diff(sizes) < minimum
            telling = counts[counts.isin(np.r_[sizes[1:][close], sizes[:-1][close]])]
            shift[telling.index] += sign * np.log(telling / (telling // minimum * minimum))
    return shift


def _calibrated(tables: Tables, protocol: Mapping[str, Any]) -> Tables:
    """The site's own error models were fitted to its exact estimates, and would reveal them."""
    settings = CalibrationSettings.model_validate(protocol["calibration"])
    rows, checks, profiles = (tables[n] for n in ("estimate", "diagnostic", "likelihood_profile"))
    if rows.empty:
        return tables
    numbers = [name for name in _NO_EFFECT if not name.startswith(ARMS)]
    rows = rows.astype(dict.fromkeys([*numbers, "true_rr"], float)).rename_axis("place")
    built, labels = TableBuilder(), tables["study"].iloc[0][["site", "protocol_hash"]].to_dict()
    for (analysis, name), own in rows.groupby(["analysis", "control_set"], sort=False):
        of_analysis = (each[each.analysis == analysis] for each in (checks, profiles))
        diagnostics, points = of_analysis
        controls = ControlSet(own, diagnostics, settings, None, points)
        found = controls.tables()
        keys = labels | {"analysis": analysis, "control_set": name}
        whole = own.subgroup.isna().all()
        built.add({t: found.get(t, []) for t in _CALIBRATION if whole or t in OF_SUBGROUPS}, **keys)
        for each in (controls.calibrated(own[own.true_rr.isna()]), controls.controls):
            built.add({"estimate": each.reset_index()})
        ease = (checks.name == "ease") & (checks.analysis == analysis)
        ease &= checks.question_id.isin(own.question_id)
        checks = checks.assign(
            value=checks.value.mask(ease, controls.summary().get("ease", np.nan))
        )
    made = {name: tables[name][:0] for name in _CALIBRATION} | built.build()
    rows = made["estimate"].sort_values("place", ignore_index=True).drop(columns="place")
    return (
        tables
        | made
        | {"estimate": with_q_values(rows, protocol["analyses"]), "diagnostic": checks}
    )
