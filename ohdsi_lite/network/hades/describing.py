"""What a results folder tells of its site beside the estimates, as the tables of a bundle."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from ohdsi_lite.core import Verdict
from ohdsi_lite.designs.cohort_method.table_one import table_lines
from ohdsi_lite.designs.settings import Moment
from ohdsi_lite.incidence.rates import BLINDED, COMPUTED, IDS, STRATA, with_rates
from ohdsi_lite.incidence.settings import IncidenceWindow
from ohdsi_lite.network.export.evidence import WHEN
from ohdsi_lite.network.export.masking import ARMS
from ohdsi_lite.network.hades.folder import ResultsFolder
from ohdsi_lite.network.hades.model import COMPARING, FOLLOW_UP, SURVIVAL
from ohdsi_lite.store.tables import Tables

_SHARED = COMPARING.key[:2]
_OURS = ["analysis", "exposure_id"]
_AGE = 1002
_SCORES = (901, 902, 903, 904, 926)  # the analyses of Table 1's covariates that are not yes or no


def comparison_tables(folder: ResultsFolder, rows: pd.DataFrame) -> Tables:
    """`rows` are the questions of the comparisons. A curve is kept only if its question is open."""
    people = {f"{arm}_people_after": (f"{arm}_subjects", "max") for arm in ARMS}
    shared = rows.groupby([*_SHARED, *_OURS], as_index=False).agg(**people)
    asked = rows.loc[rows.true_rr.isna(), [*COMPARING.key, *_OURS, "question_id", "verdict"]]
    opened = asked[asked.verdict == Verdict.OPEN]
    # HADES's follow-up ends at the outcome, so it hints at the effect. Ours does not.
    days = folder.rows("cm_follow_up_dist").merge(asked if folder.by_us else opened)
    days, curves = days.drop_duplicates(_OURS), folder.rows("cm_kaplan_meier_dist").merge(opened)
    scores = folder.rows("cm_preference_score_dist").merge(shared)
    balance = _balance(folder, shared)
    return {
        "covariate_balance": balance[np.isfinite(balance.sdm_after)],
        "table_one": pd.concat([*_table_one(balance)] or [pd.DataFrame()]),
        "preference_score": scores.rename(columns={"preference_score": "preference"}),
        "follow_up": _by_arm(days.drop(columns="question_id"), FOLLOW_UP),
        "kaplan_meier": _by_arm(curves.rename(columns={"time_day": "day"}), SURVIVAL),
    }


def _by_arm(rows: pd.DataFrame, columns: dict[str, str]) -> pd.DataFrame:
    arms = [
        rows.assign(arm=arm, **{ours: rows[f"{arm}_{theirs}"] for ours, theirs in columns.items()})
        for arm in ARMS
    ]
    return pd.concat(arms).dropna(subset=list(columns), how="all")


def _balance(folder: ResultsFolder, shared: pd.DataFrame) -> pd.DataFrame:
    """Version 5 gives no variance, so there it is that of two arms without weights."""
    names = folder.rows("cm_covariate").drop(columns="database_id")
    rows = folder.rows("cm_shared_covariate_balance").merge(shared).merge(names, "left")
    sizes = [rows[f"{arm}_people_after"].astype(float).where(lambda n: n > 0) for arm in ARMS]
    given = "std_diff_var_after" in folder.tables.get("cm_shared_covariate_balance", ())
    variance = rows.std_diff_var_after if given else 1 / sizes[0] + 1 / sizes[1]
    # A negative mean marks a small count.
    means = rows[[f"{arm}_mean_{when}" for arm in ARMS for when in WHEN]].where(lambda x: x >= 0)
    return rows.assign(
        **means,
        **{f"sdm_{when}": rows[f"std_diff_{when}"] for when in WHEN},
        se_after=np.sqrt(variance.where(np.isfinite(variance) & (variance > 0))),
    )


def _table_one(balance: pd.DataFrame) -> Iterator[pd.DataFrame]:
    named = balance.dropna(subset="covariate_name").drop(columns="analysis_id")
    named = named.assign(analysis_id=named.covariate_id % 1000)
    named["is_binary"] = ~(named.analysis_id.isin(_SCORES) | (named.covariate_id == _AGE))
    for _, known in named.groupby(_OURS):
        if lines := [*table_lines(known)]:
            table = pd.DataFrame(lines).set_index("column")
            means = {f"{a}_{w}": known[f"{a}_mean_{w}"] for a in ARMS for w in WHEN}
            figures = known[[*_OURS, "sdm_before", "sdm_after"]].assign(**means)
            yield table.join(figures).assign(line=np.arange(1, len(table) + 1))


def incidence_tables(
    folder: ResultsFolder, names: Mapping[int, str], blinded: set[tuple[int, int]]
) -> Tables:
    """As at a site of ours, no rate is shown of a cohort and an outcome that are `blinded`, nor of
    their parents and subsets."""
    rates = folder.rows("ci_incidence_summary").fillna({"ref_id": 1})
    if rates.empty:
        return {}
    rates = rates.dropna(subset=IDS).drop_duplicates([*IDS, *STRATA])
    defined = rates[IDS].drop_duplicates()
    for name in ("target", "outcome", "tar", "subgroup"):
        defined = defined.merge(folder.rows(f"ci_{name}_def"), "left")

    def text(column: str) -> pd.Series:
        return defined[column].astype("string").fillna("?")

    pairs = defined[["target_cohort_definition_id", "outcome_cohort_definition_id"]].fillna(-1)
    root = _roots(folder)
    closed = {(root(arm), root(outcome)) for arm, outcome in blinded} | {(-1, -1)}
    hidden = pd.MultiIndex.from_frame(pairs.map(root)).isin(closed)
    target = defined.target_cohort_definition_id.map(names).astype("string")
    target = target.fillna("cohort " + text("target_cohort_definition_id"))
    outcome = defined.outcome_name.fillna("outcome " + text("outcome_id"))
    defined = defined.assign(
        target=target,
        target_name=defined.target_name.fillna(target),
        outcome=outcome,
        outcome_name=outcome,
        time_at_risk=[_time_at_risk(row) for row in defined.itertuples()],
        subgroup_name=defined.subgroup_name.fillna("subgroup " + text("subgroup_id")),
        clean_window=defined.clean_window.fillna(0),
        status=np.where(hidden, BLINDED, COMPUTED),
    )
    tables = {
        "incidence_definition": defined,
        "incidence_age_group": folder.rows("ci_age_group_def").dropna(subset="age_group_name"),
        "incidence": with_rates(rates.merge(defined.loc[~hidden, IDS])),
    }
    return {name: rows.assign(incidence="incidence") for name, rows in tables.items()}


def _roots(folder: ResultsFolder) -> Callable[[int], int]:
    """From a cohort to the one that it is a subset of, however far removed."""
    rows = folder.rows("cg_cohort_definition").dropna(subset="subset_parent")
    parents = dict(zip(rows.cohort_definition_id, rows.subset_parent, strict=True))

    def root(cohort: int) -> int:
        seen = set()
        while cohort not in seen:
            seen.add(cohort)
            cohort = parents.get(cohort, cohort)
        return int(cohort)

    return root


def _time_at_risk(row: Any) -> str:
    try:
        start = Moment(row.tar_start_with, int(row.tar_start_offset))
        end = Moment(row.tar_end_with, int(row.tar_end_offset))
        return IncidenceWindow(start=str(start), end=str(end)).describe()
    except (TypeError, ValueError):
        return f"time at risk {row.tar_id}"
