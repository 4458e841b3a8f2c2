"""Results as they may leave a site.

Hiding only the small counts fails, since they are differences of large ones. So people are counted
only by bands, as wide as the minimum, and what would give a finer count is not exported. An
estimate's events are exact, or else already randomised: see `protection`.
"""

import json
from collections.abc import Collection

import numpy as np
import pandas as pd

from ohdsi_lite.core import Status, Verdict
from ohdsi_lite.designs import DESIGNS
from ohdsi_lite.network.export.policy import DESIGN_POLICY, EXPORT_POLICY
from ohdsi_lite.store.tables import Tables

ARMS = ("target", "comparator")

# These compare shares of the arms. To two decimals, a step is a band or more in large arms.
_SHARE_DIAGNOSTICS = [name for d in DESIGNS.values() for name, g in d.gauges.items() if g.exported]
_BANDS_IN_A_LARGE_ARM = 100
_VERSION = r"none|[vV]?\d+(\.\d+)*( \d\d-[A-Za-z]{3}-\d\d)?"

# The site's own reasons can hold counts.
_NOT_ESTIMABLE = "The data give no estimate; the site's own report says why."
_NOT_CALIBRATED = "The controls give no error model; the site's own report says why."
_LEFT_OUT = "The site's own report says why."
_BLINDED = {
    Verdict.OPEN.value: "It fails no diagnostic, and is ready to be unblinded.",
    Verdict.POOL_ONLY.value: "It fails no diagnostic but perhaps power, so it may join a pool.",
    Verdict.SEALED.value: "It does not pass its diagnostics.",
}


def masked(results: Tables, minimum: int) -> Tables:
    """The allowed tables and columns of a site's results."""
    tables = {
        name: results[name]
        .reindex(columns=allowed.columns)
        .assign(**{c: banded(results[name][c], minimum) for c in allowed.counts.split()})
        for name, allowed in EXPORT_POLICY.items()
    }
    study, calibration = tables["study"], tables["calibration"]
    for column in ("cdm_version", "vocabulary_version"):
        study[column] = study[column].where(study[column].fillna("").str.fullmatch(_VERSION), None)
    calibration["reason"] = calibration.reason.where(calibration.reason.isna(), _NOT_CALIBRATED)
    _hide_few_cases(tables, minimum)
    _cap_matched(tables)
    tables["estimate"] = _estimates(tables["estimate"], results["estimate"], minimum)
    tables["diagnostic"]["value"] = _values(tables["diagnostic"], tables["estimate"], minimum)
    return tables


def of_everyone(results: Tables, but: Collection[str] = ()) -> Tables:
    """Without the rows that are about a subgroup, other than in the tables named."""
    within = results["estimate"].dropna(subset="subgroup")

    def kept(rows: pd.DataFrame) -> pd.DataFrame:
        for key in {"exposure_id", "question_id", "control_set"}.intersection(rows.columns):
            rows = rows[~rows[key].isin(within[key])]
        return rows.reset_index(drop=True)

    return {n: rows if n in but or within.empty else kept(rows) for n, rows in results.items()}


def banded(counts: pd.Series, minimum: int) -> pd.Series:
    """Rounded down to a multiple of the minimum. The lowest band is written as its negative."""
    return (counts.astype("Int64") // minimum * minimum).replace(0, -minimum)


def compare_cohorts(rows: pd.DataFrame, tables: Tables) -> pd.Series:
    """Whether each row counts the people of two cohorts, and not the cases of its outcome."""
    analyses, designs = tables["analysis"], [n for n, d in DESIGNS.items() if d.needs_comparator]
    return rows.analysis.isin(analyses.analysis[analyses.design.isin(designs)])


def _hide_few_cases(tables: Tables, minimum: int) -> None:
    """Five to nine cases, split into two masked counts, would leave each little room."""
    for name in ("cohort", "attrition", *DESIGN_POLICY, "estimate"):
        rows = tables[name]
        of_cases = True if name == "cohort" else ~compare_cohorts(rows, tables)
        for column in EXPORT_POLICY[name].counts.split():
            rows[column] = rows[column].mask(of_cases & (rows[column].fillna(0) < 2 * minimum - 1))


def reasons(estimates: pd.DataFrame) -> pd.Series:
    words = estimates.verdict.map(_BLINDED).astype(object)
    words = words.where(estimates.status == Status.BLINDED, _NOT_ESTIMABLE)
    return words.where(estimates.status != Status.ESTIMATED, None)


def _cap_matched(tables: Tables) -> None:
    steps = tables["attrition"]
    last = steps.step == steps.groupby(["analysis", "question_id"]).step.transform("max")
    cap_matches(tables["estimate"], "subjects", tables)
    for measure in ("subjects", "entries"):
        cap_matches(steps, measure, tables, after_matching=last)


def cap_matches(
    rows: pd.DataFrame, measure: str, tables: Tables, *, after_matching: pd.Series | bool = True
) -> None:
    """Thirty controls at ten a case are three cases, so matches follow the rounded cases."""
    analyses = json.loads(tables["study"].protocol.iloc[0])["analyses"]
    ratios = {name: DESIGNS[each["design"]].most_matches(each) for name, each in analyses.items()}
    either = [name for name, a in analyses.items() if DESIGNS[a["design"]].matches_both_ways(a)]
    ratio = rows.analysis.map(ratios).fillna(1)
    for one, many, applies in (
        ("target", "comparator", ratio > 1),
        ("comparator", "target", (ratio > 1) & rows.analysis.isin(either)),
    ):
        matches = rows[f"{many}_{measure}"]
        most = ratio.astype(int) * rows[f"{one}_{measure}"].where(lambda n: n > 0)
        rows[matches.name] = matches.mask(applies & after_matching, np.minimum(matches, most))


def _estimates(rows: pd.DataFrame, exact: pd.DataFrame, minimum: int) -> pd.DataFrame:
    for arm in ARMS:
        events = rows[f"{arm}_outcomes"].astype("Int64")
        rows[events.name] = events.mask(events.fillna(minimum) < minimum, -minimum)
        # With a fixed time at risk, a total of days would be an exact count of people.
        people = exact[f"{arm}_subjects"].astype(float).where(lambda n: n > 0)
        mean = exact[f"{arm}_days"].astype(float) / people
        shown = rows[f"{arm}_subjects"].where(lambda n: n > 0)
        rows[f"{arm}_days"] = shown * mean.map(lambda x: float(f"{x:.2g}")).round().astype("Int64")
        # A positive control's events, and so its cases, are a known multiple of its parent's.
        rows.loc[rows.true_rr > 1, [f"{arm}_subjects", f"{arm}_outcomes", f"{arm}_days"]] = pd.NA
    left_out = rows.left_out.where(rows.left_out.isna(), _LEFT_OUT)
    return rows.assign(reason=reasons(rows), left_out=left_out)


def _values(diagnostics: pd.DataFrame, estimates: pd.DataFrame, minimum: int) -> pd.Series:
    smaller = estimates[[f"{arm}_subjects" for arm in ARMS]].astype(float).fillna(0).min(axis=1)
    large = estimates[smaller >= _BANDS_IN_A_LARGE_ARM * minimum]

    def among_large(key: str) -> pd.Series:
        keys = ["analysis", key]
        return diagnostics.set_index(keys).index.isin(large.set_index(keys).index)

    shared = diagnostics.question_id.isna()
    shown = np.where(shared, among_large("exposure_id"), among_large("question_id"))
    rounded = diagnostics.value.round(2).where(shown & diagnostics.name.isin(_SHARE_DIAGNOSTICS))
    return diagnostics.value.where(diagnostics.name == "ease", rounded)
