"""Bundles of made-up sites, from counts of events in two arms of equal time."""

import json
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd

from ohdsi_lite.io import zips
from ohdsi_lite.network import bundles
from ohdsi_lite.network.export.policy import EXPORT_POLICY
from ohdsi_lite.network.typed_csv import as_results, result_types, to_csv
from ohdsi_lite.results.rows import estimate_columns, profile_rows
from ohdsi_lite.stats.calibration import fit_calibration
from ohdsi_lite.stats.profile import maximise

PROTOCOL = {"analyses": {"main": {"design": "cohort_method", "outcome_model": "cox"}}}
IDS = {"analysis": "main", "exposure_id": "e"}


@cache
def estimate_of(exposed, unexposed):
    total = exposed + unexposed
    return maximise(
        lambda x: (exposed * x - total * np.logaddexp(0, x), exposed - total / (1 + np.exp(-x)))
    )


def site(name, questions, controls, *, verdict="open", state="unblinded", unbalanced=()):
    """`questions` and `controls` map a name to its events. A control (parent, ratio) is positive.

    `state` is blinded, unblinded or overridden.
    """
    rows, points, checks = [], [], []
    for key, events in (questions | controls).items():
        asked, estimate = key in questions, estimate_of(*events)
        parent, true_rr = key if isinstance(key, tuple) else (None, None if asked else 1.0)
        ids = IDS | {"question_id": str(key)}
        row = ids | {"control_set": "new against old", "target": "new", "comparator": "old"}
        row |= {"outcome": parent or key, "true_rr": true_rr, "parent_id": parent}
        row |= {"target_subjects": 1000, "comparator_subjects": 1000, "believed_effect": False}
        is_open = state == "overridden" or (state, verdict) == ("unblinded", "open")
        if is_open or not asked:
            row |= estimate_columns(estimate)
            row |= {"target_outcomes": events[0], "comparator_outcomes": events[1]}
        if is_open or not asked or (state, verdict) == ("unblinded", "pool_only"):
            points += [ids | point for point in profile_rows(estimate)]
        if asked:
            row |= {"verdict": verdict, "overridden": is_open and verdict != "open"}
        else:
            row["used_for_calibration"] = not estimate.reason and key not in unbalanced
        failing = {"balance": key in unbalanced or (asked and verdict == "sealed")}
        failing["mdrr"] = asked and verdict == "pool_only"
        checks += [ids | {"name": n, "status": "fail" if f else "pass"} for n, f in failing.items()]
        rows.append({"status": "blinded", "log_rr": np.nan, "se_log_rr": np.nan} | row)
    estimates, model = _calibrated(pd.DataFrame(rows))
    unblinding = (
        [] if state == "blinded" else [{"in_force": True, "override": state == "overridden"}]
    )
    tables = {
        "study": pd.DataFrame([{"title": "A network", "protocol": json.dumps(PROTOCOL)}]),
        "analysis": pd.DataFrame([{"analysis": "main", "design": "cohort_method"}]),
        "estimate": estimates,
        "calibration": pd.DataFrame([model | {"analysis": "main"}]),
        "calibration_bound": pd.DataFrame([model | {"analysis": "main", "se_log_rr": 0.0}]),
        "likelihood_profile": pd.DataFrame(points),
        "diagnostic": pd.DataFrame(checks),
        "unblinding": pd.DataFrame(unblinding),
    }
    labelled = {key: rows.assign(site=name, protocol_hash="p") for key, rows in tables.items()}
    return bundles.Bundle(name, "p", {"format": bundles.FORMAT}, as_results(labelled))


def in_comparisons(bundle, pairs):
    """The same site, with its one comparison repeated for each target and comparator."""
    arms = pd.DataFrame(pairs, columns=["target", "comparator"])
    arms["exposure_id"] = arms["control_set"] = arms.target + " against " + arms.comparator
    tables = dict(bundle.tables)
    for name, rows in bundle.tables.items():
        if len(rows) and {"exposure_id", "control_set"} & set(rows):
            each = arms.merge(rows.drop(columns=arms.columns, errors="ignore"), "cross")
            for column in {"question_id", "parent_id"} & set(rows):
                each[column] = each.exposure_id + ": " + each[column]
            tables[name] = each[rows.columns]
    return replace(bundle, tables=as_results(tables))


def _calibrated(rows):
    used = rows[rows.used_for_calibration.eq(True)]
    family = used.parent_id.where(used.parent_id.notna(), used.question_id)
    fitted = fit_calibration(used.assign(true_log_rr=np.log(used.true_rr), family=family))
    found = fitted.apply(rows.log_rr, rows.se_log_rr)
    ratios = {"cal_rr": "cal_log_rr", "cal_ci_95_lb": "cal_log_lb", "cal_ci_95_ub": "cal_log_ub"}
    rows = rows.join(found).assign(**{k: np.exp(found[log]) for k, log in ratios.items()})
    model = vars(fitted.error_model) | {"null_mean": fitted.null.mean, "null_sd": fitted.null.sd}
    [lower], [upper] = fitted.significance_bounds(0.0)
    return rows, model | {"control_set": "new against old", "lower": lower, "upper": upper}


def write(bundle, path):
    members = {
        f"{name}.csv": to_csv(bundle.tables[name][allowed.columns], result_types(name))
        for name, allowed in EXPORT_POLICY.items()
    }
    facts = {"site": bundle.site, "protocol_hash": bundle.protocol_hash, "source": bundle.site}
    sealed = zips.with_manifest(members, bundles.FORMAT, bundles.FORMAT_VERSION, **facts)
    zips.write_zip(path, sealed)
    return path
