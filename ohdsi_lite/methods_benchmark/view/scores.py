"""Every method's verdict and metrics on one selection of a benchmark's controls."""

import math
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from ohdsi_lite.calibration.view.metric_tables import MetricTable

MOST_PRECISE = 3


@dataclass(frozen=True)
class Score:
    method: str
    metrics: MetricTable
    verdict: str = "too_few_controls"
    believed_effects: int = 0
    believed_effect_auc: float = math.nan
    # Of the negative controls, which every method has: before and after calibration.
    precisions: tuple[float, float] = (math.nan, math.nan)

    @property
    def needs_calibration(self) -> bool:
        return self.verdict == "valid_after_calibration"

    @property
    def usable(self) -> bool:
        return self.verdict == "valid" or self.needs_calibration

    @property
    def precision(self) -> float:
        """In the form in which the method is valid."""
        return self.precisions[self.needs_calibration]

    @property
    def negatives(self) -> int:
        return self.metrics.controls(1.0, calibrated=False, estimable_only=True)

    @property
    def positives(self) -> int:
        return self.metrics.controls(None, calibrated=False, estimable_only=True) - self.negatives


class Scores:
    """On all strata or one, with the power filter or without."""

    def __init__(
        self, methods: list[str], verdicts: pd.DataFrame, metrics: pd.DataFrame, *, powered: bool
    ) -> None:
        self.powered = powered
        self.sizes = sorted(metrics.true_rr.dropna().unique())
        negatives = metrics[metrics.estimable_only & (metrics.true_rr == 1)]
        precision = {(r.analysis, r.calibrated): r.mean_precision for r in negatives.itertuples()}
        rows_of = metrics.groupby("analysis").indices
        judged = {row.analysis: row for row in verdicts.itertuples()}
        self.by_method: dict[str, Score] = {}
        for method in methods:
            table = MetricTable(metrics.iloc[rows_of.get(method, [])])
            if row := judged.get(method):
                before, after = (
                    precision.get((method, stage), math.nan) for stage in (False, True)
                )
                believed = (row.n_believed_effects, row.believed_effect_auc)
                score = Score(method, table, row.verdict, *believed, (before, after))
            else:
                score = Score(method, table)
            self.by_method[method] = score

    @cached_property
    def ranked(self) -> list[Score]:
        """The valid first, and the most precise of those."""
        usable = [score for score in self.by_method.values() if score.usable]
        usable.sort(key=lambda score: -score.precision)
        others = ("inconclusive", "not_valid", "too_few_controls")
        return [*usable, *(score for verdict in others for score in self.with_verdict(verdict))]

    @property
    def most_precise(self) -> list[Score]:
        return [score for score in self.ranked if score.usable][:MOST_PRECISE]

    def with_verdict(self, verdict: str) -> list[Score]:
        return [score for score in self.by_method.values() if score.verdict == verdict]
