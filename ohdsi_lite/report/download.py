"""Every estimate of a page in one table, under the names that the results give them."""

import pandas as pd

_WORDS = [
    *("site", "target", "comparator", "nesting", "subgroup", "outcome", "outcome_concept_id"),
    *("analysis", "design", "measure", "kind", "true_rr", "status", "verdict", "overridden"),
]
_COUNTS = [
    f"{arm}_{what}" for what in ("subjects", "outcomes", "days") for arm in ("target", "comparator")
]
_FIGURES = [
    *(prefix + name for prefix in ("", "cal_") for name in ("rr", "ci_95_lb", "ci_95_ub", "p")),
    "cal_q",
]
_REMARKS = ["protected", "masked", "reason", "left_out"]


def for_download(estimates: pd.DataFrame) -> pd.DataFrame:
    """Questions come first. A masked count is left empty and named under `masked`.

    Columns of names, counts and remarks that no row fills are left out.
    """
    rows = estimates.reset_index(drop=True).reindex(columns=_WORDS + _COUNTS + _FIGURES + _REMARKS)
    truth = rows.true_rr.astype(float)
    rows["kind"] = "positive control"
    rows.loc[truth == 1, "kind"] = "negative control"
    rows.loc[truth.isna(), "kind"] = "question"
    counts = rows[_COUNTS].astype(float)
    hidden = counts.where(counts < 0).dropna(how="all")
    rows["masked"] = pd.Series(
        [
            "; ".join(f"{name} below {-n:g}" for name, n in zip(_COUNTS, row, strict=True) if n < 0)
            for row in hidden.to_numpy().tolist()
        ],
        hidden.index,
        object,
    )
    rows[_COUNTS] = counts.where(counts >= 0).round().astype("Int64")
    for name in _FIGURES:
        rows[name] = [float(f"{value:.5g}") for value in rows[name].astype(float).tolist()]
    kept = [name for name in rows if name in _FIGURES or rows[name].notna().any()]
    return rows.loc[truth.notna().sort_values(kind="stable").index, kept]
