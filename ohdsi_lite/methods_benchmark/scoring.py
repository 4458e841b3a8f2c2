"""The methods benchmark: which analyses recover the truth of a reference set on this CDM."""

from collections.abc import Iterator
from functools import cache

import numpy as np
import pandas as pd

from ohdsi_lite.calibration.scoring import metric_rows
from ohdsi_lite.core import Z_95, Cohort, Estimate, Integers, Question
from ohdsi_lite.designs.inputs import StudyData
from ohdsi_lite.errors import InputError
from ohdsi_lite.methods_benchmark.validity import (
    ErrorRates,
    coverage_given_parents,
    expected_count_mdrr,
    judge_method,
)
from ohdsi_lite.results.rows import estimate_columns, question_columns
from ohdsi_lite.stats.metrics import rank_auc
from ohdsi_lite.store.tables import Record, Rows, TableBuilder, Tables
from ohdsi_lite.study.model import Benchmark, OwnEstimate
from ohdsi_lite.study.plan import Plan, positive_control_of

_DAYS_A_DECADE = 3652.5
_NOT_GIVEN = Estimate(reason="The method's file has no finite estimate for it.")


def own_method_tables(
    plan: Plan, name: str, given: list[OwnEstimate], exported: set[str]
) -> Tables:
    """A user's estimates, as if an analysis had made them. `exported` are the positive controls."""
    estimates = {
        row.question_id: Estimate(
            row.log_rr, row.log_rr - Z_95 * row.se_log_rr, row.log_rr + Z_95 * row.se_log_rr
        )
        for row in given
    }
    questions = [
        question
        for parent in plan.questions
        for question in (parent, *_positive_controls(plan, parent))
        if question is parent or question.id in exported or question.id in estimates
    ]
    if unknown := sorted(estimates.keys() - {question.id for question in questions}):
        raise InputError(
            f"benchmark.own_methods.{name}: {len(unknown):,} question ids, such as {unknown[0]}, "
            "are not of this benchmark. Use those of cohorts/controls.csv, from --export-cohorts."
        )
    rows = [
        {"analysis": name, "exposure_id": question.exposure.id, "question_id": question.id}
        | question_columns(question)
        | estimate_columns(estimates.get(question.id, _NOT_GIVEN))
        for question in questions
    ]
    no_diagnostics = pd.DataFrame(columns=["exposure_id", "question_id", "name", "status"])
    return {"estimate": pd.DataFrame(rows), "diagnostic": no_diagnostics}


def _positive_controls(plan: Plan, parent: Question) -> Iterator[Question]:
    sizes = plan.study.controls.positive_effect_sizes if parent.true_rr else []
    return (positive_control_of(parent, size) for size in sizes)


def benchmark_tables(
    benchmark: Benchmark, plan: Plan, data: StudyData, estimates: pd.DataFrame
) -> Tables:
    pairs = _pairs(plan, data)
    pairs["powered"] = pairs.mdrr < benchmark.max_mdrr
    # A positive control is as powered as its parent, so that families stay whole.
    family = estimates.parent_id.where(estimates.parent_id.notna(), estimates.question_id)
    estimates = estimates.assign(powered=family.isin(pairs.question_id[pairs.powered]))
    tables = TableBuilder()
    tables.add({"benchmark_pair": pairs})
    for analysis, of_analysis in estimates.groupby("analysis", sort=False):
        for stratum, rows in [(None, of_analysis), *of_analysis.groupby("control_set", sort=False)]:
            for powered_only, scored in ((False, rows), (True, rows[rows.powered])):
                if scored.true_rr.notna().any():
                    keys = {"analysis": analysis, "stratum": stratum, "powered_only": powered_only}
                    tables.add(_scores(scored), **keys)
    return tables.build()


def _scores(rows: pd.DataFrame) -> dict[str, Rows]:
    metrics = metric_rows(rows[rows.true_rr.notna()])
    before, after = (_performance(metrics, calibrated) for calibrated in (False, True))
    estimated = rows[rows.log_rr.notna()]
    if before.negatives:
        before = before._replace(coverage=_fair_coverage(estimated[estimated.true_rr.notna()]))
    ranked = estimated[(estimated.true_rr == 1) | estimated.believed_effect]
    verdict: Record = {
        "verdict": judge_method(before, after),
        "n_negative": before.negatives,
        "n_believed_effects": int(ranked.believed_effect.sum()),
        "believed_effect_auc": rank_auc(ranked.log_rr, ranked.believed_effect),
    }
    return {"benchmark_metric": metrics, "benchmark_verdict": [verdict]}


def _fair_coverage(controls: pd.DataFrame) -> float:
    """Before calibration only: that learns the error which positive controls inherit."""
    controls = controls[controls.se_log_rr.between(0, np.inf, inclusive="neither")]
    log_rr, se = (controls[name].to_numpy(np.float64) for name in ("log_rr", "se_log_rr"))
    with np.errstate(divide="ignore"):
        truth, low, high = np.log(controls[["true_rr", "ci_95_lb", "ci_95_ub"]].to_numpy(float)).T
    parent_se = pd.Series(se, controls.question_id).reindex(controls.parent_id).to_numpy()
    return coverage_given_parents(log_rr - truth, log_rr - low, high - log_rr, se, parent_se)


def _performance(metrics: list[Record], calibrated: bool) -> ErrorRates:
    rows = [row for row in metrics if row["estimable_only"] and row["calibrated"] == calibrated]
    if not rows:
        return ErrorRates()
    overall = next(row for row in rows if np.isnan(row["true_rr"]))
    negatives = next(row for row in rows if row["true_rr"] == 1)
    return ErrorRates(negatives["n"], overall["coverage"], overall["type_1_error"])


def _pairs(plan: Plan, data: StudyData) -> pd.DataFrame:
    """Each pair's power, from counts alone, so that every method is scored on the same controls."""
    people = data.periods.drop_duplicates("person")
    decade = (people.start_day - people.birth_day) // _DAYS_A_DECADE
    group = np.full(data.person_ids.size, -1)
    group[people.person] = people.groupby([people.gender_concept_id, decade]).ngroup()
    everyone = np.bincount(group[group >= 0])

    @cache
    def by_group(cohort: Cohort) -> Integers:
        groups = group[data.entries(cohort).person.unique()]
        return np.bincount(groups[groups >= 0], minlength=everyone.size)

    return pd.DataFrame(
        {
            "question_id": question.id,
            "stratum": question.control_set,
            "target": question.exposure.target.name,
            "outcome": question.outcome.name,
            "believed_effect": question.believed_effect,
            "mdrr": expected_count_mdrr(
                by_group(question.exposure.target), by_group(question.outcome), everyone
            ),
        }
        for question in plan.questions
    )
