"""A method's performance on its controls, with what each figure is out of."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from ohdsi_lite.report import formats

# The column, its name, and how to read it.
METRICS = (
    ("auc", "AUC", "Tells positive from negative controls. 1 is perfect, 0.5 is chance."),
    ("coverage", "Coverage", "95% intervals that include the truth. Should be near 95%."),
    (
        "mean_precision",
        "Mean precision",
        "Geometric mean of 1/SE², where known. Higher is narrower.",
    ),
    ("mse", "Mean squared error", "Of the log ratio. Lower is better."),
    ("type_1_error", "Type 1 error", "Negative controls with p below 0.05. Should be near 5%."),
    ("type_2_error", "Type 2 error", "Positive controls missed at that level. Lower is better."),
    ("non_estimable", "Not estimable", "Controls with no estimate or an unbounded interval."),
)


@dataclass(frozen=True)
class Cell:
    value: str = formats.MISSING
    out_of: str = ""


class MetricTable:
    """The rows of `metric` for one analysis and control set."""

    names = METRICS

    def __init__(self, rows: pd.DataFrame) -> None:
        self._rows: dict[tuple[float | None, bool, bool], Any] = {
            (None if pd.isna(r.true_rr) else r.true_rr, r.calibrated, r.estimable_only): r
            for r in rows.itertuples()
        }
        self.sizes = sorted(rows.true_rr.dropna().unique())
        self.stages = sorted(set(map(bool, rows.calibrated)))

    def controls(self, size: float | None, calibrated: bool, estimable_only: bool) -> int:
        row = self._rows.get((size, calibrated, estimable_only))
        return 0 if row is None else int(row.n)

    def cell(self, name: str, size: float | None, calibrated: bool, estimable_only: bool) -> Cell:
        """`size` is a true ratio, or None for all controls."""
        # HADES's precision, stored for all controls, is another formula under the same name.
        row = self._rows.get((size, calibrated, estimable_only or name == "mean_precision"))
        if row is None or pd.isna(value := getattr(row, name)):
            return Cell()
        if name in ("auc", "mean_precision", "mse"):
            return Cell(formats.number(value, 3 if name == "mse" else 2), f"n = {row.n:,}")
        negatives = self.controls(1.0, calibrated, estimable_only) if size in (None, 1) else 0
        out_of = {
            "coverage": row.n,
            "type_1_error": negatives,
            "type_2_error": row.n - negatives,
            "non_estimable": self.controls(size, calibrated, estimable_only=False),
        }
        return Cell(formats.percent(value), formats.part_of(value, int(out_of[name])))
