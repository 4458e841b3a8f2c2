"""What the controls of one analysis and control set say about its bias."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ohdsi_lite.core import DIAGNOSTIC_LABELS, POWER, Check
from ohdsi_lite.report import control_plots
from ohdsi_lite.report.answers import Interval
from ohdsi_lite.report.figures import Plot
from ohdsi_lite.report.formats import change, counted, listing, ratio
from ohdsi_lite.report.lookup import SHARED, Lookup
from ohdsi_lite.report.metric_tables import MetricTable

_NAMED_QUESTIONS = 5
_POINT = ["log_rr", "se_log_rr"]
_ESTIMATE = [*_POINT, "ci_95_lb", "ci_95_ub"]


class Control(NamedTuple):
    row: Any
    uncalibrated: Interval
    calibrated: Interval
    achieved_rr: float
    left_out: str | None  # why it has no part in the error model


class Bias:
    def __init__(self, rows: Lookup, analysis: str, control_set: str) -> None:
        keys = {"analysis": analysis, "control_set": control_set}
        estimates = rows("estimate", **keys)
        self._questions = estimates[estimates.true_rr.isna()]
        self._controls = controls = estimates[estimates.true_rr.notna()]
        # A control is known by what sets it apart from the others: its outcome, or its exposure.
        by_exposure = controls.target.nunique() > controls.outcome.nunique()
        names = controls.target if by_exposure else controls.outcome
        self.names = dict(zip(controls.question_id, names, strict=True))
        self._usable = controls[np.isfinite(controls.se_log_rr)]
        self._bounds = rows("calibration_bound", **keys)[["se_log_rr", "lower", "upper"]]
        self._diagnostics = rows("diagnostic", analysis=analysis)
        made = rows("positive_control", analysis=analysis)
        self._made = made[made.parent_id.isin(controls.question_id)]
        self.model = next(rows("calibration", **keys).itertuples())
        self.calibrated = self.model.reason is None
        self.metrics = MetricTable(rows("metric", **keys))
        self.negatives = int((controls.true_rr == 1).sum())
        self.positives = len(controls) - self.negatives

    @property
    def largest_control(self) -> float:
        if not self.calibrated or not self.model.n_positive:
            return 1.0
        return float(self._controls.true_rr[self._controls.used_for_calibration.eq(True)].max())

    @property
    def sentence(self) -> str:
        if not self.calibrated:
            return f"The bias of this analysis is unknown. {self.model.reason}"
        mean, reach = self.model.null_mean, 1.96 * self.model.null_sd
        typical = (
            f"{ratio(math.exp(mean))} ({change(math.exp(mean))})" if abs(mean) >= 0.005 else "1.00"
        )
        with np.errstate(over="ignore"):
            low, high = np.exp([mean - reach, mean + reach])
        return (
            f"Where the true ratio is 1, this analysis typically finds {typical}, going by "
            f"{counted(self.model.n_negative, 'negative control')}. For about 95% of questions, "
            f"bias alone would put the ratio between {ratio(low)} and {ratio(high)}."
        )

    def effect_size_plot(self) -> Plot | None:
        if self._usable.empty:
            return None
        columns = ["true_rr", *_ESTIMATE, *(f"cal_{name}" for name in _ESTIMATE)]
        return Plot(control_plots.effect_size_plot, self._usable[columns])

    def calibration_plot(self, numbers: dict[str, int]) -> tuple[Plot | None, int]:
        """With the number of estimates that lie off its scale."""
        negatives = self._usable[self._usable.true_rr == 1]
        questions = self._questions[np.isfinite(self._questions.se_log_rr)]
        estimates = len(negatives) + len(questions)
        negatives = negatives[control_plots.on_calibration_plot(negatives)]
        questions = questions[control_plots.on_calibration_plot(questions)]
        if negatives.empty:
            return None, 0
        # Among many questions, only those that stand out are named.
        named = (questions.cal_p < 0.05) | (len(questions) <= _NAMED_QUESTIONS)
        labels = [f"Q{numbers[id_]}" for id_ in questions.question_id]
        plot = Plot(
            control_plots.calibration_plot,
            negatives[_POINT].assign(left_out=negatives.used_for_calibration.eq(False)),
            self._bounds,
            questions[[*_POINT, "overridden"]].assign(label=np.where(named, labels, "")),
        )
        return plot, estimates - len(negatives) - len(questions)

    def controls(self) -> list[Control]:
        achieved = dict(zip(self._made.question_id, self._made.achieved_rr, strict=True))
        unmet: dict[tuple[str, str], list[str]] = defaultdict(list)
        checks = self._diagnostics
        for row in checks[(checks.status != Check.PASS) & (checks.name != POWER)].itertuples():
            unmet[row.exposure_id, row.question_id or SHARED].append(DIAGNOSTIC_LABELS[row.name])
        return [
            Control(
                row,
                Interval.of(row),
                Interval.of(row, "cal_"),
                achieved.get(row.question_id, math.nan),
                self._left_out(
                    row, unmet[row.exposure_id, row.question_id] or unmet[row.exposure_id, SHARED]
                ),
            )
            for row in self._controls.itertuples()
        ]

    def _left_out(self, row: Any, unmet: list[str]) -> str | None:
        if row.reason:
            return str(row.reason)
        if not row.used_for_calibration:
            return f"It does not pass on {listing(unmet)}." if unmet else "It has no usable error."
        if self.calibrated and row.true_rr > 1 and not self.model.n_positive:
            return "Too few positive controls to fit a trend."
        return None

    def not_made(self) -> pd.DataFrame:
        """The positive controls that could not be synthesized, a row for each parent and reason."""
        return (
            self._made.groupby(["parent_id", "outcome", "reason"], sort=False)
            .agg(sizes=("true_rr", list), events=("observed_events", "first"))
            .reset_index()
        )
