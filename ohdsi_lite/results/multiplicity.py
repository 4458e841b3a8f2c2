"""Which estimates make one answer, and how much of many answers chance accounts for."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ohdsi_lite.core import VARIANT, Floats, Status, Verdict, for_everyone
from ohdsi_lite.designs import estimand_of, is_primary
from ohdsi_lite.designs.words import Estimand, StoredSettings

Analyses = Mapping[str, StoredSettings]  # of the stored protocol


def by_estimand(rows: Iterable[Any], analyses: Analyses) -> list[tuple[Estimand, list[Any]]]:
    """Rows of `estimate`, grouped into answers. One with a primary analysis comes first."""
    groups: dict[tuple[Estimand, str, str], list[Any]] = {}
    for row in rows:
        estimand = estimand_of(row.analysis, analyses, getattr(row, "own_settings", None))
        if isinstance(subgroup := getattr(row, "subgroup", None), str):
            whom = (f"subgroup {subgroup}", *estimand.restrictions)
            estimand = replace(estimand, restrictions=whom)
        key = estimand, for_everyone(row.exposure_id).partition(VARIANT)[0], row.outcome
        groups.setdefault(key, []).append(row)
    found = [(estimand, group) for (estimand, *_), group in groups.items()]
    return sorted(
        found, key=lambda each: not any(is_primary(r.analysis, analyses) for r in each[1])
    )


def with_q_values(estimates: pd.DataFrame, analyses: Analyses) -> pd.DataFrame:
    """The rows of one site or pool, with `cal_q` on those that an opened answer rests on.

    Each answer is one test in Benjamini and Hochberg's procedure, however many analyses it has.
    """
    rows = estimates.reset_index(drop=True)
    tests = opened_answers(rows, analyses)
    q_values = [math.nan] * len(rows)
    for test, q in zip(tests, step_up(np.array([*map(_joint_p, tests)])), strict=True):
        for row in test:
            q_values[row.Index] = q
    return estimates.assign(cal_q=q_values)


def opened_answers(estimates: pd.DataFrame, analyses: Analyses) -> list[list[Any]]:
    """The rows that each rests on. An estimate opened by override is part of no answer."""
    if "verdict" not in estimates:
        return []
    answers = []
    for _, rows in by_estimand(estimates[estimates.verdict.notna()].itertuples(), analyses):
        voting = [row for row in rows if is_primary(row.analysis, analyses)] or rows
        if basis := [
            row
            for row in voting
            if (row.verdict, row.status) == (Verdict.OPEN, Status.ESTIMATED) and pd.notna(row.cal_p)
        ]:
            answers.append(basis)
    return answers


def step_up(p: Floats) -> Floats:
    """Benjamini and Hochberg's q-values."""
    # SciPy has this too, in a module whose import would add half a second to every command.
    falling, q = np.argsort(-p), np.empty(p.size)
    q[falling] = np.minimum.accumulate(p[falling] * p.size / np.arange(p.size, 0, -1))
    return q


def _joint_p(rows: list[Any]) -> float:
    """A finding needs every analysis to show it, on the same side, so the weakest decides."""
    raised = {row.cal_ci_95_lb > 1 / row.cal_ci_95_ub for row in rows if row.cal_ci_95_ub > 0}
    return 1.0 if len(raised) > 1 else min(max(float(row.cal_p) for row in rows), 1.0)
